"""The LRU cache that holds embeddings, rasters, subprocesses' results and routes."""

from triptych.core.lru_cache import LRUCache


def test_the_least_recently_used_entry_is_evicted():
    cache = LRUCache(25)
    cache.put("a", 1, 10)
    cache.put("b", 2, 10)
    cache.get("a")
    cache.put("c", 3, 10)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_a_new_value_replaces_the_old_one_and_its_size():
    cache = LRUCache(25)
    cache.put("a", 1, 20)
    cache.put("a", 2, 5)
    assert (cache.get("a"), cache.size) == (2, 5)


def test_a_value_larger_than_the_cache_evicts_no_other():
    cache = LRUCache(25)
    cache.put("a", 1, 10)
    cache.put("b", 2, 26)
    assert [cache.get(key) for key in "ab"] == [1, None]


def test_the_entry_size_bounds_the_number_of_empty_values():
    cache = LRUCache(2, entry_size=1)
    for key in "abc":
        cache.put(key, key)
    assert [cache.get(key) for key in "abc"] == [None, "b", "c"]
