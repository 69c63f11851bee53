"""A small random Qwen3-MoE checkpoint in the published layout, and transformers as its oracle."""

import json

import transformers

from support import families
from support.models import save_random

CONFIG = families.TEXT | {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [1],
    "rope_theta": 200.0,
    "rope_scaling": None,
    "sliding_window": None,
    "use_sliding_window": False,
}


def save(folder, **changes):
    """Saves each expert as a module of its own, and the config with its published names."""
    families.save_tokenizer(folder, [], "none")
    published = json.dumps(CONFIG | changes | {"model_type": "qwen3_moe"})
    config = transformers.AutoConfig.for_model(**json.loads(published))
    save_random(transformers.Qwen3MoeForCausalLM, config, folder)
    (folder / "config.json").write_text(published)
    return folder


class TextOracle(families.Oracle):
    def load(self, folder):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        return model.float()

    def inputs(self, text, images):
        return self.prompt(text, []), {}
