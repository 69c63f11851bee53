"""On the real weights, greedy tokens equal transformers' float32 ones, however the work is cut up."""

from dataclasses import dataclass

import pytest

from support import audio_files, image_files
from support.engines import preempting
from support.in_process import Stages
from support.models import SMOLLM, SMOLVLM, SMOLVLM2, WHISPER, folder_of
from support.oracle import ChatOracle, SpeechOracle
from triptych.client import image, message
from triptych.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.slow

TWO_BY_ONE = {"size": {"longest_edge": 1024}}
STORY = "Tell me a long story about a river, a market, a letter and a garden in winter. " * 3


@dataclass
class Cases:
    name: str
    stages: Stages
    requests: list
    expected: list


def smolvlm(name, kernels):
    red, blue = (image(image_files.circle(color), detail="low") for color in ("red", "blue"))
    first_turn = message("user", red, "Describe this image in detail.")
    conversations = [
        [message("user", STORY)],
        [first_turn],
        [message("user", blue, "Describe this image in detail.")],
        [message("user", "Here is one", red, "and another", blue, "How do they differ? Explain.")],
        [
            message("system", "Be thorough."),
            first_turn,
            message("assistant", "A circle."),
            message("user", "Say more."),
        ],
        [message("user", image(image_files.circle("green", (600, 200))), "Describe this image in detail.")],
    ]
    oracle = ChatOracle(folder_of(name))
    stages = Stages(folder_of(name), kernels, mm_processor_kwargs=TWO_BY_ONE)
    requests = [stages.chat(each, 24) for each in conversations]
    assert [span.num_embeds for span in requests[-1].prompt.spans] == [3 * 64]
    return stages, requests, [oracle.tokens(each, 24, **TWO_BY_ONE) for each in conversations]


def smollm(name, kernels):
    conversations = [
        [message("user", "What is the capital of France?")],
        [message("user", STORY)],
        [message("system", "Answer in verse."), message("user", "Why is the sky blue? 12345 — naïve 漢字")],
        [message("user", STORY), message("assistant", "Once upon a time."), message("user", "Go on.")],
    ]
    oracle = ChatOracle(folder_of(name))
    stages = Stages(folder_of(name), kernels)
    return (
        stages,
        [stages.chat(each, 40) for each in conversations],
        [oracle.tokens(each, 40) for each in conversations],
    )


def whisper(name, kernels):
    counting = " ".join(
        f"{word} is a word that we know."
        for word in ["River", "Market", "Letter", "Garden", "Winter", "Doctor", "Island", "Window", "Forest"]
    )
    german = audio_files.speak("Guten Morgen, ich möchte heute mit dem Zug nach Berlin fahren.", "de")
    clips = [
        (audio_files.speak(counting), "en"),
        (audio_files.speak(counting.replace("River", "Ocean")), None),
        (audio_files.speak(audio_files.SENTENCE), "en"),
        (german, None),
        (audio_files.saved(audio_files.tone(440)), "fr"),
    ]
    oracle = SpeechOracle(folder_of(name))
    stages = Stages(folder_of(name), kernels)
    requests = [stages.transcription(wav, language, 83) for wav, language in clips]
    expected = [
        oracle.tokens(*clip, 80)[len(request.prompt.token_ids) :]
        for clip, request in zip(clips, requests, strict=True)
    ]
    return stages, requests, expected


@pytest.fixture(
    scope="module",
    params=[(SMOLVLM, smolvlm), (SMOLVLM2, smolvlm), (SMOLLM, smollm), (WHISPER, whisper)],
    ids=lambda each: each[0].partition("/")[2],
)
def cases(request, cpu_kernels):
    name, build = request.param
    return Cases(name, *build(name, cpu_kernels))


def test_each_alone_with_cold_caches(cases):
    assert [cases.stages.tokens([request])[0] for request in cases.requests] == cases.expected
    assert len(set(map(tuple, cases.expected))) == len(cases.expected)


@pytest.mark.parametrize("max_num_batched_tokens", [3, 37])
def test_all_at_once_in_odd_chunks_without_the_prefix_cache(cases, max_num_batched_tokens):
    engine = cases.stages.engine(max_num_batched_tokens=max_num_batched_tokens, enable_prefix_caching=False)
    results = cases.stages.run(cases.requests, engine)
    assert [result.tokens for result in results] == cases.expected
    assert not any(result.cached_tokens for result in results)


def test_with_a_warm_prefix_cache(cases):
    engine = cases.stages.engine()
    cases.stages.run(cases.requests, engine)
    results = cases.stages.run(cases.requests, engine)
    assert [result.tokens for result in results] == cases.expected
    size = cases.stages.block_size
    assert [each.cached_tokens for each in results] == [
        (len(request.prompt.token_ids) - 1) // size * size for request in cases.requests
    ]


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_through_preemption(cases, enable_prefix_caching):
    engine = cases.stages.engine(enable_prefix_caching=enable_prefix_caching)
    assert (
        cases.stages.tokens(cases.requests, engine, before_step=preempting(engine, every=9)) == cases.expected
    )
    assert engine.scheduler.num_preemptions >= 2


def test_on_the_reference_kernels(cases):
    stages = Stages(folder_of(cases.name), ReferenceKernels())
    assert stages.tokens(cases.requests[1:3], stages.engine(max_num_batched_tokens=50)) == cases.expected[1:3]
