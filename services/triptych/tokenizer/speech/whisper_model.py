"""The items and decoder requests of a Whisper checkpoint: for a language, for text, and for word times."""

from dataclasses import dataclass

from triptych.core.limits import MAX_LOGPROBS
from triptych.core.prompt import Alignment, Prompt
from triptych.core.sampling import SamplingParams
from triptych.models.processing import MediaItem
from triptych.models.speech import DecoderPrompt, WindowProcessor
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.speech.transcriber import TranscriptionRequest
from triptych.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class WhisperModel:
    """Builds the items and the decoder requests of a Whisper checkpoint."""

    processor: WindowProcessor
    vocabulary: Vocabulary
    keys: MediaKeys
    context_length: int

    def window_item(self, samples: Samples) -> MediaItem:
        """Returns the item for a window's samples, keyed by those samples rather than by their file."""
        return self.processor.window_item(samples, key=self.keys.key(samples.tobytes()))

    def decoder_prompt(self, request: TranscriptionRequest, *, with_timestamps: bool) -> DecoderPrompt:
        return self.processor.decoder_prompt(
            request.language,
            translate=request.translate,
            with_timestamps=with_timestamps,
            previous_token_ids=request.previous_token_ids,
        )

    def language_request(self, item: MediaItem) -> ProcessedRequest:
        """Returns the request whose one token has the log-probabilities of an item's likeliest languages."""
        prompt = self.processor.language_prompt()
        sampling = SamplingParams(max_tokens=1, temperature=0, rules=prompt.rules, logprobs=MAX_LOGPROBS)
        return ProcessedRequest(Prompt(prompt.token_ids, spans=(item.to_span(),)), sampling, media=(item,))

    def decoding_request(
        self, request: TranscriptionRequest, item: MediaItem, *, with_timestamps: bool
    ) -> ProcessedRequest:
        """Returns the request that decodes the text of a window's item."""
        prompt = self.decoder_prompt(request, with_timestamps=with_timestamps)
        sampling = SamplingParams(
            # The text must fit the context again in `alignment_request`, with its prefix.
            max_tokens=max(self.context_length - len(prompt.token_ids) - 3, 1),
            temperature=request.temperature,
            seed=request.seed,
            stop_token_ids=frozenset({self.processor.eos_token_id}),
            rules=prompt.rules,
            logprobs=0,
            timestamps=prompt.timestamps,
            no_speech_token_id=self.processor.no_speech_token_id,
        )
        return ProcessedRequest(
            prompt=Prompt(prompt.token_ids, spans=(item.to_span(),)),
            sampling=sampling,
            media=(item,),
            param_names={"messages": "prompt"},
        )

    def alignment_request(
        self,
        request: TranscriptionRequest,
        item: MediaItem,
        text_token_ids: list[int],
        num_encoder_tokens: int,
    ) -> ProcessedRequest:
        """Returns the request that aligns a known text with the item's first `num_encoder_tokens` tokens."""
        prefix = self.processor.alignment_prefix(request.language, translate=request.translate)
        prompt = Prompt(
            token_ids=(*prefix, *text_token_ids, self.processor.eos_token_id),
            spans=(item.to_span(),),
            # A position attends to the sound of the token that it predicts.
            alignment=Alignment(start=len(prefix) - 1, num_encoder_tokens=num_encoder_tokens),
        )
        return ProcessedRequest(prompt, SamplingParams(max_tokens=1), media=(item,))
