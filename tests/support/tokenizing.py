"""The tokenizer's work as plain calls, for tests that run no server."""

from dataclasses import replace

from support.audio_files import samples_of
from triptych.tokenizer.input_processor import InputProcessor
from triptych.tokenizer.loading import load_served_model
from triptych.tokenizer.output_processor import ChoiceState
from triptych.v1.inference_pb2 import FINISH_REASON_LENGTH, GenerateRequest, SamplingParams
from triptych.v1.transcription_pb2 import TranscriptionConfig


class InProcessTokenizer:
    def __init__(self, family, settings):
        self.served = load_served_model(family, settings)
        self.vocabulary = self.served.vocabulary
        self.input_processor = InputProcessor(self.served, settings)

    def chat(self, messages, max_tokens, **sampling):
        """Returns the ProcessedRequest of a conversation, which is greedy by default."""
        sampling.setdefault("temperature", 0)
        params = SamplingParams(max_tokens=max_tokens, **sampling)
        return self.input_processor.build_request(GenerateRequest(messages=messages, sampling=params))

    def transcription(self, wav, language, max_tokens, **config):
        """Returns the ProcessedRequest of one Whisper window."""
        transcriber = self.served.transcriber
        transcription = transcriber.parse_config(TranscriptionConfig(language=language or "", **config))
        request = transcriber.clip_request(transcription, samples_of(wav))
        return replace(request, sampling=replace(request.sampling, max_tokens=max_tokens))

    def streaming_transcription(self, samples):
        """Returns the ProcessedRequest of a clip for a streaming model, and each audio step's features."""
        transcriber = self.served.transcriber
        request = transcriber.clip_request(transcriber.parse_config(TranscriptionConfig()), samples)
        return request, list(request.streaming_features.steps)

    def language(self, name):
        """Returns the code that a transcription request's language resolves to."""
        return self.served.transcriber.parse_config(TranscriptionConfig(language=name)).language

    def respond(self, messages, token_ids):
        """Returns the prompt's token ids, and the response that the given output tokens would make."""
        request = self.input_processor.build_request(GenerateRequest(messages=messages))
        choice = ChoiceState(0, request, self.vocabulary)
        response = choice.process_tokens(token_ids, logprobs=[], finish_reason=FINISH_REASON_LENGTH)
        return request.prompt.token_ids, response


def inputs_of(item):
    """Returns the named numpy arrays that the encoder would be sent for a media item."""
    inputs = item.preprocess()
    assert sum(array.nbytes for array in inputs.values()) == item.num_input_bytes
    return inputs
