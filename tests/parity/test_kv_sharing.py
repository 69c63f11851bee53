"""A layer that reads an earlier layer's cache, against a Llama that is patched to do the same."""

from dataclasses import replace

import torch
import transformers

from support.engines import Request
from support.in_process import Stages
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams


def test_a_layer_attends_to_its_source_layers_keys_and_values(tiny_llama, cpu_kernels):
    request = Request(Prompt(tuple(range(100, 190))), SamplingParams(8))
    unshared = Stages(tiny_llama, cpu_kernels).tokens([request])
    stages = Stages(tiny_llama, cpu_kernels)
    first, second = stages.family.language_model.layers
    second = replace(second, mixer=replace(second.mixer, kv_source_layer=0))
    spec = replace(stages.family.language_model, layers=(first, second))
    stages.family = replace(stages.family, language_model=spec)
    assert stages.model.kv_cache_layout.main_spec.num_layers == 1

    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    source, reader = (layer.self_attn for layer in oracle.model.layers)
    for name in ("k_proj", "v_proj"):
        outputs = []
        getattr(source, name).register_forward_hook(lambda _, __, output, kept=outputs: kept.append(output))
        getattr(reader, name).register_forward_hook(lambda *_, kept=outputs: kept.pop())
    expected = oracle.generate(torch.tensor([request.prompt.token_ids]), max_new_tokens=8, do_sample=False)

    shared = stages.tokens([request], stages.engine(max_num_batched_tokens=13))
    assert shared == [expected[0, -8:].tolist()]
    assert shared != unshared
