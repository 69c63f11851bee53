import numpy as np
import pytest
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from triptych.decoder.execution.aligner import dynamic_time_warping


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (12, 80), (30, 7)])
def test_the_path_is_that_of_transformers_plain_loops(shape):
    costs = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    rows, columns = _dynamic_time_warping(costs)
    assert dynamic_time_warping(costs) == columns[np.diff(rows, prepend=-1) > 0].tolist()
