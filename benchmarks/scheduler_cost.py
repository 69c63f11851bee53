"""Times the scheduler alone, with 256 requests running and 2,000 waiting."""

import itertools
import random
import statistics
import time

from triptych.core.kv_cache_spec import KVCacheGroup
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.request import EngineRequest
from triptych.decoder.scheduling.scheduler import Scheduler

NUM_RUNNING = 256
NUM_WAITING = 2000
NUM_STEPS = 2000


def main() -> None:
    rng = random.Random(0)
    config = SchedulerConfig(
        num_blocks=4096,
        block_size=64,
        kv_cache_groups=(KVCacheGroup((0,)),),
        max_num_batched_tokens=2 * NUM_RUNNING,
        max_num_seqs=NUM_RUNNING,
        max_model_len=8192,
        max_embedding_tokens=0,
    )
    scheduler = Scheduler(config)
    request_ids = itertools.count()
    times = []
    while len(times) < NUM_STEPS:
        while len(scheduler.requests) < NUM_RUNNING + NUM_WAITING:
            prompt = Prompt(tuple(rng.choices(range(49152), k=100)))
            params = SamplingParams(max_tokens=rng.randint(200, 800))
            scheduler.add_request(EngineRequest(next(request_ids), prompt, params))
        start = time.perf_counter()
        step = scheduler.schedule()
        scheduler.update_from_output(step, {chunk.request_id: [0] for chunk in step.scheduled})
        if len(step.scheduled) == NUM_RUNNING:
            times.append(1000 * (time.perf_counter() - start))
    print(f"schedule and update: median {statistics.median(times):.2f} ms, longest {max(times):.2f} ms")


if __name__ == "__main__":
    main()
