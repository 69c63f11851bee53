"""The tensors of a language model like Llama, read into the stack. Each rank reads its own share."""

import torch

from triptych.kernels.interface import Activation, Linear
from triptych.models.family import Family
from triptych.models.layers.attention import Attention, LatentAttention
from triptych.models.layers.experts import Experts
from triptych.models.layers.language_model import Ends, LanguageModel
from triptych.models.layers.loader import Loader
from triptych.models.layers.rotary import PictureRotary, rotary_table
from triptych.models.layers.stack import Layer, Stack
from triptych.models.layers.workspace import Workspace
from triptych.models.text_config import ExpertsConfig, LatentConfig, TextConfig

_LATENT_EPSILON = 1e-6


def load(root: Loader, family: Family, max_rows: int) -> LanguageModel:
    text, kernels = family.text, root.kernels
    layers = [_layer(root.under(f"{text.body}.layers.{index}"), text, index) for index in range(text.layers)]
    size = text.latent.rotary_size if text.latent else text.head_size
    table = rotary_table(text.rope, size, 1 if root.reader.is_dry_run else family.context_length)
    table = table.to(kernels.device, kernels.dtype)
    pictures = PictureRotary(table, text.rope_axes, max_rows) if text.rope_axes else None
    work = Workspace(max_rows, kernels.allocate_activations)
    stack = Stack(kernels, layers, work, pictures.rows if pictures else table, root.ranks)
    ends = _ends(root.exact, text) if root.ranks.is_first else None
    return LanguageModel(text, stack, ends, family.cache_spec(root.ranks.count), pictures)


def load_mlp(mlp: Loader, hidden: int, width: int) -> tuple[Linear, Linear]:
    up = mlp.linear({"gate_proj": width, "up_proj": width}, hidden, Activation.SWIGLU, "outputs")
    return up, mlp.linear({"down_proj": hidden}, width, cut="inputs")


def _ends(root: Loader, text: TextConfig) -> Ends:
    tokens = root.table(f"{text.body}.embed_tokens", text.vocab_size, text.hidden)
    is_tied = text.may_tie and not root.has(f"{text.head}.weight")
    head = root.pack([tokens]) if is_tied else root.linear({text.head: text.vocab_size}, text.hidden)
    return Ends(tokens, root.rms_norm(f"{text.body}.norm", text.hidden, text.epsilon), head)


def _layer(layer: Loader, text: TextConfig, index: int) -> Layer:
    attention, mlp, hidden = layer.under("self_attn"), layer.under("mlp"), text.hidden
    experts = text.experts if text.experts and index >= text.experts.dense_layers else None
    attended = text.heads * (text.latent.value_size if text.latent else text.head_size)
    return Layer(
        layer.rms_norm("input_layernorm", hidden, text.epsilon),
        _latent_attention(attention, text, text.latent) if text.latent else _attention(attention, text),
        attention.linear({"o_proj": hidden}, attended, cut="inputs"),
        layer.rms_norm("post_attention_layernorm", hidden, text.epsilon),
        *load_mlp(
            mlp.under("shared_experts") if experts else mlp,
            hidden,
            experts.shared_width if experts else text.intermediate,
        ),
        experts=_experts(mlp, hidden, experts) if experts else None,
    )


def _attention(layer: Loader, text: TextConfig) -> Attention:
    size = text.head_size
    widths = {"q_proj": text.heads * size, "k_proj": text.kv_heads * size, "v_proj": text.kv_heads * size}
    norms = None
    if text.norms_heads:
        norms = layer.rms_norm("q_norm", size, text.epsilon), layer.rms_norm("k_norm", size, text.epsilon)
    qkv = layer.linear(widths, text.hidden, cut="outputs", unit=size)
    return Attention(qkv, widths["q_proj"] // layer.ranks.count, norms)


def _latent_attention(layer: Loader, text: TextConfig, sizes: LatentConfig) -> LatentAttention:
    plain, rank, heads = sizes.plain_size, sizes.rank, text.heads // layer.ranks.count
    query_size, expanded_size = plain + sizes.rotary_size, plain + sizes.value_size
    queries = layer.weight("q_proj", text.heads * query_size, text.hidden, "outputs")
    keys = layer.weight("kv_a_proj_with_mqa", rank + sizes.rotary_size, text.hidden)
    # The model turns neighbours, and the kernels turn halves.
    halves = torch.arange(sizes.rotary_size).view(-1, 2).T.flatten()
    starts = torch.arange(heads)[:, None] * int(query_size)
    parts = [queries, keys]
    if not layer.reader.is_dry_run:
        parts = [queries[(starts + torch.arange(plain)).flatten()], keys[:rank], keys[rank + halves]]
        parts.append(queries[(starts + plain + halves).flatten()])
    expansion = layer.weight("kv_b_proj", text.heads * expanded_size, rank, "outputs").float().chunk(heads)
    return LatentAttention(
        sizes,
        layer.pack(parts),
        layer.rms_norm("kv_a_layernorm", rank, _LATENT_EPSILON),
        [layer.exact.pack([each[:plain].T]) for each in expansion],
        [layer.exact.pack([each[plain:]]) for each in expansion],
    )


def _experts(mlp: Loader, hidden: int, config: ExpertsConfig) -> Experts:
    router = mlp.exact.linear({"router" if config.is_stacked else "gate": config.count}, hidden)
    if not config.is_stacked:
        pairs = [
            load_mlp(mlp.under(f"experts.{index}"), hidden, config.width) for index in range(config.count)
        ]
        return Experts(config, router, *map(mlp.kernels.group_experts, zip(*pairs, strict=True)))
    share, firsts = (
        mlp.ranks.share(config.width),
        mlp.tensor("experts.fc1.weight", config.count, hidden, 2 * config.width),
    )
    ups = [mlp.pack([half[share] for half in each.T.chunk(2)], None, Activation.SWIGLU) for each in firsts]
    downs = [
        mlp.pack([each[share].T])
        for each in mlp.tensor("experts.fc2.weight", config.count, config.width, hidden)
    ]
    return Experts(config, router, mlp.kernels.group_experts(ups), mlp.kernels.group_experts(downs))
