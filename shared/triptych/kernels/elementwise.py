"""The element-wise operations of the kernel interface in plain torch, for any device."""

import torch
from torch import Tensor
from torch.nn import functional


class TorchElementwise:
    """The element-wise methods of `Kernels`, which the reference and CUDA back ends inherit."""

    def add(self, x: Tensor, y: Tensor, out: Tensor) -> None:
        torch.add(x, y, out=out)

    def multiply(self, x: Tensor, y: Tensor, out: Tensor) -> None:
        torch.mul(x, y, out=out)

    def sigmoid_gate(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        torch.mul(x, torch.sigmoid(gate), out=out)

    def gelu_tanh_gate(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        torch.mul(x, functional.gelu(gate, approximate="tanh"), out=out)

    def scale(self, x: Tensor, factor: float, out: Tensor) -> None:
        torch.mul(x, factor, out=out)

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor) -> None:
        torch.clamp(x, low, high, out=out)

    def soft_cap(self, x: Tensor, cap: float, out: Tensor) -> None:
        torch.mul(torch.tanh(x / cap), cap, out=out)
