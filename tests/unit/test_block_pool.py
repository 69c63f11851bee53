import itertools
import random

import pytest

from triptych.decoder.scheduling.block_pool import BlockPool


def cached_prefix(pool, keys):
    return list(itertools.takewhile(lambda block: block is not None, map(pool.get_cached_block, keys)))


def test_allocation_is_all_or_nothing():
    pool = BlockPool(3)
    cached = pool.allocate(1)
    pool.cache_block(cached[0], b"a")
    pool.free(cached)
    assert pool.allocate(3, cached) is None
    assert pool.num_free_blocks == 3
    assert cached_prefix(pool, [b"a"]) == cached
    assert len(pool.allocate(2, cached)) == 2
    assert pool.num_free_blocks == 0


def test_empty_blocks_go_first_and_then_the_end_of_the_oldest_prompt():
    pool = BlockPool(3)
    blocks = pool.allocate(2)
    pool.cache_block(blocks[0], b"a")
    pool.cache_block(blocks[1], b"b")
    pool.free(blocks)
    pool.allocate(1)
    assert cached_prefix(pool, [b"a", b"b"]) == blocks
    pool.allocate(1)
    assert cached_prefix(pool, [b"a", b"b"]) == blocks[:1]


@pytest.mark.parametrize("seed", range(30))
def test_no_block_is_lost_or_handed_out_while_held(seed):
    rng = random.Random(seed)
    pool = BlockPool(rng.randint(1, 12))
    block_tables = []
    contents = {}
    for _ in range(300):
        if block_tables and rng.random() < 0.45:
            pool.free(block_tables.pop(rng.randrange(len(block_tables))))
        else:
            word = bytes(rng.choices(b"ab", k=rng.randint(1, 5)))
            keys = [word[: end + 1] for end in range(len(word))]
            cached = cached_prefix(pool, keys)
            assert [contents[block] for block in cached] == keys[: len(cached)]
            in_use = set().union(cached, *block_tables)
            new_keys = keys[len(cached) :]
            new_blocks = pool.allocate(len(new_keys), cached)
            assert (new_blocks is None) == (len(in_use) + len(new_keys) > pool.num_blocks)
            if new_blocks is not None:
                assert not set(new_blocks) & in_use
                block_tables.append(cached + new_blocks)
                for block, key in zip(new_blocks, new_keys, strict=True):
                    contents[block] = key
                    if rng.random() < 0.7:
                        pool.cache_block(block, key)
        assert pool.num_free_blocks == pool.num_blocks - len(set().union(*block_tables))


def test_a_block_that_is_computed_again_replaces_a_free_duplicate_but_not_a_held_one():
    pool = BlockPool(3)
    first, second, third = pool.allocate(3)
    pool.cache_block(first, "key")
    pool.cache_block(second, "key")
    assert pool.get_cached_block("key") == first
    pool.free([first])
    pool.cache_block(third, "key")
    assert (pool.get_cached_block("key"), pool.allocate(1)) == (third, [first])
