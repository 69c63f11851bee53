"""The tokenizer's work as plain calls, for tests that run no server."""

from dataclasses import replace

from support.recordings import samples_of
from triptych.tokenizer.answers.choice import Choice
from triptych.tokenizer.loading import load_served_model
from triptych.v1.inference_pb2 import FINISH_REASON_LENGTH, GenerateRequest, SamplingParams
from triptych.v1.transcription_pb2 import TranscriptionConfig


class InProcessTokenizer:
    def __init__(self, family, settings):
        self.served = load_served_model(family, settings)
        self.vocabulary = self.served.vocabulary

    def chat(self, messages, max_tokens, **sampling):
        """The ProcessedRequest of a conversation, greedy by default."""
        sampling = SamplingParams(max_tokens=max_tokens, **{"temperature": 0} | sampling)
        return self.served.questions.read(GenerateRequest(messages=messages, sampling=sampling)).job

    def transcription(self, wav, language, max_tokens, **config):
        """The ProcessedRequest of one Whisper window."""
        speech = self.served.speech
        job = speech.job(speech.task(TranscriptionConfig(language=language or "", **config)), samples_of(wav))
        return replace(job, sampling=replace(job.sampling, max_tokens=max_tokens))

    def streaming_transcription(self, samples):
        """The ProcessedRequest of a clip for a streaming model, and the features of each audio step."""
        speech = self.served.speech
        job = speech.job(speech.task(TranscriptionConfig()), samples)
        return job, list(job.live.tiles)

    def language(self, name):
        """The code that a transcription request's language resolves to."""
        return self.served.speech.task(TranscriptionConfig(language=name)).language

    def respond(self, messages, token_ids):
        """The prompt's token ids, and the response that the given output tokens would make."""
        question = self.served.questions.read(GenerateRequest(messages=messages))
        response = Choice(0, question, self.vocabulary).take(token_ids, [], FINISH_REASON_LENGTH)
        return question.job.prompt.token_ids, response


def inputs_of(item):
    """The named numpy arrays that the encoder would be sent for a media item."""
    array = item.preprocess()
    return {"pixel_values" if array.ndim == 4 else "input_features": array}
