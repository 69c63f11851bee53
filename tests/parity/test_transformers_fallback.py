"""Models that run on transformers' layers: equal to transformers, or refused. `CASES` has four more."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.models.granite import modeling_granite

from support import fallback, families, gemma3, image_files, quantizing
from support.engines import Request
from support.in_process import Stages
from support.models import edit_json
from triptych.client import image, message
from triptych.core.errors import StartupError
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.core.settings import DECODER, Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.families.transformers_fallback.modules import PackedLinear
from triptych.models.layers.tensor_parallel import TensorParallelGroup
from triptych.models.planning.inspection import inspect
from triptych.models.planning.memory_plan import host_plan
from triptych.models.registry import open_family

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8}
TEXT_MODELS = {
    # Conv1D, learned positions and a tied head.
    "gpt2": {},
    # Experts that are stored apart, and a width that is no multiple of a vector.
    "mixtral": EXPERTS | {"intermediate_size": 40},
    # Sliding and full layers, scaled embeddings and capped logits.
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 20,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": 2.0,
    },
    # Values that are narrower than the keys.
    "deepseek_v3": LATENT | {"qk_nope_head_dim": 16, "v_head_dim": 12},
    # Two calls of the attention function in a layer, and parameters that ignore the meta device.
    "diffllama": {},
}
PROMPT = tuple(range(3, 273, 3))
IMAGES = [image_files.noise(0, (150, 90)), image_files.noise(1, (60, 120))]


@pytest.fixture(scope="module")
def text_folders(tmp_path_factory):
    return {
        name: fallback.save_text(tmp_path_factory.mktemp(name), name, **fields)
        for name, fields in TEXT_MODELS.items()
    }


def text_request(token_ids=PROMPT):
    return Request(Prompt(token_ids), SamplingParams(4, temperature=0, logprobs=1))


@torch.no_grad()
def assert_equals_transformers(result, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    logprobs = (
        model(torch.tensor([[*PROMPT, *result.tokens[:-1]]])).logits[0, len(PROMPT) - 1 :].log_softmax(1)
    )
    assert result.tokens == logprobs.argmax(1).tolist()
    assert result.logprobs == pytest.approx(logprobs.amax(1).tolist(), abs=1e-4)


def refusal(folder, **settings):
    """Returns what `triptych check` says of a checkpoint that it refuses."""
    with pytest.raises(StartupError) as raised:
        family = open_family(Settings(str(folder), **settings))
        inspect(family).require_none(family)
    return str(raised.value)


def write_config(folder, model_type, **fields):
    """Writes a checkpoint that has no weights, so whatever refuses it has read none."""
    (folder / "config.json").write_text(
        json.dumps(families.TEXT | {"model_type": model_type, "pad_token_id": 0} | fields)
    )
    return folder


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_chunks_batches_and_prefix_hits_change_no_bit(text_folders, cpu_kernels, name):
    stages = Stages(text_folders[name], cpu_kernels)
    engine = stages.engine(max_num_batched_tokens=23)
    mixed, _ = stages.run([text_request(), text_request(PROMPT[:6:-9])], engine)
    [cached] = stages.run([text_request()], engine)
    [alone] = stages.run([text_request()])
    assert_equals_transformers(mixed, text_folders[name])
    assert cached.cached_tokens > 0
    assert mixed.logprobs == cached.logprobs == alone.logprobs


def test_experts_that_are_stored_as_3d_tensors(text_folders, cpu_kernels, tmp_path):
    folder = shutil.copytree(text_folders["mixtral"], tmp_path / "copy")
    model = transformers.AutoModelForCausalLM.from_pretrained(text_folders["mixtral"])
    model.save_pretrained(folder, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(folder / "model.safetensors")
    assert_equals_transformers(Stages(folder, cpu_kernels).run([text_request()])[0], text_folders["mixtral"])


@pytest.mark.parametrize("method", ["awq", "fp8"])
def test_quantized_layers_and_experts_stay_packed(cpu_kernels, tmp_path, method):
    source = fallback.save_text(tmp_path / "source", "mixtral", **EXPERTS)
    packed, plain = quantizing.quantize(source, tmp_path, method)
    stages = Stages(packed, cpu_kernels)
    assert not inspect(stages.family).unexpected
    assert_equals_transformers(stages.run([text_request()])[0], plain)
    layer = stages.model.model.decoder.layers[0]
    for linear in (layer.self_attn.q_proj.forward.layer, layer.mlp.experts.forward._down_projs[0]):
        assert linear.weight.nbytes < 1.6 * linear.in_features * linear.out_features


def test_the_weights_are_held_once_as_planned(text_folders, cpu_kernels):
    stages = Stages(text_folders["gpt2"], cpu_kernels)
    root = stages.model.model.root
    linears = [module.forward for module in root.modules() if isinstance(module.forward, PackedLinear)]
    assert root.transformer.wte.look_up.__self__ is root.lm_head.forward
    num_elements = sum(each.layer.in_features * each.layer.out_features for each in linears)
    num_elements += sum(each.numel() for each in root.parameters())
    num_elements += root.transformer.wpe.look_up.keywords["weight"].numel()
    planned = host_plan(DECODER, stages.family, Settings(device="cpu"))["weights"]
    assert 4 * num_elements == pytest.approx(planned, rel=0.01)


def test_two_ranks_divide_heads_and_experts(text_folders, monkeypatch):
    """The ranks are threads here, and both sample. test_server_parity.py has real ones."""
    barrier = threading.Barrier(2, timeout=60)
    parts = {}

    def all_reduce(group, x):
        parts[group.rank] = x.clone()
        barrier.wait()
        x.copy_(parts[0] + parts[1])
        barrier.wait()

    monkeypatch.setattr(TensorParallelGroup, "all_reduce", all_reduce)
    folder = text_folders["mixtral"]
    ranks = [Stages(folder, ReferenceKernels(), tensor_parallel_size=2) for _ in range(2)]
    for rank, stages in enumerate(ranks):
        stages.model = stages.family.load_language_model(
            ReferenceKernels(), 512, TensorParallelGroup(rank, 2)
        )
    first, second = (stages.model for stages in ranks)
    assert second.model.root.lm_head.weight is None
    assert second.model.decoder.layers[0].self_attn.q_proj.forward.layer.out_features == 32
    second.has_head, second.embed_tokens = True, first.embed_tokens
    head = Stages(folder, ReferenceKernels())
    head.run([text_request((3,))])
    second.compute_logits = head.model.compute_logits

    with ThreadPoolExecutor(2) as pool:
        [result], _ = pool.map(lambda stages: stages.run([text_request()]), ranks)
    assert_equals_transformers(result, folder)


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        (
            "unheard_of",
            {"auto_map": {"AutoConfig": "a.B"}},
            "does not have it, and the checkpoint's own code",
        ),
        ("t5", {}, "encoder-decoder"),
        ("vit", {}, "neither a causal language model"),
        ("electra", {}, "mask is neither causal nor a sliding window"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "does not generate text"),
        ("qwen4", {}, "indexed_attention and linear_attention layers"),
        ("bloom", {}, "none of its layers attends through transformers' attention interface"),
        ("gemma2", {}, "soft-caps the scores"),
        ("gpt_oss", EXPERTS, "has sinks"),
        ("doge", {}, "mask is neither causal nor a sliding window"),
        ("gpt2", {"n_head": 5, "num_attention_heads": 5}, "building it from config.json failed"),
    ],
)
def test_what_cannot_be_paged_is_refused_from_the_config_alone(tmp_path, model_type, fields, reason):
    assert reason in refusal(write_config(tmp_path, model_type, **fields))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x + x.roll(1, dims=1), "depends on other tokens outside attention"),
        (lambda x: x * (1 + torch.arange(x.shape[1]) // 8192)[:, None], "by their place in the batch"),
    ],
)
def test_the_dry_run_finds_layers_that_a_packed_batch_would_change(tmp_path, monkeypatch, change, reason):
    monkeypatch.setattr(modeling_granite.GraniteMLP, "forward", lambda _, x: change(x))
    assert reason in refusal(write_config(tmp_path, "granite"))


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gpt2", {"model_impl": "vllm"}, "--model-impl vllm does not allow; native: aria"),
        ("gpt2", {"tensor_parallel_size": 2}, "no tp_plan that divides its heads"),
        ("granite", {"tensor_parallel_size": 4}, "does not divide its 2 KV heads"),
    ],
)
def test_flags_that_do_not_suit_the_model_are_refused(tmp_path, model_type, settings, reason):
    assert reason in refusal(write_config(tmp_path, model_type), **settings)


def test_the_context_ends_where_longrope_would_change_earlier_tokens(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    write_config(tmp_path, "phi3", original_max_position_embeddings=256, rope_scaling=rope)
    assert open_family(Settings(str(tmp_path))).context_length == 256


def test_a_config_cannot_name_an_attention_kernel_to_download(tmp_path):
    write_config(
        tmp_path, "granite", attn_implementation="someone/kernel", _attn_implementation="someone/kernel"
    )
    assert open_family(Settings(str(tmp_path))).is_fallback


def test_missing_and_misshapen_tensors_are_found_in_the_headers(text_folders, tmp_path):
    file = shutil.copytree(text_folders["mixtral"], tmp_path / "copy") / "model.safetensors"
    tensors = load_file(file)
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    tensors["model.final_norm.weight"] = tensors.pop("model.norm.weight")
    tensors["lm_head.weight"] = torch.zeros(5, 64)
    save_file(tensors, file)
    problems = refusal(file.parent)
    assert "experts.2.w3.weight is missing" in problems
    assert "model.norm.weight is missing; the checkpoint has model.final_norm.weight" in problems
    assert "lm_head.weight has the shape [5, 64], but config.json implies [288, 64]" in problems


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gemma3", "attend to each other in both directions"),
        ("qwen3_vl", "from an image, besides the embeddings"),
    ],
)
def test_an_image_that_does_more_than_replace_embeddings_is_refused(folders, tmp_path, name, reason):
    folder = shutil.copytree(folders[name], tmp_path / "copy")
    if name == "gemma3":
        edit_json(folder / "tokenizer_config.json", extra_special_tokens=gemma3.SPECIAL_TOKENS)
        (folder / "processor_config.json").write_text(
            json.dumps({"image_seq_length": gemma3.TOKENS_PER_IMAGE})
        )
    assert reason in refusal(folder, model_impl="transformers")


def test_a_processor_that_disagrees_with_the_tower_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders["llava"], tmp_path / "copy")
    edit_json(folder / "processor_config.json", num_additional_image_tokens=0)
    assert "its tower makes 16 embeddings for its processor's 15 tokens" in refusal(folder)
    (folder / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in refusal(folder)


@pytest.mark.parametrize("name", ["internvl", "llava", "mistral3", "paddleocr_vl"])
def test_tokens_are_counted_without_resampling_pixels(folders, monkeypatch, name):
    processor = open_family(Settings(str(folders[name]))).load_processor("image")
    options = processor.resolve_options({}, low_detail=False, num_attachments=1)
    for size in ((1, 1), (3, 700), (333, 170), (9000, 20)):
        attachment = SimpleNamespace(width=size[0], height=size[1], cache_key=str)
        with monkeypatch.context() as patch:
            patch.delattr(Image.Image, "resize")
            [item] = processor.layout(attachment, options).items
        # `preprocess` raises unless the real pixels have the same layout.
        attachment.decode = Image.new("RGB", size).copy
        assert sum(array.nbytes for array in item.preprocess().values()) == item.num_input_bytes


def test_only_the_server_sets_the_processors_options(folders, cpu_kernels):
    def prompt_length(**options):
        stages = Stages(folders["internvl"], cpu_kernels, **options)
        return len(stages.chat([message("user", image(IMAGES[0]))], 1).prompt.token_ids)

    assert prompt_length(mm_processor_kwargs={"max_patches": 1}) < prompt_length()
    assert "and not patches" in refusal(folders["internvl"], mm_processor_kwargs={"patches": 1})
    processor = open_family(Settings(str(folders["internvl"]))).load_processor("image")
    with pytest.raises(ValueError, match="only the server's"):
        processor.resolve_options({"max_patches": 99}, low_detail=False, num_attachments=1)


def test_a_forced_model_shares_no_key_or_replica_with_the_native_one(tiny_idefics3, cpu_kernels):
    both = [Stages(tiny_idefics3, cpu_kernels, model_impl=name) for name in ("auto", "transformers")]
    native, forced = (stages.chat([message("user", image(IMAGES[0]), "Why?")], 4) for stages in both)
    assert both[0].family.fingerprint != both[1].family.fingerprint
    assert native.media[0].key != forced.media[0].key
    assert both[0].tokens([native]) == both[1].tokens([forced])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "oracle"),
    [
        (fallback.save_deepseek_ocr2, fallback.ProcessorOracle),
        (fallback.save_muse_glimmer, fallback.MuseGlimmerOracle),
    ],
)
def test_further_families(cpu_kernels, tmp_path, save, oracle):
    stages = Stages(save(tmp_path), cpu_kernels)
    assert not inspect(stages.family).problems
    request = stages.chat([message("user", *map(image, IMAGES), "Why?")], 6, logprobs=1, ignore_eos=True)
    [result] = stages.run([request], stages.engine(max_num_batched_tokens=23))
    expected, _ = oracle(tmp_path).logprobs("Why?", IMAGES, result.tokens)
    assert result.logprobs == pytest.approx(expected.amax(1).tolist(), abs=1e-3)
