"""Differentiable operations on lists of tensors. On CUDA they launch far fewer kernels than a loop would."""

from typing import Any, cast

import torch
from torch import Tensor


def cast_all(weights: list[Tensor], half: torch.dtype) -> tuple[Tensor, ...]:
    """Cast fp32 tensors to half precision. Their gradients still accumulate in fp32."""
    return cast(tuple[Tensor, ...], _CastAll.apply(half, *weights))


def mean_absolute_errors(tensors: list[Tensor], targets: list[Tensor]) -> Tensor:
    """The L1 loss of each pair, as a vector in fp32."""
    if tensors[0].is_cuda:
        return cast(Tensor, _MeanAbsolutes.apply(*torch._foreach_sub(tensors, targets)))
    pairs = zip(tensors, targets, strict=True)
    return torch.stack([(tensor - target).abs().mean(dtype=torch.float32) for tensor, target in pairs])


class _MeanAbsolutes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *errors: Tensor) -> Tensor:
        ctx.save_for_backward(*errors)
        sums = torch._foreach_norm(errors, 1, dtype=torch.float32)
        return torch.stack(torch._foreach_div(sums, [error.numel() for error in errors]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        errors = ctx.saved_tensors
        factors = torch._foreach_div(gradient.contiguous().unbind(), [error.numel() for error in errors])
        return tuple(sign.mul_(factor) for sign, factor in zip(torch._foreach_sign(errors), factors, strict=True))


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, half: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        halves = _converted(list(weights), half)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(new for new, old in zip(halves, weights, strict=True) if not old.requires_grad))
        return tuple(halves)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        full = iter(_converted([gradient for gradient in gradients if gradient is not None], torch.float32))
        return None, *(None if gradient is None else next(full) for gradient in gradients)


def _converted(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if tensors:
        torch._foreach_copy_(copies, tensors)
    return copies
