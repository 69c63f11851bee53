"""Cache groups whose KV heads differ, and their views of one pool."""

import pytest
import torch

from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import SlidingWindowGroup
from triptych.kernels.reference import ReferenceKernels
from triptych.models.kv_cache_layout import KVCacheDtypes, make_kv_cache_layout
from triptych.models.layers.forward_batch import CacheLocation
from triptych.models.layers.kv_cache import KVCache, cache_locations
from triptych.models.specs import (
    AttentionSpec,
    GatedDeltaNetSpec,
    LanguageModelSpec,
    LayerSpec,
    MLPSpec,
    NormSpec,
)

NORM = NormSpec("norm", 1e-6)


def model_of(mixers):
    layers = tuple(LayerSpec(NORM, mixer, NORM, MLPSpec(8)) for mixer in mixers)
    return LanguageModelSpec(8, 8, 8, layers, NORM)


def hybrid(num_layers, period, window, window_heads, full_heads, head_dim=256):
    """Every `period`th layer has full attention, with heads twice as large as the others', as in Gemma 4."""
    windowed = AttentionSpec(16, window_heads, head_dim, sliding_window=window)
    full = AttentionSpec(16, full_heads, 2 * head_dim)
    return model_of(windowed if (index + 1) % period else full for index in range(num_layers))


@pytest.mark.parametrize("tp_size", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "model",
    [
        hybrid(15, 5, 512, 1, 1),
        hybrid(24, 6, 512, 2, 2),
        hybrid(30, 6, 1024, 8, 2),
        hybrid(60, 6, 1024, 16, 4),
        hybrid(7, 7, 1024, 3, 1),
    ],
)
def test_every_layer_has_one_place_and_little_is_wasted(model, tp_size):
    layout = make_kv_cache_layout(model, tp_size)
    assert sorted(cache_locations(layout)) == list(range(len(model.layers)))
    held = needed = 0
    for group, spec in zip(layout.groups, layout.specs, strict=True):
        num_tokens = group.sliding_window if isinstance(group, SlidingWindowGroup) else 8192
        held += num_tokens * layout.values_per_slot
        for index in group.layer_indices:
            mixer = model.layers[index].mixer
            assert (spec.num_kv_heads, spec.head_size) == (
                max(mixer.num_kv_heads // tp_size, 1),
                mixer.head_dim,
            )
            needed += num_tokens * 2 * spec.num_kv_heads * spec.head_size
    assert needed >= (0.9 if len(model.layers) > 7 else 0.75) * held


def test_a_uniform_model_is_one_group():
    layout = make_kv_cache_layout(model_of([AttentionSpec(4, 2, 16)] * 7))
    assert [group.layer_indices for group in layout.groups] == [tuple(range(7))]


@pytest.mark.parametrize("dtype", ["auto", "fp8", "float16", "int8"])
@pytest.mark.parametrize("is_tuned", [False, True])
def test_layers_of_different_shapes_do_not_overlap_in_the_pool(cpu_kernels, is_tuned, dtype):
    kernels = cpu_kernels if is_tuned else ReferenceKernels()
    layout = make_kv_cache_layout(hybrid(7, 3, 32, 3, 1, head_dim=12), dtypes=KVCacheDtypes(dtype))
    cache = KVCache(kernels, layout, num_blocks=len(layout.groups))
    locations = cache_locations(layout).values()
    # Each group holds the block with its own index.
    views = [
        tensor[location.group]
        for location in locations
        for tensor in (cache.layers[location.layer].keys, cache.layers[location.layer].values)
    ]
    for number, view in enumerate(views):
        view.fill_(number)
    assert all(torch.all(view == number) for number, view in enumerate(views))


def test_recurrent_layers_share_one_state_over_whole_blocks():
    delta_net = GatedDeltaNetSpec(16, 16, 128, 128, conv_kernel_size=4, norm_eps=1e-6)
    model = model_of(([delta_net] * 3 + [AttentionSpec(8, 2, 256)]) * 6)
    layout = make_kv_cache_layout(model)
    layer_size = 3 * 3 * 16 * 128 + 16 * 128 * 128
    assert layout.state_bytes == 18 * layer_size * 4 == 2 * make_kv_cache_layout(model, 2).state_bytes
    assert layout.all_groups(block_bytes=3 * 2**19)[1].num_blocks == 13
    assert cache_locations(layout)[4] == CacheLocation(group=1, state_offset=3 * layer_size)
    with pytest.raises(ValueError, match="every layer is recurrent"):
        model_of([delta_net])
    with pytest.raises(
        StartupError, match=r"2 KV heads, 3 key heads of linear attention and MLPs; it can be 1$"
    ):
        model_of([GatedDeltaNetSpec(3, 3, 8, 8, 4, 1e-6), AttentionSpec(8, 2, 8)]).check_tp_size(2)
