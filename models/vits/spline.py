"""The monotone rational-quadratic spline of Durkan et al. (2019; arXiv 1906.04032). It needs fp32."""

import torch
from torch import Tensor
from torch.nn.functional import hardtanh, pad, softplus

BINS = 10
BOUND = 5.0  # outside [-BOUND, BOUND] the spline is the identity
MINIMUM = 1e-3  # the smallest slope, and the smallest bin as a fraction of the range


def _knots(logits: Tensor) -> Tensor:
    fractions = MINIMUM + (1 - MINIMUM * BINS) * logits.softmax(-1)
    inner = BOUND * (2 * fractions.cumsum(-1)[..., :-1] - 1)
    low, high = (torch.full_like(inner[..., :1], end) for end in (-BOUND, BOUND))
    return torch.cat([low, inner, high], -1)


def spline(x: Tensor, widths: Tensor, heights: Tensor, slopes: Tensor, inverse: bool = False) -> tuple[Tensor, Tensor]:
    """Transform `x` (...) elementwise. Returns the result and the log of the forward map's derivative.

    `widths` and `heights` (..., BINS) and the slopes at the inner knots (..., BINS - 1) are unnormalised.
    """
    # The knots' x, y and slope are stacked, since a GPU is slowed by the number of operations here, not their size.
    slopes = pad(MINIMUM + softplus(slopes), (1, 1), value=1.0)
    knots = torch.cat([_knots(torch.stack([widths, heights])), slopes[None]])
    value = hardtanh(x, -BOUND, BOUND)
    index = (value[..., None] >= knots[int(inverse), ..., 1:-1]).sum(-1, keepdim=True)
    ends = torch.cat([index, index + 1], -1)
    at_ends = knots.gather(-1, ends.expand(3, *[-1] * ends.ndim))
    left, bottom, d_left, right, top, d_right = torch.cat(at_ends.unbind(-1)).unbind()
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
    inside = value == x
    return torch.where(inside, y, x), derivative.log() * inside
