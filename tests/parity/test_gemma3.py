"""Gemma 3 against transformers, on small random weights: two kinds of cache, and bidirectional images."""

import json
import shutil

import pytest
import torch
import transformers

from support import gemma3, image_files
from support.engines import preempting
from support.in_process import Stages
from triptych.client import image, message
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import KVCacheGroup, SlidingWindowGroup
from triptych.kernels.reference import ReferenceKernels

IMAGES = [image_files.noise(0, (150, 90)), image_files.noise(1, (60, 120))]
QUESTION = "Why is this so? " * 12
NUM_TOKENS = 30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return gemma3.save(tmp_path_factory.mktemp("gemma3"))


@pytest.fixture(scope="module")
def oracle(folder):
    return gemma3.Gemma3Oracle(folder)


@pytest.fixture(scope="module")
def stages(folder, cpu_kernels):
    return Stages(folder, cpu_kernels)


def ask(stages, text=QUESTION, images=IMAGES):
    turn = message("user", *map(image, images), text)
    return stages.chat([turn], NUM_TOKENS, logprobs=1, ignore_eos=True)


def assert_matches(result, oracle, text=QUESTION, images=IMAGES, **options):
    expected, _ = oracle.logprobs(text, images, result.tokens, **options)
    assert result.tokens == expected.argmax(dim=1).tolist()
    torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(dim=1), atol=1e-4, rtol=0)


def test_layers_form_groups_of_one_size(stages):
    window = gemma3.SLIDING_WINDOW
    assert stages.family.kv_cache_layout().groups == (
        SlidingWindowGroup((0, 1), window),
        SlidingWindowGroup((3, 4), window),
        SlidingWindowGroup((6,), window),
        KVCacheGroup((2, 5)),
    )


def test_a_prompt_many_windows_long_gives_transformers_answer(stages, oracle):
    request = ask(stages)
    assert len(request.prompt.token_ids) > 10 * gemma3.SLIDING_WINDOW
    result, swapped = stages.run([request, ask(stages, images=IMAGES[::-1])])
    assert_matches(result, oracle)
    assert len(set(result.tokens)) > 5
    assert result.logprobs != swapped.logprobs


def test_these_weights_tell_bidirectional_attention_from_causal(stages, oracle):
    [result] = stages.run([ask(stages, "Why?", IMAGES[:1])])
    assert_matches(result, oracle, "Why?", IMAGES[:1])
    causal = oracle.causal_logits("Why?", IMAGES[0]).log_softmax(dim=0)[result.tokens[0]]
    assert abs(causal - result.logprobs[0]) > 1e-2


@pytest.mark.parametrize("token_budget", [1, 7, 50])
def test_chunks_of_any_size_give_the_same_bits(stages, token_budget):
    requests = [ask(stages), ask(stages, "Hello", [])]
    engine = stages.engine(max_num_batched_tokens=token_budget)
    expected = [stages.run([request])[0].logprobs for request in requests]
    assert [result.logprobs for result in stages.run(requests, engine)] == expected


def test_the_reference_kernels_agree_in_small_chunks(folder, oracle):
    stages = Stages(folder, ReferenceKernels())
    [result] = stages.run([ask(stages)], stages.engine(max_num_batched_tokens=13))
    assert_matches(result, oracle)


def test_a_prefix_hit_beyond_the_window_skips_the_images(stages, oracle):
    engine = stages.engine(max_num_batched_tokens=16)
    stages.run([ask(stages)], engine)
    request = ask(stages, QUESTION + "And then?")
    [result] = stages.run([request], engine)
    assert result.cached_tokens > request.prompt.spans[-1].end + 2 * gemma3.SLIDING_WINDOW
    assert result.num_fetched_spans == 0
    assert_matches(result, oracle, QUESTION + "And then?")


def test_a_prefix_hit_stops_before_an_image_that_it_would_split(stages, oracle):
    engine = stages.engine()
    stages.run([ask(stages)], engine)
    request = ask(stages, "No.")
    [result] = stages.run([request], engine)
    assert not any(span.start < result.cached_tokens < span.end for span in request.prompt.spans)
    assert_matches(result, oracle, "No.")


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_preemption_changes_no_bit(stages, oracle, enable_prefix_caching):
    requests = [ask(stages, QUESTION + str(index)) for index in range(3)]
    engine = stages.engine(max_num_batched_tokens=90, enable_prefix_caching=enable_prefix_caching)
    results = stages.run(requests, engine, before_step=preempting(engine, every=7))
    assert engine.scheduler.num_preemptions >= 2
    assert [result.logprobs for result in results] == [stages.run([each])[0].logprobs for each in requests]
    assert_matches(results[-1], oracle, QUESTION + "2")


def test_a_pool_too_small_for_full_attention_in_every_layer_is_enough(stages):
    requests = [ask(stages, QUESTION * 4 + str(index)) for index in range(2)]
    config = stages.engine(max_num_batched_tokens=16).scheduler.config
    num_tokens = len(requests[0].prompt.token_ids) + NUM_TOKENS
    num_blocks = config.num_blocks_needed(num_tokens)
    assert num_blocks < 0.6 * len(config.kv_cache_groups) * num_tokens / config.block_size
    engine = stages.engine(max_num_batched_tokens=16, num_blocks=num_blocks)
    assert stages.tokens(requests, engine) == stages.tokens(requests)


def test_pan_and_scan_makes_an_item_of_each_crop(folder, cpu_kernels, oracle):
    images = [image_files.noise(2, (800, 270))]
    stages = Stages(folder, cpu_kernels, mm_processor_kwargs={"do_pan_and_scan": True})
    request = ask(stages, "Why?", images)
    assert len({span.key for span in request.prompt.spans}) == 4
    assert_matches(stages.run([request])[0], oracle, "Why?", images, do_pan_and_scan=True)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (4000, 2)])
def test_an_image_of_any_shape_is_encoded(stages, oracle, size):
    images = [image_files.noise(3, size)]
    assert_matches(stages.run([ask(stages, "Why?", images)])[0], oracle, "Why?", images)


def test_a_checkpoint_as_transformers_saves_it_today(folder, cpu_kernels, oracle, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    oracle.model.save_pretrained(tmp_path, save_original_format=False)
    assert "layer_types" in json.loads((tmp_path / "config.json").read_text())["text_config"]
    stages = Stages(tmp_path, cpu_kernels)
    assert_matches(stages.run([ask(stages)])[0], oracle)


def test_the_text_only_model(tmp_path, cpu_kernels):
    stages = Stages(gemma3.save_text(tmp_path, final_logit_softcapping=2.0), cpu_kernels)
    request = ask(stages, images=[])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    prompt = torch.tensor([request.prompt.token_ids])
    output = model.generate(prompt, max_new_tokens=NUM_TOKENS, do_sample=False, eos_token_id=None)
    engine = stages.engine(max_num_batched_tokens=11)
    cold, warm = [stages.run([request], engine)[0] for _ in range(2)]
    assert cold.tokens == warm.tokens == output[0, prompt.shape[1] :].tolist()
    assert warm.cached_tokens > gemma3.SLIDING_WINDOW
    capped = model(prompt).logits[0, -1].log_softmax(dim=0)
    assert cold.logprobs[0] == pytest.approx(capped.max().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [({"final_logit_softcapping": 30.0}, "final_logit_softcapping"), ({"layer_types": ["x"]}, "layer_types")],
)
def test_a_config_that_would_give_wrong_answers_is_refused(folder, cpu_kernels, changes, problem):
    with pytest.raises(StartupError, match=problem):
        Stages(folder, cpu_kernels, hf_overrides={"text_config": changes})
