"""The commands that fail elsewhere, with their own flags, on small random checkpoints in the same layouts."""

import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import deepseek, families, pictures, quantizing, recordings, voxtral
from support.processes import Serve, eventually
from triptych.client import Client, image, message

WIDE, TALL, SMALL = pictures.noise(0, (200, 90)), pictures.noise(1, (60, 170)), pictures.noise(2, (30, 30))
QUESTIONS = [
    ("Describe" + " it" * 100, [WIDE]),
    ("Hello", []),
    ("And these?", [TALL, WIDE]),
    ("These?", [SMALL] * 3),
]


def answers(server, questions, key=None):
    """All at once, and then again with the prefix cache warm."""
    with Client(server.address, api_key=key) as client, ThreadPoolExecutor(len(questions)) as pool:

        def ask(question):
            turn = message("user", *map(image, question[1]), question[0])
            options = {
                "max_tokens": 6,
                "temperature": 0,
                "logprobs": 5,
                "ignore_eos": True,
                # The oracles fail on an answer that has a picture's tokens.
                "logit_bias": dict.fromkeys(range(259, families.VOCABULARY), -100),
                "skip_special_tokens": False,
            }
            return list(client.generate([turn], **options))

        cold, warm = list(pool.map(ask, questions)), list(pool.map(ask, questions))
    assert warm[0][-1].usage.cached_tokens > 256
    return list(zip(questions * 2, cold + warm, strict=True))


def worst_error(answered, oracle):
    errors = []
    for question, pieces in answered:
        steps = [each for piece in pieces for each in piece.logprobs]
        expected, prompt_tokens = oracle.logprobs(*question, [each.chosen.token_id for each in steps])
        assert (len(steps), pieces[-1].usage.prompt_tokens) == (6, prompt_tokens)
        errors += [
            abs(top.logprob - row[top.token_id])
            for step, row in zip(steps, expected, strict=True)
            for top in step.top
        ]
    return float(max(errors))


def test_qwen2_5_vl_in_nf4_with_a_packed_tower(tmp_path):
    packed, plain = quantizing.quantize(families.save_qwen(tmp_path / "source", "2_5"), tmp_path, "nf4")
    flags = """--host 127.0.0.1 --max-model-len 32767 --tensor-parallel-size 1 --gpu-memory-utilization 0.90
        --trust-remote-code --quantization bitsandbytes --load-format bitsandbytes"""
    with Serve(packed, *flags.split()) as server:
        assert worst_error(answers(server, QUESTIONS), families.QwenOracle(plain)) < 1e-3
        assert server.output.count("--gpu-memory-utilization is ignored") == 1


def test_qwen2_vl_in_awq_with_an_fp8_cache(tmp_path):
    packed, plain = quantizing.quantize(
        families.save_qwen(tmp_path / "source", "2"), tmp_path, "awq", skip="visual"
    )
    flags = """--trust-remote-code --enable-chunked-prefill --max_model_len 4096 --quantization awq_marlin
        --gpu_memory_utilization=0.8 --max-num-batched-tokens 4097 --kv-cache-dtype fp8_e4m3"""
    with Serve(packed, *flags.split()) as server:
        answered, oracle = answers(server, QUESTIONS), families.QwenOracle(plain)
    exact = worst_error(answered, oracle)
    oracle.round_its_cache_to_fp8()
    # A value on the edge between two FP8 numbers may round either way.
    assert worst_error(answered, oracle) < exact / 5


def test_deepseek_vl2(tmp_path):
    flags = """--trust_remote_code --hf_overrides '{"architectures": ["DeepseekVLV2ForCausalLM"]}'"""
    with Serve(deepseek.save(tmp_path), *shlex.split(flags)) as server:
        assert worst_error(answers(server, QUESTIONS), deepseek.DeepseekOracle(tmp_path)) < 1e-3


def test_aria_on_four_ranks_whose_group_a_dead_rank_ends(tmp_path):
    oracle = families.AriaOracle(families.save_aria(tmp_path / "new"))
    folder = families.as_arias_authors_saved_it(shutil.copytree(tmp_path / "new", tmp_path / "old"))
    with Serve(
        folder, *["--dtype", "auto", "--api-key", "token-abc123", "--tensor-parallel-size", "4"]
    ) as server:
        assert worst_error(answers(server, QUESTIONS[:2], "token-abc123"), oracle) < 1e-3
        [decoder] = server.children("decoder")
        ranks = decoder.children()
        assert len(ranks) == 3
        ranks[1].kill()
        server.wait_for("starting it again")
        eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in ranks))
        assert (server.output.count("rank 2 has died"), server.output.count("rank ")) == (1, 1)
        assert "Traceback" not in server.output


def test_voxtral_in_fp8_with_a_small_share_of_memory(tiny_voxtral, tmp_path):
    _, plain = quantizing.quantize(tiny_voxtral, tmp_path, "fp8", skip="ada_rms_norm")
    flags = """--trust-remote-code --host 127.0.0.1 --quantization fp8 --gpu-memory-utilization=0.24
        --served-model-name model --max-model-len 4096 --quantization fp8
        --compilation_config '{"cudagraph_mode": "PIECEWISE"}'"""
    clips = [recordings.warble(seed, 9) for seed in range(3)]
    with (
        Serve(tiny_voxtral, *shlex.split(flags)) as server,
        server.client() as client,
        ThreadPoolExecutor(3) as pool,
    ):
        files = [recordings.saved(clip, subtype="FLOAT") for clip in clips]
        heard = list(pool.map(lambda file: list(client.transcribe(file, timestamps="segments")), files))
    oracle = voxtral.VoxtralOracle(plain)
    for clip, pieces in zip(clips, heard, strict=True):
        tokens, logprobs = (torch.tensor(each) for each in oracle.scored(clip))
        assert [token for piece in pieces for token in piece.token_ids] == tokens[
            tokens >= voxtral.CONTROLS
        ].tolist()
        mean = next(segment.avg_logprob for piece in pieces for segment in piece.segments)
        assert mean == pytest.approx(logprobs[tokens >= voxtral.CONTROLS].mean().item(), abs=1e-4)
    assert oracle.tokens(clips[0]) != voxtral.VoxtralOracle(tiny_voxtral).tokens(clips[0])
