"""A job, and the way in which its tokens are to be read."""

from dataclasses import dataclass

from triptych.core.errors import invalid
from triptych.core.limits import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOP_STRINGS
from triptych.tokenizer.chat.call_parser import CallRules
from triptych.tokenizer.job import ProcessedRequest
from triptych.v1.inference_pb2 import SamplingParams


@dataclass(frozen=True)
class Reading:
    """How tokens become the choices of an answer."""

    choices: int = 1
    stops: tuple[str, ...] = ()
    turn_ends: tuple[str, ...] = ()
    keeps_stop: bool = False
    shows_controls: bool = False
    continues_prompt: bool = False
    strips_start: bool = False
    calls: CallRules | None = None

    @classmethod
    def of(cls, asked: SamplingParams) -> "Reading":
        choices, stops = asked.n if asked.HasField("n") else 1, asked.stop
        if not 1 <= choices <= MAX_CHOICES:
            raise invalid("n", f"must be from 1 to {MAX_CHOICES}, not {choices}")
        if len(stops) > MAX_STOP_STRINGS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
            raise invalid(
                "stop", f"give at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters"
            )
        shows_controls = asked.HasField("skip_special_tokens") and not asked.skip_special_tokens
        return cls(choices, tuple(stops), (), asked.include_stop_str_in_output, shows_controls)


@dataclass(frozen=True)
class Question:
    job: ProcessedRequest
    reading: Reading
