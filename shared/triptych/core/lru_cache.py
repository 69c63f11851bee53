"""A cache that evicts its least recently used entries to stay within a size."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LRUCache(Generic[Value]):
    """A thread-safe LRU cache. Sizes are in the caller's unit, and each entry counts `entry_size` more."""

    def __init__(self, max_size: int, entry_size: int = 0) -> None:
        self.size = 0
        """The total size of the entries."""
        self._max_size = max_size
        self._entry_size = entry_size
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        """Returns a key's value and marks it as recently used, or returns None."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, size: int = 0) -> None:
        """Sets a key's value. One that is larger than the whole cache is not kept, and evicts no other."""
        size += self._entry_size
        with self._lock:
            if key in self._entries:
                self.size -= self._entries.pop(key)[1]
            if size > self._max_size:
                return
            self._entries[key] = (value, size)
            self.size += size
            while self.size > self._max_size:
                _, (_, evicted_size) = self._entries.popitem(last=False)
                self.size -= evicted_size
