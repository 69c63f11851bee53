"""What the scheduler returns: the plan for a step before it runs, and each request's output after."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from triptych.core.sampling import FinishReason, Logprobs
from triptych.decoder.scheduling.kv_cache_manager import BlockTable
from triptych.decoder.scheduling.request import OutputKind
from triptych.decoder.scheduling.saved_states import BlockCopy


@dataclass(slots=True)
class ScheduledRequest:
    """The chunk of one request's tokens that a step computes."""

    request_id: int
    start: int
    """The position of the chunk's first token."""
    token_ids: list[int]
    """The chunk's tokens, followed by any draft tokens."""
    block_tables: tuple[BlockTable, ...]
    """A block table for each cache group."""
    outputs: dict[OutputKind, range]
    """The positions in the chunk at which each kind of output is wanted. Empty for most prefill chunks."""
    writes_cross_cache: bool = False
    """Whether the request's cross-attention blocks are new, and must be filled before the forward pass."""
    bidirectional_spans: tuple[range, ...] = ()
    """The ranges of positions in the chunk whose tokens attend to each other in both directions."""
    num_draft_tokens: int = 0

    @property
    def end(self) -> int:
        """The position after the chunk's last."""
        return self.start + len(self.token_ids)


@dataclass(slots=True)
class SchedulerOutput:
    """The plan for one step."""

    scheduled: list[ScheduledRequest] = field(default_factory=list)
    spans_to_fetch: dict[int, list[int]] = field(default_factory=dict)
    """By request id, the indices of the media spans whose embeddings to ask the tokenizer for."""
    preempted_ids: list[int] = field(default_factory=list)
    block_copies: Sequence[BlockCopy] = ()
    """The recurrent states to save and to restore, in this order, before the forward pass."""

    @property
    def is_decode_only(self) -> bool:
        """Whether the step computes one token and any draft for each request, and nothing else."""
        return all(
            len(each.token_ids) == 1 + each.num_draft_tokens and not each.writes_cross_cache
            for each in self.scheduled
        )


@dataclass(slots=True)
class TokenOutput:
    """What one step produced for one request: zero or more tokens, and perhaps its end."""

    request_id: int
    token_ids: list[int]
    is_first: bool
    """Whether this is the request's first output."""
    num_cached_tokens: int
    finish_reason: FinishReason | None
    logprobs: Sequence[Logprobs] = ()
    """One for each token, if they were asked for. The engine adds them."""
    get_prompt_output: Callable[[], Iterable[Any]] | None = None
    """In the first output of a request with a `PromptOutput`, computes its result. The engine adds it."""
