"""What the scheduler tells the rest of the decoder."""

from dataclasses import dataclass, field

from triptych.core.sampling import FinishReason, Logprobs


@dataclass(frozen=True, slots=True)
class Chunk:
    """A run of one request's tokens to compute."""

    request_id: int
    start: int
    tokens: list[int]
    blocks: list[int]
    cross_blocks: list[int]
    fills_cross: bool
    """The cross-attention blocks are new, and must be written first."""
    samples: bool
    """It reaches the last token, so the next can be chosen. Embeddings are then let go, unless live."""
    passed: int = 0
    """The positions before `blocks`."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: list[Chunk] = field(default_factory=list)
    wanted_spans: dict[int, list[int]] = field(default_factory=dict)
    """For each request id, the spans whose embeddings should be fetched now."""
    preempted: list[int] = field(default_factory=list)

    @property
    def only_decodes(self) -> bool:
        """One token for each request: the shortest kind of step."""
        return all(len(chunk.tokens) == 1 and not chunk.fills_cross for chunk in self.chunks)


@dataclass(frozen=True, slots=True)
class Progress:
    """One new token."""

    request_id: int
    token: int
    is_first: bool
    cached_tokens: int
    finish_reason: FinishReason | None
    logprobs: Logprobs | None = None
    """Added by the engine."""
