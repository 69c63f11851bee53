"""Compares a running server's answers to a mixed batch, cold and with a prefix hit, with an oracle's."""

from concurrent.futures import ThreadPoolExecutor

from support import families, image_files
from triptych.client import Client, image, message

WIDE_IMAGE = image_files.noise(0, (200, 90))
TALL_IMAGE = image_files.noise(1, (60, 170))
SMALL_IMAGE = image_files.noise(2, (30, 30))
PROMPTS = [
    ("Describe" + " it" * 100, [WIDE_IMAGE]),
    ("Hello", []),
    ("And these?", [TALL_IMAGE, WIDE_IMAGE]),
    ("These?", [SMALL_IMAGE] * 3),
]
"""Each prompt is a text and its images."""
SAMPLING = {
    "max_tokens": 6,
    "temperature": 0,
    "logprobs": 5,
    "ignore_eos": True,
    # The oracles fail on an answer that contains image tokens.
    "logit_bias": dict.fromkeys(range(259, families.VOCAB_SIZE), -100),
    "skip_special_tokens": False,
}


def generate_cold_and_warm(server, prompts, api_key=None):
    """Sends all prompts at once, then again with the prefix cache warm. Returns (prompt, chunks) pairs."""
    with Client(server.address, api_key=api_key) as client, ThreadPoolExecutor(len(prompts)) as pool:

        def generate(prompt):
            text, images = prompt
            return list(client.generate([message("user", *map(image, images), text)], **SAMPLING))

        cold = list(pool.map(generate, prompts))
        warm = list(pool.map(generate, prompts))
    assert warm[0][-1].usage.cached_tokens > 256
    return list(zip(prompts * 2, cold + warm, strict=True))


def max_logprob_error(outputs, oracle):
    """Returns the largest difference between any reported top log-probability and the oracle's."""
    errors = []
    for (text, images), chunks in outputs:
        steps = [step for chunk in chunks for step in chunk.logprobs]
        assert len(steps) == SAMPLING["max_tokens"]
        token_ids = [step.chosen.token_id for step in steps]
        expected_steps, num_prompt_tokens = oracle.logprobs(text, images, token_ids)
        assert chunks[-1].usage.prompt_tokens == num_prompt_tokens
        for step, expected in zip(steps, expected_steps, strict=True):
            errors += [abs(top.logprob - expected[top.token_id]) for top in step.top]
    return float(max(errors))
