"""The monotone rational-quadratic spline of Durkan et al. (2019; arXiv 1906.04032). It needs fp32."""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

BINS = 10
BOUND = 5.0  # outside [-BOUND, BOUND] the spline is the identity
MINIMUM = 1e-3  # the smallest slope, and the smallest bin as a fraction of the range


def _knots(logits: Tensor) -> Tensor:
    fractions = MINIMUM + (1 - MINIMUM * BINS) * logits.softmax(-1)
    inner = BOUND * (2 * fractions.cumsum(-1)[..., :-1] - 1)
    return pad(pad(inner, (1, 0), value=-BOUND), (0, 1), value=BOUND)


def spline(x: Tensor, widths: Tensor, heights: Tensor, slopes: Tensor, inverse: bool = False) -> tuple[Tensor, Tensor]:
    """Transform `x` (...) elementwise. Returns the result and the log of the forward map's derivative.

    `widths` and `heights` (..., BINS) and the slopes at the inner knots (..., BINS - 1) are unnormalised.
    """
    xs, ys, slopes = _knots(widths), _knots(heights), pad(MINIMUM + softplus(slopes), (1, 1), value=1.0)
    value = x.clamp(-BOUND, BOUND)
    index = (value[..., None] >= (ys if inverse else xs)[..., 1:-1]).sum(-1, keepdim=True)
    ends = torch.cat([index, index + 1], -1)
    (left, right), (bottom, top), (d_left, d_right) = (knots.gather(-1, ends).unbind(-1) for knots in (xs, ys, slopes))
    width, height = right - left, top - bottom
    secant = height / width  # the paper's s. Its xi is the position within the bin, from 0 to 1
    curvature = d_left + d_right - 2 * secant

    if inverse:  # solve a quadratic for xi, in the numerically stable form
        rise = value - bottom
        linear = height * d_left - rise * curvature
        discriminant = linear.square() + 4 * (height * secant - linear) * secant * rise
        xi = (2 * secant * rise / (linear + discriminant.clamp(min=0).sqrt())).clamp(0, 1)
    else:
        xi = (value - left) / width
    middle = xi * (1 - xi)
    denominator = secant + curvature * middle
    y = left + xi * width if inverse else bottom + height * (secant * xi.square() + d_left * middle) / denominator
    derivative = (secant / denominator).square() * (
        d_right * xi.square() + 2 * secant * middle + d_left * (1 - xi) ** 2
    )
    inside = x.abs() <= BOUND
    return torch.where(inside, y, x), torch.where(inside, derivative.log(), 0)
