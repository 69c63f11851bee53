"""The fallback to transformers' layers, through a server."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch
import transformers

from support import image_files
from support.chat_api import image_part, user
from support.models import GPT2, SMOLVLM, folder_of
from support.oracle import ChatOracle
from support.processes import Serve
from triptych.client import Client, image, message

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of France is", "One, two, three, four, five, six, seven, eight, nine, ten. " * 8]


def test_gpt2_falls_back_by_itself_and_completes_as_transformers_does():
    with Serve(GPT2, "--max-num-batched-tokens", "23") as server, ThreadPoolExecutor(2) as pool:

        def complete(prompt):
            options = {"max_tokens": 12, "temperature": 0, "logprobs": 0}
            return server.openai.completions.create(model=GPT2, prompt=prompt, **options)

        cold = list(pool.map(complete, PROMPTS))
        warm = complete(PROMPTS[1])
        assert server.output.count("falls back to transformers") == 1
    assert warm.usage.prompt_tokens_details.cached_tokens >= 128
    assert warm.choices == cold[1].choices

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(GPT2))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(GPT2))
    for prompt, completion in zip(PROMPTS, cold, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
        expected = torch.cat(output.logits).log_softmax(1).amax(1).tolist()
        assert completion.choices[0].text == tokenizer.decode(output.sequences[0, -12:])
        assert completion.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)


def test_smolvlm_forced_through_it_answers_as_transformers_does_and_encodes_a_picture_once():
    picture = image(image_files.noise(0, (150, 90)))
    # The text comes first, so that the prefix cache cannot stand in for the encoder's.
    conversations = [[message("user", text, picture)] for text in ("What is this?", "Name its colours.")]
    flags = ["--model-impl", "transformers", "--mm-processor-kwargs", '{"do_image_splitting": false}']
    with Serve(SMOLVLM, *flags) as server, Client(server.address) as client:
        hits = server.metric_total("triptych_encoder_cache_lookups_total", result="memory")
        answers = [
            "".join(chunk.text for chunk in client.generate(turns, max_tokens=8, temperature=0))
            for turns in conversations
        ]
        assert server.metric_total("triptych_encoder_cache_lookups_total", result="memory") == hits + 1

    oracle = ChatOracle(folder_of(SMOLVLM))
    for turns, answer in zip(conversations, answers, strict=True):
        expected = oracle.tokens(turns, 8, do_image_splitting=False)
        assert answer == oracle.processor.decode(expected, skip_special_tokens=True)


def test_language_model_only_starts_no_encoder_and_is_named_when_a_picture_is_refused(folders):
    with Serve(folders["llava"], folders["qwen3_5"], "--language-model-only") as server:
        assert not server.service_processes("encoder")
        for name in ("llava", "qwen3_5"):
            ask = partial(server.openai.chat.completions.create, model=str(folders[name]), max_tokens=1)
            assert ask(messages=[user("Hello")]).usage.completion_tokens == 1
            with pytest.raises(openai.BadRequestError, match="pictures under --language-model-only"):
                ask(messages=[user(image_part(image_files.noise(0, (30, 30))))])
