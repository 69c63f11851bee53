"""The large families and their formats against their oracles, in one process or on several ranks."""

import json
import queue
import shutil
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import torch
import transformers

from support import families, image_files, quantizing
from support.cases import CASES
from support.in_process import Stages
from support.models import SMOLLM, save_random
from support.oracle import ChatOracle
from support.processes import Command, free_port
from triptych.client import image, message
from triptych.core.settings import Settings
from triptych.internal.v1.decoder_pb2 import GenerateRequest, SpanChunk
from triptych.internal.v1.decoder_pb2_grpc import DecoderServiceStub
from triptych.kernels.raw import from_torch
from triptych.kernels.reference import ReferenceKernels
from triptych.models.registry import open_family
from triptych.rpc.prompts import to_start
from triptych.rpc.tensors import to_chunk
from triptych.v1 import inference_pb2

IMAGES = [image_files.noise(0, (150, 90)), image_files.noise(1, (60, 120))]


def image_request(stages, images=IMAGES, detail="auto"):
    return stages.chat(
        [message("user", *(image(each, detail=detail) for each in images), "Why?")],
        8,
        logprobs=1,
        ignore_eos=True,
    )


def assert_matches(result, oracle, images=IMAGES, **options):
    expected, _ = oracle.logprobs("Why?", images, result.tokens, **options)
    torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(1), atol=1e-3, rtol=0)
    assert result.tokens == expected.argmax(1).tolist()


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_in_odd_chunks_beside_another_request(folders, cpu_kernels, name, tuned):
    stages = Stages(folders[name], cpu_kernels if tuned else ReferenceKernels())
    low = {"max_image_size": 490} if name == "aria" else {}
    requests = [image_request(stages, images, "low" if low else "auto") for images in (IMAGES, IMAGES[::-1])]
    results = stages.run(requests, stages.engine(max_num_batched_tokens=7))
    assert_matches(results[0], CASES[name].oracle(folders[name]), **low)
    assert results[0].logprobs != results[1].logprobs
    assert not tuned or stages.run(requests[:1])[0].logprobs == results[0].logprobs


def test_aria_splits_a_image_when_asked(folders, cpu_kernels):
    options = {"max_image_size": 490, "split_image": True}
    images = [image_files.noise(2, (900, 400))]
    stages = Stages(folders["aria"], cpu_kernels, mm_processor_kwargs=options)
    assert_matches(
        stages.run([image_request(stages, images)])[0],
        families.AriaOracle(folders["aria"]),
        images,
        **options,
    )


@pytest.mark.parametrize("size", [(1500, 1101), (333, 1700), (701, 701), (40, 9)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("aria", {}),
        ("aria", {"split_image": True, "max_image_size": 490}),
        ("gemma3", {"do_pan_and_scan": True}),
    ],
)
def test_resizing_ahead_of_transformers_changes_no_bit(folders, name, options, size):
    processor = open_family(Settings(str(folders[name]))).load_processor("image")
    pixels = image_files.noise_image(0, size)
    attachment = SimpleNamespace(width=size[0], height=size[1], decode=pixels.copy, cache_key=str)
    layout = processor.layout(
        attachment, processor.resolve_options(options, low_detail=False, num_attachments=1)
    )
    actual = np.concatenate([item.preprocess()["pixel_values"][:, :3] for item in layout.items])
    if name == "gemma3":
        options = options | processor._pan_and_scan_settings
    assert np.array_equal(actual, processor._image_processor([pixels], **options)["pixel_values"])


def test_qwen_as_transformers_saves_it(folders, cpu_kernels, tmp_path):
    oracle = families.QwenOracle(shutil.copytree(folders["qwen2_5"], tmp_path, dirs_exist_ok=True))
    oracle.model.save_pretrained(tmp_path, save_original_format=False)
    assert "text_config" in json.loads((tmp_path / "config.json").read_text())
    stages = Stages(tmp_path, cpu_kernels)
    assert_matches(stages.run([image_request(stages)])[0], oracle)


@pytest.mark.parametrize("method", quantizing.METHODS)
def test_quantized_towers_and_language_models(folders, cpu_kernels, tmp_path, method):
    packed, plain = quantizing.quantize(folders["qwen2"], tmp_path, method, skip=r"0\.self_attn\.k_proj")
    stages = Stages(packed, cpu_kernels)
    assert_matches(stages.run([image_request(stages)])[0], families.QwenOracle(plain))
    up = stages.model.transformer.layers[0].mlp.up_proj
    assert up.weight.nbytes < 1.3 * 2 * up.out_features * up.in_features


@pytest.mark.parametrize("name", CASES)
def test_float32_pixels_of_any_shape_go_into_a_bfloat16_tower(folders, name):
    stages = Stages(folders[name], ReferenceKernels(torch.bfloat16))
    for size in ((1, 1), (4000, 2)):
        request = image_request(stages, [image_files.noise(0, size)], "low")
        embeddings = stages.embeddings(request.media[0])
        assert (embeddings.dtype, len(embeddings)) == (torch.bfloat16, request.prompt.spans[0].num_embeds)
    assert len(stages.tokens([request])[0]) == 8


def test_only_the_latent_is_cached(folders, cpu_kernels):
    spec = Stages(folders["deepseek"], cpu_kernels).model.kv_cache_layout.main_spec
    assert cpu_kernels.block_bytes(spec) == 3 * (80 + 8) * 4 * cpu_kernels.block_size


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen2", {}),
        ("Qwen3", {"head_dim": 24}),
        ("Qwen3", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("Mistral", {"sliding_window": 20}),
    ],
)
def test_text_models(tmp_path, cpu_kernels, name, options):
    config = getattr(transformers, f"{name}Config")(**families.TEXT | options | {"vocab_size": 49152})
    save_random(getattr(transformers, f"{name}ForCausalLM"), config, tmp_path)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(tmp_path)
    stages = Stages(tmp_path, cpu_kernels)
    turns = [message("user", "Count" + " on" * 150)]
    engine = stages.engine(max_num_batched_tokens=11)
    expected = ChatOracle(tmp_path).tokens(turns, 12)
    assert [stages.tokens([stages.chat(turns, 12)], engine)[0] for _ in range(2)] == [expected] * 2


def read(stages, question, answer):
    token_ids = [token for each in answer for token in stages.tokenizer.vocabulary.encode_raw(each)]
    return stages.tokenizer.respond([message("user", question)], token_ids)


def test_aria_stops_at_the_end_of_a_turn_that_is_spelled_out(folders, cpu_kernels):
    _, piece = read(Stages(folders["aria"], cpu_kernels), "Hi", ["Yes.", "<|im", "_end", "|>", " and on"])
    assert (piece.text, piece.finish_reason) == ("Yes.", inference_pb2.FINISH_REASON_STOP)


@pytest.mark.parametrize(
    ("name", "task", "turn"),
    [("deepseek", "<|ref|>", "<|User|>"), ("qwen2", "<|box_start|>", "<|im_start|>")],
)
def test_task_tokens_pass_as_tokens_both_ways_and_turn_tokens_do_not(folders, cpu_kernels, name, task, turn):
    stages = Stages(folders[name], cpu_kernels)
    (prompt, piece) = read(stages, task + turn, [task, "cat", turn])
    token_id = stages.tokenizer.vocabulary.token_id
    assert (prompt.count(token_id(task)), piece.text) == (1, task + "cat")
    assert prompt.count(token_id(turn)) == read(stages, "Hi", [])[0].count(token_id(turn))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method", "ranks"),
    [
        ("qwen2", "awq", 4),
        ("deepseek_sigmoid", "nf4", 2),
        ("gemma3", "fp8", 2),
        ("deepseek", "gptq-act-order", 2),
    ],
)
def test_ranks_match_one(folders, cpu_kernels, tmp_path, name, method, ranks):
    packed, _ = quantizing.quantize(folders[name], tmp_path, method)
    stages = Stages(packed, cpu_kernels)
    port = free_port()
    request = image_request(stages, IMAGES[:1])
    [alone] = stages.run([request])
    flags = "--grpc-port", port, "-tp", ranks, "--max-num-batched-tokens", 16
    with Command("decoder", packed, *flags) as decoder, grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        decoder.wait_for("serving on")
        requests = queue.Queue()
        requests.put(GenerateRequest(start=to_start(request.prompt, request.sampling)))
        responses = DecoderServiceStub(channel).Generate(iter(requests.get, None))
        assert next(responses).spans_to_fetch == [0]
        requests.put(
            GenerateRequest(span=SpanChunk(chunk=to_chunk(from_torch(stages.embeddings(request.media[0])))))
        )
        logprobs = [each.chosen for response in responses for each in response.logprobs]
        requests.put(None)
    assert logprobs == pytest.approx(alone.logprobs, abs=1e-4)
