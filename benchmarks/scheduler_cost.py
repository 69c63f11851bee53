"""Times the scheduler alone, with 256 requests running and 2,000 waiting."""

import random
import statistics
import time

from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.scheduler import Scheduler

RUNNING, WAITING, STEPS = 256, 2000, 2000


def main() -> None:
    rng = random.Random(0)
    scheduler = Scheduler(Capacity(4096, 64, 2 * RUNNING, RUNNING, context_length=8192, embedding_tokens=0))
    request_id, times = 0, []
    while len(times) < STEPS:
        while len(scheduler.requests) < RUNNING + WAITING:
            prompt = Prompt(tuple(rng.choices(range(49152), k=100)))
            scheduler.add(request_id := request_id + 1, prompt, SamplingParams(rng.randint(200, 800)))
        start = time.perf_counter()
        plan = scheduler.schedule()
        scheduler.commit(plan, {chunk.request_id: 0 for chunk in plan.chunks})
        if len(plan.chunks) == RUNNING:
            times.append(1000 * (time.perf_counter() - start))
    print(f"schedule and commit: median {statistics.median(times):.2f} ms, longest {max(times):.2f} ms")


if __name__ == "__main__":
    main()
