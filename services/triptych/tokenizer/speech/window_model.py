"""Makes the jobs of a model that hears a window at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.models.speech import WindowProcessor
from triptych.tokenizer.job import Media, ProcessedRequest
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.speech.transcriber import Task
from triptych.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class WindowModel:
    preprocessor: WindowProcessor
    vocabulary: Vocabulary
    keys: MediaKeys
    context_length: int

    def media(self, samples: Samples) -> Media:
        return Media(self.keys.key(samples.tobytes()), lambda: self.preprocessor.tiles(samples))

    def job(self, task: Task, media: Media, timed: bool) -> ProcessedRequest:
        tokens = self.preprocessor
        opening = tokens.opening(task.language, task.translate, timed, task.context)
        sampling = SamplingParams(
            # The text must fit the context again when it is aligned.
            max_tokens=max(self.context_length - len(opening.prompt_ids) - 3, 1),
            temperature=task.temperature,
            seed=task.seed,
            stop_token_ids=frozenset({tokens.first_control_token}),
            rules=opening.rules,
            logprobs=0,
            timestamps=opening.timestamps,
            no_speech_token_id=tokens.no_speech_token,
        )
        return ProcessedRequest(
            self.prompt(opening.prompt_ids, media), sampling, (media,), {"messages": "prompt"}
        )

    def prompt(self, token_ids: Sequence[int], media: Media) -> Prompt:
        return Prompt(
            tuple(token_ids), (MediaSpan(media.key, 0, self.preprocessor.rows, SpanUse.CROSS_ATTEND),)
        )
