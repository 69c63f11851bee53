"""BERT, RoBERTa and XLM-RoBERTa, as embedders or as cross-encoders. They run in the encoder alone."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.family import Family, TowerSpec
from triptych.models.pooling import PoolerSpec, read_pooler
from triptych.models.specs import LanguageModelSpec

_DEFAULTS = {
    "hidden_act": "gelu",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "type_vocab_size": 2,
    "vocab_size": 30522,
}
_RENAMES = (
    (r"^(bert|roberta)\.", ""),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)


def bert_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return checkpoint.config_section("", _DEFAULTS)


def padding_position(checkpoint: Checkpoint) -> int | None:
    """Returns the position that RoBERTa gives to padding, after which a text's begin. BERT has none."""
    if checkpoint.config["model_type"] == "bert":
        return None
    return int(checkpoint.config.get("pad_token_id", 1))


def describe(checkpoint: Checkpoint) -> Family:
    """Describes an embedder or, if the architecture is a sequence classifier, a cross-encoder."""
    checkpoint.set_tensor_renames(_RENAMES)
    config = bert_config(checkpoint)
    if config.get("position_embedding_type", "absolute") != "absolute" or config.get("is_decoder"):
        raise StartupError("config.json sets position_embedding_type or is_decoder, which is not supported")
    pooler = read_pooler(checkpoint, PoolerSpec())
    padding = padding_position(checkpoint)
    context_length = int(config["max_position_embeddings"]) - (0 if padding is None else padding + 1)
    is_reranker = pooler.task == "score"
    tower = TowerSpec(
        implementation=f"{__name__}.tower:BertTower",
        weight_prefixes=("embeddings.", "encoder.", *(("pooler.", "classifier.") if is_reranker else ())),
        hidden_size=config["hidden_size"],
        required_biases=".",
        max_sequence_length=context_length,
    )
    width = 1 if is_reranker else config["hidden_size"] * len(pooler.modes)
    return Family(
        checkpoint,
        LanguageModelSpec.without_layers(config["vocab_size"], width, context_length),
        ignored_weights=r"^(pooler|cls|lm_head)\.",
        pooler=pooler,
        text_tower=tower,
    )
