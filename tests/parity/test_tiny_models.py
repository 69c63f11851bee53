"""Small random checkpoints, whose answers turn on every detail, against transformers."""

import random

import pytest
import torch

from support import audio_files, image_files
from support.in_process import Stages
from support.models import save_tiny_llama
from support.oracle import ChatOracle, SpeechOracle
from support.tokenizing import inputs_of
from triptych.client import image, message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.kernels.reference import ReferenceKernels


@pytest.fixture(scope="module", params=["cpu", "reference"])
def kernels(request, cpu_kernels):
    return cpu_kernels if request.param == "cpu" else ReferenceKernels()


@pytest.fixture(scope="module")
def stages(tiny_idefics3, kernels):
    return Stages(tiny_idefics3, kernels)


@pytest.fixture(scope="module")
def oracle(tiny_idefics3):
    return ChatOracle(tiny_idefics3)


def about(data, lead="", ask="What is it?", detail="auto"):
    return [message("user", lead, image(data, detail=detail), ask)]


def test_one_question_over_a_red_then_a_blue_image(stages, oracle):
    red = about(image_files.plain("red"))
    blue = about(image_files.plain("blue"))
    engine = stages.engine()
    results = [stages.run([stages.chat(each, 8)], engine)[0] for each in (red, blue)]
    assert [each.tokens for each in results] == [oracle.tokens(red, 8), oracle.tokens(blue, 8)]
    assert results[0].tokens != results[1].tokens
    assert results[1].cached_tokens == 0


@pytest.mark.parametrize("words", range(0, 24, 3))
def test_a_image_slid_across_chunk_edges(stages, oracle, words):
    conversation = about(image_files.noise(1, (90, 40)), lead=" word" * words)
    assert stages.tokens([stages.chat(conversation, 6)], stages.engine(max_num_batched_tokens=23)) == [
        oracle.tokens(conversation, 6)
    ]


def test_a_prefix_hit_that_ends_inside_a_image(stages, oracle):
    first, second = (about(image_files.noise(2), ask=ask) for ask in ("Why?", "How many are there?"))
    engine = stages.engine()
    request = stages.chat(second, 8)
    stages.run([stages.chat(first, 1)], engine)
    [result] = stages.run([request], engine)
    [span] = request.prompt.spans
    assert span.start < result.cached_tokens < span.end
    assert result.tokens == oracle.tokens(second, 8)


def test_a_image_that_the_prefix_cache_covers_is_not_asked_for(stages, oracle):
    first = about(image_files.noise(3), ask="Look closely. " * 30)
    second = [*first, message("assistant", "Done."), message("user", "Again?")]
    engine = stages.engine()
    results = [stages.run([stages.chat(each, 8)], engine)[0] for each in (first, second)]
    assert [each.num_fetched_spans for each in results] == [1, 0]
    assert results[1].tokens == oracle.tokens(second, 8)


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_tiny_pools_and_a_shared_image_give_an_idle_servers_answers(stages, enable_prefix_caching):
    shared = image_files.noise(4)
    # Random draws turn on the last bit, which only the tuned kernels keep the same in every batch.
    warm = not isinstance(stages.model.kernels, ReferenceKernels)
    requests = [
        stages.chat(
            about(shared, ask=f"Question {index}?", detail="low"),
            90,
            temperature=warm * index % 2,
            seed=index,
        )
        for index in range(5)
    ]
    blocks = stages.blocks_needed(requests[0]) + 1
    engine = stages.engine(
        num_blocks=blocks,
        max_num_batched_tokens=19,
        max_embedding_tokens=72,
        enable_prefix_caching=enable_prefix_caching,
    )
    assert stages.tokens(requests, engine) == [stages.tokens([request])[0] for request in requests]
    assert engine.scheduler.num_preemptions


def test_keys_cover_the_shape_the_detail_the_settings_and_the_dtype(tiny_idefics3, stages, kernels):
    def key(of, data, detail="auto"):
        return of.chat(about(data, detail=detail), 1).media[0].key

    pixels = image_files.noise_image(5, (20, 80))
    tall = image_files.saved(pixels, "BMP")
    wide = image_files.saved(image_files.Image.frombytes("RGB", (80, 20), pixels.tobytes()), "BMP")
    whole = Stages(tiny_idefics3, kernels, mm_processor_kwargs={"do_image_splitting": False})
    half = Stages(tiny_idefics3, kernels, dtype="bfloat16")
    keys = [key(stages, tall), key(stages, wide), key(stages, tall, "low"), key(whole, tall), key(half, tall)]
    assert len(set(keys)) == 5
    assert key(stages, tall) == keys[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"size": {"longest_edge": 250}}, {"size": {"longest_edge": 50}}, {"do_image_splitting": False}],
)
def test_prompts_and_pixels_equal_the_processors_at_any_size(tiny_idefics3, cpu_kernels, oracle, options):
    stages = Stages(tiny_idefics3, cpu_kernels, mm_processor_kwargs=options)
    rng = random.Random(0)
    for size in [
        (96, 96),
        (97, 48),
        (192, 96),
        *((rng.randint(8, 400), rng.randint(8, 400)) for _ in range(25)),
    ]:
        conversation = about(image_files.noise(0, size))
        request = stages.chat(conversation, 1)
        expected = oracle.inputs(conversation, **options)
        assert list(request.prompt.token_ids) == expected["input_ids"][0].tolist()
        assert torch.equal(
            torch.from_numpy(inputs_of(request.media[0])["pixel_values"]), expected["pixel_values"][0]
        )


@pytest.mark.parametrize("detail", ["auto", "low"])
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (40, 3), (3, 40), (4000, 2), (1, 4000), (64, 1)])
def test_a_sliver_keeps_its_color(stages, size, detail):
    request = stages.chat(about(image_files.plain("red", size), detail=detail), 1)
    crops = torch.from_numpy(inputs_of(request.media[0])["pixel_values"])
    assert len(crops) * 36 == request.prompt.spans[0].num_embeds
    assert crops.mean(dim=(0, 2, 3)).tolist() == [1, -1, -1]


def test_unknown_processor_settings_stop_the_start(tiny_idefics3, cpu_kernels):
    with pytest.raises(StartupError, match="max_pixels"):
        Stages(tiny_idefics3, cpu_kernels, mm_processor_kwargs={"max_pixels": 5}).chat([], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)]
)
def test_float32_inputs_go_into_towers_of_every_dtype(tiny_idefics3, tiny_whisper, oracle, dtype, error):
    conversation = about(image_files.noise(6))
    wav = audio_files.saved(audio_files.tone(300))
    vision, speech = (Stages(folder, ReferenceKernels(dtype)) for folder in (tiny_idefics3, tiny_whisper))
    for stages, request, expected in [
        (vision, vision.chat(conversation, 3), oracle.embeddings(conversation)),
        (speech, speech.transcription(wav, "en", 3), SpeechOracle(tiny_whisper).embeddings(wav)),
    ]:
        embeddings = stages.embeddings(request.media[0])
        assert embeddings.dtype == dtype
        assert (embeddings - expected).norm() / expected.norm() < error
        assert len(stages.tokens([request])[0]) == 3


def test_two_clips_under_whispers_equal_prompt(tiny_whisper, kernels):
    stages = Stages(tiny_whisper, kernels)
    oracle = SpeechOracle(tiny_whisper)
    clips = [audio_files.saved(audio_files.tone(pitch, 30)) for pitch in (200, 900, 3000)]
    requests = [stages.transcription(wav, "en", 103) for wav in clips]
    engine = stages.engine(num_blocks=2 * stages.blocks_needed(requests[0]) - 1)
    answers = stages.tokens(requests, engine)
    assert answers == [oracle.tokens(wav, "en", 100)[1:] for wav in clips]
    assert len(set(map(tuple, answers))) == 3
    assert engine.scheduler.num_preemptions


def test_languages_go_by_code_name_or_locale(tiny_whisper, cpu_kernels):
    language = Stages(tiny_whisper, cpu_kernels).tokenizer.language
    assert len({language(each) for each in ("de", "German", "de-AT", "DE_de")}) == 1
    with pytest.raises(InvalidRequest, match="'klingon' is not one of"):
        language("klingon")


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "max_shard_size": "100KB"},
        {"tie_word_embeddings": True, "num_key_value_heads": 1},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
    ],
    ids=["biases-and-shards", "tied", "linear-rope", "llama3-rope"],
)
def test_kinds_of_llama(tmp_path, cpu_kernels, config):
    folder = save_tiny_llama(tmp_path, **config)
    conversation = [message("user", "Count to one hundred, slowly. " * 9)]
    stages = Stages(folder, cpu_kernels)
    assert stages.tokens([stages.chat(conversation, 20)]) == [ChatOracle(folder).tokens(conversation, 20)]
