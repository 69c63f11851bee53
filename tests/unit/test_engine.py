"""A failure in one request ends only that request."""

import asyncio
import threading
from dataclasses import replace

import pytest

from support import image_files
from support.in_process import Stages
from triptych.client import image, message
from triptych.core.errors import InternalError, InvalidRequest, Unavailable
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.core.shared_cores import SharedCores
from triptych.core.watchdog import Watchdog
from triptych.decoder.engine import Engine
from triptych.decoder.engine_loop import EngineLoop
from triptych.decoder.scheduling.request import EngineRequest


@pytest.fixture(scope="module")
def stages(tiny_idefics3, cpu_kernels):
    return Stages(tiny_idefics3, cpu_kernels)


def image_request(stages, seed):
    return stages.chat([message("user", image(image_files.noise(seed), detail="low"), "What?")], 6)


@pytest.mark.parametrize(
    "prompt",
    [
        Prompt(()),
        Prompt((1, 49280)),
        Prompt((1, -1)),
        Prompt((1, 1), (MediaSpan("a", 1, 2),)),
        Prompt((1, 1, 1), (MediaSpan("a", 0, 2), MediaSpan("b", 1, 2))),
        Prompt((1, 1), (MediaSpan("a", 0, 2, is_embed=b"\1"),)),
        Prompt((1, 1), (MediaSpan("a", 0, 2, SpanUse.CROSS_ATTEND),)),
        Prompt((1, 1), (MediaSpan("a", 0, 2, is_bidirectional=True),)),
        Prompt((1,) * 4096),
    ],
)
def test_a_prompt_that_could_not_run_is_refused_and_leaves_nothing(stages, prompt):
    engine = stages.engine()
    with pytest.raises(InvalidRequest):
        engine.add_request(EngineRequest(0, prompt, SamplingParams(1)))
    assert [name for name, count in engine.counters().items() if count] == ["blocks"]


def test_an_exception_in_a_batch_is_pinned_on_its_request(stages, monkeypatch):
    requests = [image_request(stages, seed) for seed in range(5)]
    expected = stages.tokens(requests)
    embed = stages.model.embed_tokens

    def failing_embed(token_ids, *rest):
        if 4242 in token_ids:
            raise RuntimeError("poison")
        embed(token_ids, *rest)

    monkeypatch.setattr(stages.model, "embed_tokens", failing_embed)
    requests[3] = replace(
        requests[3], prompt=replace(requests[3].prompt, token_ids=(*requests[3].prompt.token_ids, 4242))
    )
    results = stages.run(requests)
    assert "poison" in str(results.pop(3).error)
    assert [result.tokens for result in results] == expected[:3] + expected[4:]


def test_prompts_go_in_short_chunks_while_an_encoder_shares_the_cores(stages, tmp_path):
    path = str(tmp_path / "cores")
    engine = Engine(stages.model, stages.engine().scheduler.config, SharedCores(path))
    engine.add_request(EngineRequest(0, Prompt((1,)), SamplingParams(9)))
    engine.execute(engine.schedule())
    engine.add_request(EngineRequest(1, Prompt((2,) * 300), SamplingParams(9)))
    with SharedCores(path).encoding():
        engine.execute(beside := engine.schedule())
    assert [[len(chunk.token_ids) for chunk in step.scheduled] for step in (beside, engine.schedule())] == [
        [1, 64],
        [1, 236],
    ]


async def drain(collector):
    tokens = []
    while True:
        update = await asyncio.wait_for(collector.get(), 30)
        tokens += update.token_ids
        if update.finish_reason:
            return tokens


async def test_embeddings_of_the_wrong_length_fail_before_they_join_a_batch(stages):
    bad = image_request(stages, 0)
    good = image_request(stages, 1)
    [expected] = stages.tokens([good])
    engine = stages.engine()
    embeddings = stages.embeddings(bad.media[0])[1:], stages.embeddings(good.media[0])
    loop = EngineLoop(engine, Watchdog(30))
    collectors = [
        loop.add_request(EngineRequest(index, request.prompt, request.sampling))
        for index, request in enumerate((bad, good))
    ]
    for collector, span_embeddings in zip(collectors, embeddings, strict=True):
        # The request's state may be reported first.
        while not (spans_to_fetch := (await collector.get()).spans_to_fetch):
            pass
        assert spans_to_fetch == [0]
        loop.add_embeddings(collector.request_id, 0, span_embeddings)
    with pytest.raises(InternalError, match=r"takes \[36, 48\] embeddings, but got \[35, 48\]"):
        await drain(collectors[0])
    assert await drain(collectors[1]) == expected
    assert engine.num_computed_tokens == len(good.prompt.token_ids) + 5


async def test_a_frozen_loop_is_unhealthy_until_it_moves_again(stages, monkeypatch):
    engine = stages.engine()
    watchdog = Watchdog(0.05)
    thaw = threading.Event()
    run = engine.execute
    monkeypatch.setattr(engine, "execute", lambda step: thaw.wait(30) and run(step))
    loop = EngineLoop(engine, watchdog)
    await asyncio.sleep(0.1)
    collector = loop.add_request(EngineRequest(0, Prompt((1,)), SamplingParams(1)))
    await wait_for_health(watchdog, False)
    with pytest.raises(Unavailable):
        loop.add_request(EngineRequest(0, Prompt((1,)), SamplingParams(1)))
    thaw.set()
    assert len(await drain(collector)) == 1
    await wait_for_health(watchdog, True)


async def wait_for_health(watchdog, healthy):
    async with asyncio.timeout(30):
        while watchdog.is_healthy != healthy:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_a_dead_loop_is_unhealthy_and_leaves_no_caller_waiting(stages, monkeypatch):
    engine = stages.engine()
    watchdog = Watchdog(30)
    monkeypatch.setattr(engine.scheduler, "schedule", lambda _: 1 / 0)
    with pytest.raises(Unavailable, match="has stopped"):
        await drain(
            EngineLoop(engine, watchdog).add_request(EngineRequest(0, Prompt((1,)), SamplingParams(1)))
        )
    assert not watchdog.is_healthy
