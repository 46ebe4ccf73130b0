"""Registering a Python function as a PyTorch operator."""

from collections.abc import Callable

import torch
from torch import Tensor


def as_operator(name: str, function: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a function one operator, so that torch.compile and the memory estimate do not trace its loops.

    `fake` returns an empty tensor of the result's shape. `torch.library.custom_op` would do the same, but its
    first call takes seconds to import the compiler.
    """
    torch.library.define(f"tenuto::{name}", torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(f"tenuto::{name}", "default", function)
    torch.library.register_fake(f"tenuto::{name}", fake)
    operator: Callable[..., Tensor] = getattr(torch.ops.tenuto, name).default
    return operator
