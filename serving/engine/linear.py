"""Linear layers. Where the CPU has a kernel for it, their weights are "packed": kept in fp16."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import linear

Linear = Callable[[Tensor], Tensor]


@cache
def can_pack() -> bool:
    """Tries the packed kernel, which exists only on x86 and in a namespace that torch is retiring."""
    try:
        ones = torch.ones(2, 2)
        return bool(packed(ones, None)(ones).sum() == 8)
    except (RuntimeError, AttributeError):
        return False


def in_fp16_range(weight: Tensor) -> bool:
    low, high = weight.aminmax()
    return bool(max(-low.float(), high.float()) <= torch.finfo(torch.float16).max)


def packed(weight: Tensor, bias: Tensor | None) -> Linear:
    """Keeps the weight in fp16, which halves what a step reads from memory, and computes in fp32."""
    weights = torch.ops.quantized.linear_prepack_fp16(
        weight.float(), None if bias is None else bias.to(torch.float32, copy=True)
    )
    product = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda rows: product(rows, weights)


def plain(weight: Tensor, bias: Tensor | None) -> Linear:
    return partial(linear, weight=weight, bias=bias)
