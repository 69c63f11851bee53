"""How a pooling model turns hidden states into an embedding or a score, as its checkpoint's files say.

An embedder's recipe is in the files of sentence-transformers. A reranker is a classifier with one label.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError

MODULES_FILE = "modules.json"
_MODULE_TYPES = ("Transformer", "Pooling", "Normalize", "LogitScore")
_MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""The pooling modes by their flags in older configs, in the order in which their vectors are joined."""


@dataclass(frozen=True, kw_only=True)
class PoolerSpec:
    """What a pooling model gives for an input, and how its texts are prepared."""

    task: Literal["embed", "score"] = "embed"
    """An embedder gives a vector for one input, and a reranker a score for a query with a document."""
    modes: tuple[str, ...] = ("mean",)
    """sentence-transformers' names of the poolings whose vectors are joined."""
    normalize: bool = False
    has_sigmoid: bool = False
    """Whether a score is the sigmoid of the logit."""
    labels: tuple[str | int, ...] = ()
    """For a language model that reranks, its tokens for "no", if it has one, and for "yes"."""
    max_tokens: int | None = None
    """The longest input that the model is meant for, if that is not its whole context."""
    dimensions: int | None = None
    """The number of an embedding's leading values that are kept by default."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """The texts that may go before an input, by name."""
    default_prompt_name: str = ""
    pools_prompt: bool = True
    lowercases: bool = False
    strips_punctuation: bool = False
    padded_length: int = 0
    """The length to which each text is padded, for a model that was trained to attend to its padding."""
    system_prompt: str = ""
    """If set, every input is a conversation, which gets this system message unless it has one."""
    score_template: str = ""
    """A chat template for the roles `query` and `document`, used if the checkpoint has none for them."""


def is_sequence_classifier(checkpoint: Checkpoint) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in architectures(checkpoint))


def architectures(checkpoint: Checkpoint) -> list[str]:
    return [str(name) for name in checkpoint.config.get("architectures") or ()]


def read_pooler(checkpoint: Checkpoint, default: PoolerSpec) -> PoolerSpec:
    """Returns the checkpoint's recipe, with `default`'s where its files are silent."""
    modules = _read_modules(checkpoint)
    model_config = checkpoint.read_json("config_sentence_transformers.json")
    transformer_config = checkpoint.read_json("sentence_bert_config.json")
    tokenizer_config = checkpoint.read_json("tokenizer_config.json")
    max_tokens = transformer_config.get("max_seq_length") or tokenizer_config.get("model_max_length")
    pooler = replace(
        default,
        max_tokens=int(max_tokens) if max_tokens else None,
        lowercases=bool(transformer_config.get("do_lower_case")),
        dimensions=model_config.get("truncate_dim"),
        prompts=model_config.get("prompts") or {},
        default_prompt_name=model_config.get("default_prompt_name") or "",
    )
    if "LogitScore" in modules or is_sequence_classifier(checkpoint):
        labels = _read_labels(checkpoint, modules.get("LogitScore"))
        return replace(
            pooler, task="score", labels=labels, has_sigmoid=_has_sigmoid(checkpoint.config, model_config)
        )
    if "Pooling" not in modules:
        return pooler
    pools_prompt = bool(modules["Pooling"].get("include_prompt", True))
    if pooler.prompts.get(pooler.default_prompt_name) and not pools_prompt:
        raise StartupError(
            f"{checkpoint.name} leaves its default prompt out of pooling, which is not supported"
        )
    modes = _read_modes(modules["Pooling"])
    return replace(pooler, modes=modes, normalize="Normalize" in modules, pools_prompt=pools_prompt)


def _read_modules(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Returns the config of each module of sentence-transformers, by the name of its class."""
    modules: dict[str, dict[str, Any]] = {}
    for module in checkpoint.read_json_list(MODULES_FILE):
        name = str(module["type"]).rpartition(".")[2]
        if name not in _MODULE_TYPES:
            raise StartupError(f"{MODULES_FILE} has a {name} module; supported: {', '.join(_MODULE_TYPES)}")
        modules[name] = {}
        if name in ("Pooling", "LogitScore"):
            filename = f"{module['path']}/config.json"
            modules[name] = checkpoint.read_json(filename)
            if not modules[name]:
                raise StartupError(f"{checkpoint.name} lacks {filename}, which {MODULES_FILE} names")
    return modules


def _read_modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    modes = config.get("pooling_mode") or [mode for flag, mode in _MODES_BY_FLAG.items() if config.get(flag)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if not modes or not set(modes) <= set(_MODES_BY_FLAG.values()):
        raise StartupError(f"the pooling {list(modes)} is not one of {', '.join(_MODES_BY_FLAG.values())}")
    return modes


def _read_labels(checkpoint: Checkpoint, logit_score: Mapping[str, Any] | None) -> tuple[str | int, ...]:
    """Returns `PoolerSpec.labels`, or none for a classifier with a head of its own."""
    config = checkpoint.config
    if tokens := config.get("classifier_from_token"):
        if isinstance(tokens, str) or len(tokens) > 2:
            raise ValueError('classifier_from_token must be like ["no", "yes"] or ["yes"]')
        return tuple(tokens)
    if logit_score:
        token_ids = (logit_score.get("false_token_id"), logit_score["true_token_id"])
        return tuple(token_id for token_id in token_ids if token_id is not None)
    num_labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    if num_labels != 1:
        raise StartupError(f"{checkpoint.name} is a classifier with {num_labels} labels; a reranker has one")
    return ()


def _has_sigmoid(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> bool:
    """Reads a reranker's activation from the places where versions of sentence-transformers have kept it."""
    path = (
        model_config.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    name = str(path).rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise StartupError(f"the reranker's activation is {name}; supported: Sigmoid, Identity")
    return name == "Sigmoid"
