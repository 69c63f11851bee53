"""The flags that follow `vllm serve MODEL` in each family's model card, README or vLLM recipe."""

_YARN = """{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}"""
_QWEN3_5 = "--port 8000 --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3"
_QWEN3_VL = """--tensor-parallel-size 8 --mm-encoder-tp-mode data --enable-expert-parallel --async-scheduling
    --media-io-kwargs '{"video": {"num_frames": -1}}' --host 0.0.0.0 --port 22002"""

RECOMMENDED_FLAGS = {
    "gemma4": [
        "--max-model-len 16384 --enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4",
        "--max-model-len 8192 --limit-mm-per-prompt image=4,audio=1",
        "--tensor-parallel-size 2 --max-model-len 32768 --gpu-memory-utilization 0.90",
        """--mm-processor-kwargs '{"max_soft_tokens": 560}'""",
    ],
    "glm_ocr": [
        """--allowed-local-media-path / --port 8080
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'""",
        "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1",
    ],
    "qwen3_5": [
        f"{_QWEN3_5} --enable-auto-tool-choice --tool-call-parser qwen3_coder",
        f"""{_QWEN3_5} --speculative-config '{{"method":"qwen3_next_mtp","num_speculative_tokens":2}}'""",
        f"{_QWEN3_5} --language-model-only",
        """--reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'""",
    ],
    "qwen3_moe": [
        "--enable-reasoning --reasoning-parser deepseek_r1",
        f"--rope-scaling '{_YARN}' --max-model-len 131072",
    ],
    "qwen3_vl": [
        _QWEN3_VL,
        """--tensor-parallel-size 8 --limit-mm-per-prompt.video 0 --mm-encoder-tp-mode data
        --mm-processor-cache-type shm --async-scheduling --gpu-memory-utilization 0.95""",
    ],
}
"""By the start of the `model_type`. The first of each is the one that a parity case is served with."""
