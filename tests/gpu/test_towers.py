"""Small random towers on the GPU back end, against the reference one."""

import pytest
import torch

from support import qwen3_asr
from support.models import randomize
from triptych.core.errors import StartupError
from triptych.core.prompt import TokenizedText
from triptych.core.settings import Settings
from triptych.encoder.loading import load_towers
from triptych.kernels.cuda.backend import CudaKernels
from triptych.kernels.reference import ReferenceKernels
from triptych.models.planning.memory_plan import gpu_plan
from triptych.models.registry import open_family
from triptych.models.towers.interface import TowerStreamState, run_to_completion

# Padding rows compute on whatever their memory holds.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


def assert_as_exact_as_torch(attention, compute):
    """flash-attn needs 16 bits, in which the error may be twice that of the reference back end."""
    dtype = torch.float32 if attention == "triton" else torch.float16
    exact = compute(ReferenceKernels())
    gpu_error = (compute(CudaKernels(dtype)).cpu() - exact).abs().max()
    reference_error = (compute(ReferenceKernels(dtype)) - exact).abs().max()
    assert gpu_error < 1e-4 + 2 * reference_error


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("qwen2_5", (1, 3, 84, 56)),
        pytest.param("qwen3_vl", (1, 3, 64, 32), marks=pytest.mark.slow),
        pytest.param("glm_ocr", (1, 3, 28, 56), marks=pytest.mark.slow),
        pytest.param("gemma4_e2b", (1, 3, 12, 24), marks=pytest.mark.slow),
        pytest.param("gemma4_a4b", (1, 3, 12, 24), marks=pytest.mark.slow),
        pytest.param("gemma4_unified", (1, 3, 12, 24), marks=pytest.mark.slow),
        pytest.param("aria", None, marks=pytest.mark.slow),
        pytest.param("deepseek", None, marks=pytest.mark.slow),
        ("idefics3", (2, 3, 32, 32)),
        ("whisper", None),
    ],
)
def test_a_tower_matches_the_reference(attention, folders, name, shape):
    family = open_family(Settings(str(folders[name])))
    tower_spec = family.towers[0]
    [(input_name, input_spec)] = family.load_tower(tower_spec, ReferenceKernels(), 64).input_specs.items()
    values = torch.randn(shape or (1, *input_spec.min_shape))
    if name == "aria":
        pixel_mask = values[:, 3]
        pixel_mask[:, 50:] = 0
        pixel_mask[:, :, 70:] = 0

    def encode(kernels):
        tower = family.load_tower(tower_spec, kernels, 64)
        [embeddings] = run_to_completion(tower.encode([{input_name: values}]))
        return embeddings

    assert_as_exact_as_torch(attention, encode)


@pytest.mark.slow
def test_qwen3_asrs_tower_matches_the_reference(attention, tmp_path):
    config = qwen3_asr.converted_config((1, 32, 8, 2, 2, 16, 8), (1, 32, 40, 2, 4))
    config["audio_config"] |= {"num_mel_bins": 16, "n_window_infer": 200}
    randomize(qwen3_asr.new_model(config)).save_pretrained(tmp_path)
    family = open_family(Settings(str(tmp_path)))
    item = {"input_features": torch.randn(2, 200, 16), "num_padding_frames": torch.tensor([[0.0], [130]])}

    def encode(kernels):
        [embeddings] = run_to_completion(family.load_tower(family.towers[0], kernels, 64).encode([item]))
        return embeddings

    assert_as_exact_as_torch(attention, encode)


def test_the_streams_kv_cache_is_within_the_memory_plan(attention, folders, monkeypatch):
    settings = Settings(str(folders["voxtral"]), device="cuda", dtype="float16")
    family = open_family(settings)
    kernels = CudaKernels(torch.float16)
    allocated_bytes = []

    def allocate_kv_cache(spec, num_blocks):
        allocated_bytes.append(num_blocks * kernels.block_bytes(spec))

    monkeypatch.setattr(kernels, "allocate_kv_cache", allocate_kv_cache)
    family.load_streaming_tower(family.towers[0], kernels, 2048, settings.max_encoder_streams)
    assert allocated_bytes[0] <= gpu_plan("encoder", family, settings)["--max-encoder-streams"]


@pytest.mark.slow
def test_a_streaming_tower_matches_the_reference(attention, folders):
    family = open_family(Settings(str(folders["voxtral"])))
    batches = torch.randn(3, 3, 8, 128)

    def encode(kernels):
        tower = family.load_streaming_tower(family.towers[0], kernels, max_tokens=12, max_streams=6)
        streams = [TowerStreamState(cache_index=5), TowerStreamState(cache_index=2)]
        outputs = []
        for steps in batches:
            outputs += tower.encode([{"input_features": steps[:2]}, {"input_features": steps[2:]}], streams)
        return torch.cat(outputs)

    assert_as_exact_as_torch(attention, encode)


@pytest.mark.triton
def test_an_encoder_starts_without_room_for_its_largest_image_but_not_without_its_weights(
    fake_gpu, folders, caplog
):
    settings = Settings(str(folders["qwen2_5"]), device="cuda", dtype="float16", gpu_memory_utilization=0.1)
    fake_gpu.largest_tensor = 2**20
    load_towers(open_family(settings), settings)
    assert "the largest inputs will fail" in caplog.text
    fake_gpu.largest_tensor = 100
    with pytest.raises(
        StartupError, match=r"encoder does not fit.*too much\); raise --gpu-memory-utilization"
    ):
        load_towers(open_family(settings), settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "bert_reranker", "clip", "siglip"])
def test_a_pooling_models_towers_match_the_reference(attention, folders, name):
    family = open_family(Settings(str(folders[name])))
    texts = [TokenizedText(token_ids=ids) for ids in ((1, 5, 2), (1, *range(3, 20), 2))]

    def encode(kernels):
        towers = {kind: family.load_tower(spec, kernels, 64) for kind, spec in family.towers_by_input.items()}
        outputs = run_to_completion(towers["text"].encode(list(towers["text"].make_items(texts))))
        if "image" in towers:
            [input_name] = towers["image"].input_specs
            pixels = torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)
            outputs += run_to_completion(towers["image"].encode([{input_name: pixels}]))
        return torch.cat([output.cpu() for output in outputs])

    assert_as_exact_as_torch(attention, encode)
