"""vLLM command lines for large models, run with their own flags on small checkpoints of the same layouts."""

import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import audio_files, deepseek, families, quantizing, voxtral
from support.processes import Serve, eventually, has_exited
from support.server_parity import PROMPTS, generate_cold_and_warm, max_logprob_error

pytestmark = pytest.mark.slow


def test_qwen2_5_vl_in_nf4_with_a_quantized_tower(tmp_path):
    source = families.save_qwen(tmp_path / "source", "2_5")
    quantized, dequantized = quantizing.quantize(source, tmp_path, "nf4")
    flags = """--host 127.0.0.1 --max-model-len 32767 --tensor-parallel-size 1 --gpu-memory-utilization 0.90
        --trust-remote-code --quantization bitsandbytes --load-format bitsandbytes"""
    with Serve(quantized, *flags.split()) as server:
        outputs = generate_cold_and_warm(server, PROMPTS)
    assert max_logprob_error(outputs, families.QwenOracle(dequantized)) < 1e-3
    assert server.output.count("--gpu-memory-utilization is ignored") == 1


def test_qwen2_vl_in_awq_with_an_fp8_kv_cache(tmp_path):
    source = families.save_qwen(tmp_path / "source", "2")
    quantized, dequantized = quantizing.quantize(source, tmp_path, "awq", skip="visual")
    flags = """--trust-remote-code --enable-chunked-prefill --max_model_len 4096 --quantization awq_marlin
        --gpu_memory_utilization=0.8 --max-num-batched-tokens 4097 --kv-cache-dtype fp8_e4m3"""
    with Serve(quantized, *flags.split()) as server:
        outputs = generate_cold_and_warm(server, PROMPTS)

    oracle = families.QwenOracle(dequantized)
    error_against_float32_cache = max_logprob_error(outputs, oracle)
    oracle.round_its_cache_to_fp8()
    # The match is not exact, since a value halfway between two FP8 numbers may round either way.
    assert max_logprob_error(outputs, oracle) < error_against_float32_cache / 5


def test_deepseek_vl2(tmp_path):
    flags = """--trust_remote_code --hf_overrides '{"architectures": ["DeepseekVLV2ForCausalLM"]}'"""
    with Serve(deepseek.save(tmp_path), *shlex.split(flags)) as server:
        outputs = generate_cold_and_warm(server, PROMPTS)
    assert max_logprob_error(outputs, deepseek.DeepseekOracle(tmp_path)) < 1e-3


def test_aria_on_four_ranks_that_all_exit_when_one_dies(tmp_path):
    oracle = families.AriaOracle(families.save_aria(tmp_path / "new"))
    folder = families.as_arias_authors_saved_it(shutil.copytree(tmp_path / "new", tmp_path / "old"))
    flags = "--dtype auto --api-key token-abc123 --tensor-parallel-size 4"
    with Serve(folder, *flags.split()) as server:
        outputs = generate_cold_and_warm(server, PROMPTS[:2], api_key="token-abc123")
        assert max_logprob_error(outputs, oracle) < 1e-3

        # The decoder is rank 0, and its subprocesses are ranks 1 to 3.
        [decoder] = server.service_processes("decoder")
        workers = decoder.children()
        assert len(workers) == 3
        workers[1].kill()
        server.wait_for("starting it again")
        eventually(lambda: all(map(has_exited, workers)))
        assert server.output.count("rank 2 has died") == 1
        assert server.output.count("rank ") == 1
        assert "Traceback" not in server.output


def test_voxtral_quantized_to_fp8_on_load(tiny_voxtral, tmp_path):
    _, dequantized = quantizing.quantize(tiny_voxtral, tmp_path, "fp8", skip="ada_rms_norm")
    flags = """--trust-remote-code --host 127.0.0.1 --quantization fp8 --gpu-memory-utilization=0.24
        --served-model-name model --max-model-len 4096 --quantization fp8
        --compilation_config '{"cudagraph_mode": "PIECEWISE"}'"""
    clips = [audio_files.warble(seed, 9) for seed in range(3)]
    with (
        Serve(tiny_voxtral, *shlex.split(flags)) as server,
        server.client() as client,
        ThreadPoolExecutor(len(clips)) as pool,
    ):

        def transcribe(samples):
            return list(client.transcribe(audio_files.saved(samples, subtype="FLOAT"), timestamps="segments"))

        outputs = list(pool.map(transcribe, clips))

    oracle = voxtral.VoxtralOracle(dequantized)
    for samples, chunks in zip(clips, outputs, strict=True):
        expected_ids, expected_logprobs = map(torch.tensor, oracle.scored(samples))
        is_text = expected_ids >= voxtral.NUM_SPECIAL_TOKENS
        token_ids = [token_id for chunk in chunks for token_id in chunk.token_ids]
        assert token_ids == expected_ids[is_text].tolist()
        first_segment = next(segment for chunk in chunks for segment in chunk.segments)
        assert first_segment.avg_logprob == pytest.approx(expected_logprobs[is_text].mean().item(), abs=1e-4)
    # The checks above would prove nothing if quantization left the answer as it was.
    assert oracle.tokens(clips[0]) != voxtral.VoxtralOracle(tiny_voxtral).tokens(clips[0])
