"""Decides how many of each request's guesses a step verifies, and counts how many were right.

A step's time is taken to be a fixed overhead, for reading the weights, plus a time for each token. A draft
token is worth its place only if its chance of being accepted raises the tokens expected in that time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from triptych.core.settings.speculative_config import NgramConfig
from triptych.decoder.scheduling.ngram_proposer import NgramProposer
from triptych.decoder.scheduling.request import EngineRequest

MAX_STEP_IN_OVERHEADS = 4
"""Drafts fill a step only until its tokens take this many times its overhead.

Beyond that they could gain little, and would delay the requests that have no draft.
"""


@dataclass
class SpecDecodingStats:
    """Running totals over the drafts that steps have verified."""

    num_accepted_tokens_per_pos: list[int]
    num_drafts: int = 0
    num_draft_tokens: int = 0

    @property
    def num_accepted_tokens(self) -> int:
        return sum(self.num_accepted_tokens_per_pos)

    def observe_draft(self, num_draft_tokens: int, num_accepted_tokens: int) -> None:
        self.num_drafts += 1
        self.num_draft_tokens += num_draft_tokens
        for position in range(num_accepted_tokens):
            self.num_accepted_tokens_per_pos[position] += 1


class Speculator:
    """Holds a proposer for each request that has decoded, and shares out a step's draft tokens."""

    def __init__(self, config: NgramConfig, step_overhead_tokens: int) -> None:
        self.stats = SpecDecodingStats([0] * config.num_speculative_tokens)
        self.proposers: dict[int, NgramProposer] = {}
        """By request id."""
        self._config = config
        self._step_overhead_tokens = step_overhead_tokens

    def remove_request(self, request_id: int) -> None:
        self.proposers.pop(request_id, None)

    def propose(self, decodes: Sequence[EngineRequest], draft_budget: int) -> None:
        """Sets the `draft_token_ids` of a step's decodes, to at most `draft_budget` tokens in all."""
        for request in decodes:
            request.draft_token_ids = []
        draft_budget = min(draft_budget, MAX_STEP_IN_OVERHEADS * self._step_overhead_tokens - len(decodes))
        if draft_budget <= 0:
            return
        guesses = [guess for request in decodes if request.has_sampled for guess in self._guesses(request)]
        # A request's chances never rise and the sort is stable, so its tokens stay in order.
        guesses.sort(key=itemgetter(0), reverse=True)

        expected_tokens = float(len(decodes))
        step_cost = self._step_overhead_tokens + len(decodes)
        for chance, request, token_id in guesses[:draft_budget]:
            if chance <= expected_tokens / step_cost:
                break
            request.draft_token_ids.append(token_id)
            expected_tokens += chance
            step_cost += 1

    def _guesses(self, request: EngineRequest) -> list[tuple[float, EngineRequest, int]]:
        """Returns a request's guesses in order, each as its chance, the request and the token."""
        if request.request_id not in self.proposers:
            self.proposers[request.request_id] = NgramProposer(request.token_ids, self._config)
        proposer = self.proposers[request.request_id]
        proposer.update()
        guesses = []
        for token_id, chance in proposer.guesses():
            # Nothing is sampled after a stop token, so verifying one would gain nothing.
            if token_id in request.sampling_params.stop_token_ids:
                break
            guesses.append((chance, request, token_id))
        return guesses
