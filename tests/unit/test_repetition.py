"""The loop detector against its definition."""

import random

from triptych.tokenizer.repetition import RepetitionDetector
from triptych.v1.inference_pb2 import RepetitionDetection


def test_it_fires_exactly_when_the_output_ends_in_enough_copies():
    generator = random.Random(0)
    num_hits = 0
    for _ in range(200):
        low, high = sorted(generator.choices(range(1, 6), k=2))
        count = generator.randint(2, 4)
        params = RepetitionDetection(min_pattern_size=low, max_pattern_size=high, min_count=count)
        detector = RepetitionDetector(params)
        tokens = []
        for token_id in generator.choices(range(2), k=30):
            tokens.append(token_id)
            sizes = range(low, min(high, len(tokens) // count) + 1)
            expected = any(tokens[-size * count :] == tokens[-size:] * count for size in sizes)
            assert detector.push(token_id) == expected
            num_hits += expected
    assert num_hits > 100
