"""Guesses a request's next tokens: those that followed an earlier occurrence of its last tokens."""

from array import array
from collections.abc import Iterator, Sequence

from triptych.core.settings.speculative_config import NgramConfig

_MIN_BUCKETS = 4096
_MAX_CANDIDATES = 32
"""The most earlier positions that one lookup compares."""
_INITIAL_HIT_RATES = (0.25, 0.5, 0.7, 0.8)
"""The chance assumed at first that a guess is right, after 0, 1, 2 and more right ones in a row."""
_INITIAL_GUESSES = 2
"""The number of guesses that an initial hit rate counts as."""
_RECENT_GUESSES = 16
"""A hit rate is a moving average over about this many guesses."""


class NgramIndex:
    """Finds earlier occurrences of a growing sequence's last tokens, by hash chains as in zlib.

    It takes 4 bytes for each token, and 4 for each bucket: one for each initial token, and at least 4,096.
    """

    def __init__(self, token_ids: Sequence[int], min_size: int, max_size: int) -> None:
        self._token_ids = token_ids
        self._min_size = min_size
        self._max_size = max_size
        # An n-gram is known by the position after it, so 0 can end a chain.
        self._latest_in_bucket = array("i", [0]) * max(len(token_ids), _MIN_BUCKETS)
        self._previous_in_bucket = array("i", [0]) * min_size

    def find(self, near: int) -> int | None:
        """Returns the position after the longest earlier match of the sequence's end, if there is one.

        Of equally long matches it takes the closest to the position `near`.
        """
        end = len(self._token_ids)
        if end < self._min_size:
            return None
        self._index_new_tokens()
        matches = []
        candidate = self._previous_in_bucket[end]
        for _ in range(_MAX_CANDIDATES):
            if not candidate:
                break
            size = self._match_size(candidate)
            if size >= self._min_size:
                matches.append((size, -abs(candidate - near), candidate))
            candidate = self._previous_in_bucket[candidate]
        return max(matches)[-1] if matches else None

    def _index_new_tokens(self) -> None:
        latest = self._latest_in_bucket
        for end in range(len(self._previous_in_bucket), len(self._token_ids) + 1):
            bucket = hash(tuple(self._token_ids[end - self._min_size : end])) % len(latest)
            self._previous_in_bucket.append(latest[bucket])
            latest[bucket] = end

    def _match_size(self, end: int) -> int:
        """The number of tokens before `end` that equal the sequence's last, up to the longest n-gram."""
        token_ids = self._token_ids
        max_size = min(self._max_size, end)
        size = 0
        while size < max_size and token_ids[end - 1 - size] == token_ids[-1 - size]:
            size += 1
        return size


class NgramProposer:
    """One request's guesses, and the chance that each is right.

    It follows a match for as long as the output does, and then looks up another. Every guess is compared
    with the token that comes, whether or not a step verified it, so learning the hit rates takes no draft.
    """

    def __init__(self, token_ids: Sequence[int], config: NgramConfig) -> None:
        """`token_ids` is the request's own list, to which its output is appended."""
        self._token_ids = token_ids
        self._max_guesses = config.num_speculative_tokens
        self._index = NgramIndex(token_ids, config.prompt_lookup_min, config.prompt_lookup_max)
        self._num_seen_tokens = len(token_ids)
        self._has_match = False
        # The position of the token that is guessed to come next or, without a match, of the last one guessed.
        self._source = len(token_ids)
        # The number of right guesses in a row, as an index into the two lists below.
        self._streak = 0
        self._hit_rates = list(_INITIAL_HIT_RATES)
        self._num_guesses = [_INITIAL_GUESSES] * len(_INITIAL_HIT_RATES)

    def update(self) -> None:
        """Scores the guesses against the tokens added since the last call, and finds a match if needed."""
        for token_id in self._token_ids[self._num_seen_tokens :]:
            if not self._has_match:
                break
            self._score(is_hit=token_id == self._token_ids[self._source])
        self._num_seen_tokens = len(self._token_ids)
        if not self._has_match and (source := self._index.find(near=self._source)):
            self._source = source
            self._has_match = True

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Yields each guessed token, with the chance that it and all before it are right."""
        if not self._has_match:
            return
        # A match that runs into the sequence's end goes on with its own guesses.
        period = len(self._token_ids) - self._source
        chance = 1.0
        for index in range(self._max_guesses):
            chance *= self._hit_rates[min(self._streak + index, len(self._hit_rates) - 1)]
            yield self._token_ids[self._source + index % period], chance

    def _score(self, is_hit: bool) -> None:
        streak = self._streak
        self._num_guesses[streak] = min(self._num_guesses[streak] + 1, _RECENT_GUESSES)
        self._hit_rates[streak] += (is_hit - self._hit_rates[streak]) / self._num_guesses[streak]
        self._streak = min(streak + 1, len(self._hit_rates) - 1) if is_hit else 0
        self._source += 1
        self._has_match = is_hit
