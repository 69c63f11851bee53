"""Makes an embedder or a reranker of a language model, whose hidden states the decoder then pools."""

from dataclasses import replace

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.family import Family
from triptych.models.pooling import MODULES_FILE, PoolerSpec, architectures, read_pooler

_DECODER_MODES = (("lasttoken",), ("mean",))
_RENAMES = (
    (r"^(embed_tokens|layers|norm)\.", r"model.\1."),
    (r"^language_model\.(embed_tokens|layers|norm)\.", r"model.\1."),
)
"""An embedder is often saved without its head, and so without the prefix of the module below the head."""
_CLASSIFIER_NAME = "score"

# Qwen's models were trained on the words of these prompts.
_QWEN_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_CONTENT_MACRO = (
    "{%- macro content(role) -%}"
    "{%- for message in messages if message.role == role -%}"
    "{%- if message.content is string -%}{{ message.content }}{%- else -%}"
    "{%- for part in message.content -%}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{%- endfor -%}{%- endif -%}{%- endfor -%}{%- endmacro -%}"
)
_QWEN3 = PoolerSpec(
    modes=("lasttoken",),
    normalize=True,
    score_template=(
        _CONTENT_MACRO + _QWEN_JUDGE + "<Instruct>: {{ content('system') or "
        "'Given a web search query, retrieve relevant passages that answer the query' }}"
        "\n<Query>: {{ content('query') }}\n<Document>: {{ content('document') }}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
    ),
)
_QWEN3_VL = replace(
    _QWEN3,
    system_prompt="Represent the user's input.",
    score_template=(
        _CONTENT_MACRO + _QWEN_JUDGE + "<Instruct>: {{ content('system') or "
        "'Given a search query, retrieve relevant candidates that answer the query.' }}"
        "<Query>:{{ content('query') }}\n<Document>:{{ content('document') }}"
        "<|im_end|>\n<|im_start|>assistant{{ '\\n' }}"
    ),
)
_OTHER = replace(_QWEN3, score_template="")
_DEFAULT_POOLERS = {
    "llama": _OTHER,
    "mistral": _OTHER,
    "qwen2": _OTHER,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
}
"""The model types that can be pooled, each with its recipe where the checkpoint gives none."""


def is_pooling_checkpoint(family: Family) -> bool:
    """Whether a language model's files show that it embeds or reranks, which `--runner auto` follows."""
    checkpoint = family.checkpoint
    if not _can_pool(family):
        return False
    has_no_head = any(
        name.endswith(("Model", "ForSequenceClassification")) for name in architectures(checkpoint)
    )
    return has_no_head or bool(checkpoint.read_json_list(MODULES_FILE))


def as_pooling_model(family: Family) -> Family:
    """Returns a language model's family with its pooler, and without a head that it does not need."""
    checkpoint = family.checkpoint
    if not _can_pool(family):
        raise StartupError(
            f"--runner pooling: of language models, only native {', '.join(_DEFAULT_POOLERS)} are pooled"
        )
    if _is_bidirectional(checkpoint):
        raise StartupError(f"{checkpoint.name} attends in both directions, and the decoder only causally")
    pooler = read_pooler(checkpoint, _DEFAULT_POOLERS[checkpoint.config["model_type"]])
    if pooler.modes not in _DECODER_MODES:
        raise StartupError(f"a language model is pooled by lasttoken or mean, not {', '.join(pooler.modes)}")
    checkpoint.add_tensor_renames(_RENAMES)
    family = replace(family, pooler=pooler)
    if pooler.labels:
        return family
    # A tied head is the table of token embeddings, so it takes no memory of its own.
    language_model = replace(
        family.language_model,
        tie_word_embeddings=True,
        lm_head_name="unused_head",
        classifier_name=_CLASSIFIER_NAME if pooler.task == "score" else None,
    )
    ignored_weights = "|".join(filter(None, (family.ignored_weights, r"^lm_head\.")))
    return replace(family, language_model=language_model, ignored_weights=ignored_weights)


def _can_pool(family: Family) -> bool:
    return not family.is_fallback and family.checkpoint.config["model_type"] in _DEFAULT_POOLERS


def _is_bidirectional(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return config.get("is_causal") is False or bool(config.get("use_bidirectional_attention"))
