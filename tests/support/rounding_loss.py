"""The divergence from exact answers under `--quantization`, and under llama.cpp's ways of rounding."""

from dataclasses import replace

import torch
from torch.nn import functional

from support.engines import Request
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.request import OutputKind, PromptOutput

BLOCK_SIZE = 32


def q8_0(matrix):
    blocks = matrix.unflatten(-1, (-1, BLOCK_SIZE))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
    return ((blocks / scales).round() * scales).flatten(-2)


def q4_0(matrix):
    blocks = matrix.unflatten(-1, (-1, BLOCK_SIZE))
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return ((blocks / scales).nan_to_num().round().clamp(-8, 7) * scales).flatten(-2)


def divergence(exact, other):
    """Returns KL(exact || other) in nats a token, from [num_tokens, vocab_size] log-probabilities."""
    return float((exact.exp() * (exact - other)).sum(1).mean())


def answer_logprobs(stages, request, answer):
    """Returns our model's [len(answer), vocab_size] log-probabilities, if made to give that answer."""
    model = stages.model
    compute_logits = model.compute_logits
    all_logits = []

    def compute_and_keep_logits(hidden_states, logits):
        compute_logits(hidden_states, logits)
        model.kernels.call_eagerly(lambda: all_logits.append(logits.clone()))

    start = len(request.prompt.token_ids) - 1
    prompt = replace(request.prompt, token_ids=(*request.prompt.token_ids, *answer))
    scored = PromptOutput(OutputKind.SCORE, range(start, start + len(answer)))
    model.compute_logits = compute_and_keep_logits
    [result] = stages.run([Request(prompt, SamplingParams(1), request.media, scored)])
    model.compute_logits = compute_logits
    # The token that is sampled after the answer has a row of its own, before or after the scored ones.
    logprobs = torch.cat([logits for logits in all_logits if len(logits) > 1]).log_softmax(1)
    assert logprobs[range(len(answer)), answer].tolist() == result.prompt_logprobs
    return logprobs


@torch.no_grad()
def llama_cpp_logprobs(model, inputs, num_tokens, round_layers):
    """Returns transformers' log-probabilities before each of the last `num_tokens` tokens.

    Every linear layer's inputs are rounded as Q8_0. `round_layers` rounds the weights of the language model's
    layers, and the others are Q8_0, which loses less than the head's Q6_K in a Q4_0 file.
    """
    linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    for name, layer in linears.items():
        is_in_layers = "text_model" in name or ".decoder." in name or name.startswith("model.layers")
        round_weight = round_layers if is_in_layers else q8_0
        layer.forward = lambda x, layer=layer, round_weight=round_weight: functional.linear(
            q8_0(x), round_weight(layer.weight), layer.bias
        )
    logits = model(**inputs).logits[0, -num_tokens - 1 : -1]
    for layer in linears.values():
        del layer.forward
    return logits.log_softmax(1)


def chat_losses(make_stages, oracle, messages, num_tokens, methods=("int8", "int4")):
    """Returns the divergence of each way of rounding, over the exact model's greedy answer."""
    exact_stages = make_stages(None)
    request = exact_stages.chat(messages, num_tokens, min_tokens=num_tokens)
    [answer] = exact_stages.tokens([request])
    exact = answer_logprobs(exact_stages, request, answer)
    logprobs = {name: answer_logprobs(make_stages(name), request, answer) for name in methods}

    inputs = {"input_ids": torch.tensor([[*request.prompt.token_ids, *answer]])}
    if request.media:
        inputs["pixel_values"] = oracle.inputs(messages)["pixel_values"]
    for name, round_layers in (("Q8_0", q8_0), ("Q4_0", q4_0)):
        logprobs[name] = llama_cpp_logprobs(oracle.model, inputs, num_tokens, round_layers)
    return {name: divergence(exact, each) for name, each in logprobs.items()}
