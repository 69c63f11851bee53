"""`Kernels.project_heads` as one call for each head, for back ends whose calls are cheap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.kernels.interface import Kernels, Linear


def project_each_head(
    kernels: Kernels, x: Tensor, layers: Sequence[Linear], out: Tensor, appended: Tensor | None
) -> None:
    all_tokens = torch.arange(len(x))
    for head, layer in enumerate(layers):
        kernels.linear(x[:, head], layer, out[:, head, : layer.out_features])
        if appended is not None:
            # A copy that a captured pass can replay.
            kernels.index_select(appended[:, head], all_tokens, out[:, head, layer.out_features :])
