import random

import pytest

from triptych.decoder.scheduling.block_pool import BlockPool


def test_allocation_is_all_or_nothing():
    pool = BlockPool(3)
    cached = pool.allocate(1)
    pool.publish(cached[0], b"a")
    pool.release(cached)
    assert pool.allocate(3, matched=cached) is None
    assert (pool.free, pool.match([b"a"])) == (3, cached)
    assert len(pool.allocate(2, matched=cached)) == 2
    assert pool.free == 0


def test_blank_blocks_go_first_and_then_the_end_of_the_oldest_prompt():
    pool = BlockPool(3)
    blocks = pool.allocate(2)
    pool.publish(blocks[0], b"a")
    pool.publish(blocks[1], b"b")
    pool.release(blocks)
    pool.allocate(1)
    assert pool.match([b"a", b"b"]) == blocks
    pool.allocate(1)
    assert pool.match([b"a", b"b"]) == blocks[:1]


@pytest.mark.parametrize("seed", range(30))
def test_no_block_is_lost_or_handed_out_while_held(seed):
    rng = random.Random(seed)
    pool, holders, contents = BlockPool(rng.randint(1, 12)), [], {}
    for _ in range(300):
        if holders and rng.random() < 0.45:
            pool.release(holders.pop(rng.randrange(len(holders))))
        else:
            word = bytes(rng.choices(b"ab", k=rng.randint(1, 5)))
            hashes = [word[: end + 1] for end in range(len(word))]
            matched = pool.match(hashes)
            assert [contents[block] for block in matched] == hashes[: len(matched)]
            held = {block for blocks in holders for block in blocks}
            fresh = pool.allocate(len(hashes) - len(matched), matched)
            assert (fresh is None) == (len(held | set(matched)) + len(hashes) - len(matched) > pool.size)
            if fresh is not None:
                assert not set(fresh) & (held | set(matched))
                holders.append(matched + fresh)
                for block, block_hash in zip(fresh, hashes[len(matched) :], strict=True):
                    contents[block] = block_hash
                    if rng.random() < 0.7:
                        pool.publish(block, block_hash)
        assert pool.free == pool.size - len({block for blocks in holders for block in blocks})
