"""Routing policies, which choose the replica whose caches are most likely to help."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Protocol, TypeVar

from triptych.core.lru_cache import LRUCache
from triptych.core.prompt import Prompt

_MIN_PREFIX_TOKENS = 64
_MAX_REMEMBERED_PREFIXES = 65_536
# A replica keeps its prompts while its load is at most `ratio * the lowest load + slack`.
_LOAD_RATIO = 1.25
_LOAD_SLACK = 2


class Routable(Protocol):
    """What routing needs to know of a replica."""

    address: str

    @property
    def load(self) -> int:
        """The number of calls in flight on the replica."""


ReplicaT = TypeVar("ReplicaT", bound=Routable)


def choose_by_key(replicas: Sequence[ReplicaT], key: bytes) -> ReplicaT:
    """Chooses by rendezvous hashing: all tokenizers agree, and a new replica moves only the keys it takes."""
    return max(replicas, key=lambda replica: hashlib.sha256(key + replica.address.encode()).digest())


def choose_least_loaded(replicas: Sequence[ReplicaT]) -> ReplicaT:
    return min(replicas, key=lambda replica: replica.load)


class PrefixAwareRouter:
    """Sends a prompt to the decoder that last got its longest prefix, unless that decoder is much busier."""

    def __init__(self) -> None:
        self._address_by_prefix: LRUCache[str] = LRUCache(_MAX_REMEMBERED_PREFIXES, entry_size=1)

    def choose(self, replicas: Sequence[ReplicaT], prompt: Prompt) -> ReplicaT:
        """Returns the replica for `prompt`, and remembers it for the prompt's prefixes."""
        if len(replicas) == 1:
            return replicas[0]
        least_loaded = choose_least_loaded(replicas)
        prefix_hashes = _hash_prefixes(prompt)
        if not prefix_hashes:
            return least_loaded
        chosen = self._preferred_replica(replicas, prefix_hashes)
        if chosen.load > _LOAD_RATIO * least_loaded.load + _LOAD_SLACK:
            chosen = least_loaded
        for prefix_hash in prefix_hashes:
            self._address_by_prefix.put(prefix_hash, chosen.address)
        return chosen

    def _preferred_replica(self, replicas: Sequence[ReplicaT], prefix_hashes: list[bytes]) -> ReplicaT:
        """Returns the replica that last got the longest known prefix, or else chooses by the shortest."""
        by_address = {replica.address: replica for replica in replicas}
        for prefix_hash in reversed(prefix_hashes):
            address = self._address_by_prefix.get(prefix_hash)
            if address in by_address:
                return by_address[address]
        return choose_by_key(replicas, prefix_hashes[0])


def _hash_prefixes(prompt: Prompt) -> list[bytes]:
    """Hashes ever longer prefixes of a prompt with their media keys, each at least a quarter longer."""
    digest = hashlib.sha256(prompt.cache_salt.encode())
    hashes = []
    start = 0
    end = _MIN_PREFIX_TOKENS
    while end <= len(prompt.token_ids):
        media_keys = "".join(span.key for span in prompt.spans if start <= span.start < end)
        digest.update(array("q", prompt.token_ids[start:end]))
        digest.update(media_keys.encode())
        hashes.append(digest.digest()[:16])
        start = end
        end += max(end // 4, _MIN_PREFIX_TOKENS)
    return hashes
