"""A request inside the decoder: what it asks for, and how far it has got."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from triptych.core.prompt import Prompt, SpanUse
from triptych.core.sampling import SamplingParams


class OutputKind(Enum):
    """What a request wants from the model's output at a position."""

    SAMPLE = auto()
    """The next token. At the positions of draft tokens, this verifies the draft."""
    SCORE = auto()
    """The log-probability of the prompt's next token, and those of the likeliest ones."""
    POOL = auto()
    """The final hidden state, to be averaged into an embedding."""
    ALIGN = auto()
    """The encoder position that cross-attention looks at, for word timestamps."""


@dataclass(frozen=True)
class PromptOutput:
    """Asks for an output at a range of prompt positions, besides any tokens that are sampled."""

    kind: OutputKind
    positions: range


@dataclass(eq=False)
class EngineRequest:
    """One sequence to generate. Once it has been added, only the engine thread changes it."""

    request_id: int
    """Ids count up, so a lower id is an older request."""
    prompt: Prompt
    sampling_params: SamplingParams
    """`max_tokens` may be 0 for a request that wants only its `prompt_output`."""
    prompt_output: PromptOutput | None = None
    parent_id: str = ""
    """The id of the client's request, which may have other sequences too. By default this is its only one."""

    priority: int = field(init=False)
    token_ids: list[int] = field(init=False)
    """The prompt's tokens, then the output's."""
    draft_token_ids: list[int] = field(init=False, default_factory=list)
    """Guesses of the tokens that follow `token_ids`, for the next step to verify."""
    num_computed_tokens: int = field(init=False, default=0)
    """The number of leading tokens that the model has processed, or that came from the prefix cache."""
    num_cached_tokens: int | None = field(init=False, default=None)
    """The length of the prefix cache hit when the request first ran."""
    num_streamed_tokens: int = field(init=False, default=0)
    """For a streaming prompt, the number of positions whose audio embeddings have arrived."""
    block_hashes: list[bytes] = field(init=False, default_factory=list)
    """The hashes of its full blocks, as far as the KV cache manager has needed them."""
    save_positions: list[int] = field(init=False, default_factory=list)
    """The positions, in order, at which its prefill's chunks end, so that its recurrent state is saved."""
    answer_save_position: int = field(init=False, default=0)
    """The position in its answer at which it last saved its recurrent state, or 0."""

    # The scheduling policy writes these.
    finish_time: float = field(init=False, default=0)
    """The virtual finish time of its prefill in the fair queue, or 0 until it first waits there."""
    remaining_cost: int = field(init=False, default=0)
    """The number of prefill tokens that the fair queue still expects of it."""
    num_recomputed_tokens: int = field(init=False, default=0)
    """The number of tokens that it has lost to preemptions and evictions, and had to compute after all."""
    last_turn: int = field(init=False, default=0)
    """The number of the last step in which it decoded while a limit on decodes applied."""

    def __post_init__(self) -> None:
        self.parent_id = self.parent_id or f"#{self.request_id}"
        self.priority = self.sampling_params.priority
        self.token_ids = [*self.prompt.token_ids, *self.prompt.resumed_token_ids]

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @cached_property
    def num_embeds(self) -> int:
        """The number of media embeddings in all its spans."""
        return sum(span.num_embeds for span in self.prompt.spans)

    @property
    def num_available_tokens(self) -> int:
        """The number of leading tokens that can be computed: all, unless streamed audio lags behind."""
        if self.prompt.is_streaming:
            return min(self.num_tokens, self.num_streamed_tokens)
        return self.num_tokens

    @property
    def has_sampled(self) -> bool:
        """Whether this decoder has generated a token for the request."""
        return self.num_tokens > len(self.prompt.token_ids) + len(self.prompt.resumed_token_ids)

    def spans_needed_from(self, position: int) -> set[int]:
        """The indices of the media spans whose embeddings it takes to compute from `position` on."""
        return {
            index
            for index, span in enumerate(self.prompt.spans)
            if span.use is SpanUse.CROSS_ATTEND or span.end > position
        }

    def bidirectional_span_at(self, boundary: int) -> range | None:
        """The bidirectional span that would be split by a cut before the position `boundary`, if any."""
        for span in self.prompt.spans:
            if span.is_bidirectional and span.start < boundary < span.end:
                return range(span.start, span.end)
        return None
