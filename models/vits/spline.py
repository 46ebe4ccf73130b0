"""The monotone rational-quadratic spline of Durkan et al. (2019; arXiv 1906.04032). It needs fp32."""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

BINS = 10
BOUND = 5.0  # the spline is the identity beyond it
SMALLEST = 1e-3  # of a bin's share of the range, and of a slope


def _knots(logits: Tensor) -> Tensor:
    shares = SMALLEST + (1 - SMALLEST * BINS) * logits.softmax(-1)
    inner = BOUND * (2 * shares.cumsum(-1)[..., :-1] - 1)
    return pad(pad(inner, (1, 0), value=-BOUND), (0, 1), value=BOUND)


def spline(x: Tensor, widths: Tensor, heights: Tensor, slopes: Tensor, inverse: bool = False) -> tuple[Tensor, Tensor]:
    """Transform `x` (...) by unnormalised bins (..., BINS) and inner slopes (..., BINS - 1).

    Also returns the logarithm of the forward map's derivative.
    """
    across, up, slopes = _knots(widths), _knots(heights), pad(SMALLEST + softplus(slopes), (1, 1), value=1.0)
    value = x.clamp(-BOUND, BOUND)
    index = (value[..., None] >= (up if inverse else across)[..., 1:-1]).sum(-1, keepdim=True)
    ends = torch.cat([index, index + 1], -1)
    (left, right), (bottom, top), (first, last) = (knots.gather(-1, ends).unbind(-1) for knots in (across, up, slopes))
    width, height = right - left, top - bottom
    secant = height / width
    bend = first + last - 2 * secant

    if inverse:  # the root of a quadratic, in the form that does not cancel
        rise = value - bottom
        linear = height * first - rise * bend
        discriminant = linear.square() + 4 * (height * secant - linear) * secant * rise
        along = (2 * secant * rise / (linear + discriminant.clamp(min=0).sqrt())).clamp(0, 1)
    else:
        along = (value - left) / width
    middle = along * (1 - along)
    divisor = secant + bend * middle
    y = left + along * width if inverse else bottom + height * (secant * along.square() + first * middle) / divisor
    derivative = (secant / divisor).square() * (last * along.square() + 2 * secant * middle + first * (1 - along) ** 2)
    inside = x.abs() <= BOUND
    return torch.where(inside, y, x), torch.where(inside, derivative.log(), 0)
