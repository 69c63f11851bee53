"""Chooses the replica whose caches are likeliest to help."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

from triptych.core.prompt import Prompt

_SHORTEST_PREFIX, _REMEMBERED_PREFIXES = 64, 65_536
_LOAD_RATIO, _LOAD_SLACK = 1.25, 2


class Candidate(Protocol):
    address: str

    @property
    def load(self) -> int: ...


Choice = TypeVar("Choice", bound=Candidate)


def by_key(replicas: Sequence[Choice], key: bytes) -> Choice:
    """Rendezvous hashing: every tokenizer agrees, and a new replica takes only its own share of the keys."""
    return max(replicas, key=lambda each: hashlib.sha256(key + each.address.encode()).digest())


def least_loaded(replicas: Sequence[Choice]) -> Choice:
    return min(replicas, key=lambda each: each.load)


class PrefixAffinity:
    """Prefers where the longest beginning of a prompt last went, unless that replica is much busier."""

    def __init__(self) -> None:
        self._homes: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, replicas: Sequence[Choice], prompt: Prompt) -> Choice:
        chosen = least_loaded(replicas)
        if len(replicas) == 1 or not (prefixes := _prefixes(prompt)):
            return chosen
        by_address = {each.address: each for each in replicas}
        homes = (by_address.get(self._homes.get(prefix, "")) for prefix in reversed(prefixes))
        home = next(filter(None, homes), None) or by_key(replicas, prefixes[0])
        if home.load <= _LOAD_RATIO * chosen.load + _LOAD_SLACK:
            chosen = home
        for prefix in prefixes:
            self._homes[prefix] = chosen.address
            self._homes.move_to_end(prefix)
        while len(self._homes) > _REMEMBERED_PREFIXES:
            self._homes.popitem(last=False)
        return chosen


def _prefixes(prompt: Prompt) -> list[bytes]:
    """Hashes of ever longer beginnings, each a quarter longer than the last."""
    digest, hashes, start, end = hashlib.sha256(prompt.cache_salt.encode()), [], 0, _SHORTEST_PREFIX
    while end <= len(prompt.token_ids):
        digest.update(array("q", prompt.token_ids[start:end]))
        digest.update("".join(span.key for span in prompt.spans if start <= span.start < end).encode())
        hashes.append(digest.digest()[:16])
        start, end = end, end + max(end // 4, _SHORTEST_PREFIX)
    return hashes
