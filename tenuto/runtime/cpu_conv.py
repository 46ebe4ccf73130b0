"""Convolutions that give PyTorch's results sooner on a CPU. On any other device they are PyTorch's own.

A long kernel goes through the DFT of short blocks, where it is a product: three real ones a frequency, for up to five
times fewer multiplications. That needs channels last, which PyTorch's kernels prefer too unless a weight learns.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv2d, conv_transpose1d, conv_transpose2d, pad

from tenuto.runtime.custom_ops import as_operator

MIN_TAPS, MIN_CHANNELS, MIN_POSITIONS = 5, 16, 1000  # below these, the transforms cost more than they save
# With AVX-512, PyTorch's convolutions can do three times the work of its matrix products, and blocks then win only
# for some grouped ones.
BLOCKS_PAY = torch.backends.cpu.get_cpu_capability() == "AVX2"
BLOCKS = 128  # at a time, which then stay in the cache


class Conv1d(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        weight, (stride,), (dilation,), padding = self.weight, self.stride, self.dilation, int(self.padding[0])
        if suits_blocks(x, weight, stride):
            return convolve(x, weight, self.bias, stride, dilation, self.groups)
        if stride > 2 and _is_plain_cpu(x):
            x, weight = _phases(x, weight, stride)
            return conv1d(x.contiguous(), weight, self.bias, padding=weight.shape[2] // 2, groups=self.groups)
        if (image := _channels_last(x, weight)) is None:
            return conv1d(x, weight, self.bias, stride, padding, dilation, self.groups)
        image = conv2d(image, weight[:, :, None], self.bias, (1, stride), (0, padding), (1, dilation), self.groups)
        return image[:, :, 0]


class ConvTranspose1d(nn.ConvTranspose1d):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        stride, padding = self.stride[0], int(self.padding[0])
        if (image := _channels_last(x, weight := self.weight)) is None:
            return conv_transpose1d(x, weight, self.bias, stride, padding)
        return conv_transpose2d(image, weight[:, :, None], self.bias, (1, stride), (0, padding))[:, :, 0]


class RowConv2d(nn.Conv2d):
    """Convolves each row of (B, C, period, T). Upstream has columns, whose weights it keeps, but rows are faster."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__(inputs, outputs, (kernel, 1), (stride, 1), (kernel // 2, 0))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.squeeze(3)
        if suits_blocks(x, weight, self.stride[0]):
            rows = convolve(rearrange(x, "b c period t -> (b period) c t"), weight, self.bias, self.stride[0], 1, 1)
            return rearrange(rows, "(b period) c t -> b c period t", b=len(x)).contiguous()
        return conv2d(x, weight[:, :, None], self.bias, self.stride[::-1], (0, weight.shape[2] // 2))


def _is_plain_cpu(x: Tensor) -> bool:
    traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return x.is_cpu and not (traced or torch.is_autocast_enabled("cpu"))


def _channels_last(x: Tensor, weight: Tensor) -> Tensor | None:
    """(B, C, 1, T), since only images have that layout; or None where it would be slower."""
    if (weight.requires_grad and torch.is_grad_enabled()) or not _is_plain_cpu(x):
        return None
    return x[:, :, None].contiguous(memory_format=torch.channels_last)


def suits_blocks(x: Tensor, weight: Tensor, stride: int) -> bool:
    slow_in_pytorch = weight.shape[1] < x.shape[1] and (stride == 1 or (stride == 2 and weight.requires_grad))
    return (
        (BLOCKS_PAY or slow_in_pytorch)
        and _is_plain_cpu(x)
        and weight.shape[2] >= MIN_TAPS * stride
        and min(weight.shape[1] * stride, len(weight)) >= MIN_CHANNELS
        and x.numel() // x.shape[1] >= MIN_POSITIONS * stride
    )


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, dilation: int, groups: int) -> Tensor:
    """`conv1d` of (B, C, T) with an odd kernel, padded by half of it."""
    return by_blocks(*(_phases(x, weight, stride) if stride > 1 else (x, weight)), bias, dilation, groups)


def _phases(x: Tensor, weight: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Each phase of the stride becomes a channel, which leaves a shorter kernel and no stride."""
    spare = -(weight.shape[2] // 2) % stride
    weight = rearrange(pad(weight, (spare, spare + stride - 1)), "o c (k s) -> o (c s) k", s=stride)
    return rearrange(pad(x, (0, -x.shape[2] % stride)), "b c (t s) -> b t (c s)", s=stride).mT, weight


def _block_size(taps: int) -> int:
    return 16 if taps <= 5 else 24 if taps <= 11 else max(64, 2 * taps - 32)


@cache
def _transforms(taps: int) -> tuple[Tensor, ...]:
    """From a block's samples and from the taps to the factors of the products, and from those to the outputs."""
    size = _block_size(taps)
    waves, inner, ends = np.fft.rfft(np.eye(size)).T, slice(1, -1), [0, -1]
    a, b = waves.real, waves.imag
    back_a, back_b = (np.fft.irfft(unit * np.eye(len(waves)))[:, : size - taps + 1] for unit in (1, 1j))
    of_samples = np.concatenate([a[ends], (a + b)[inner], a[inner], b[inner]])
    of_taps = np.concatenate([a[ends], a[inner], -(a + b)[inner], (a - b)[inner]])[:, :taps]
    to_outputs = np.concatenate([back_a[ends], (back_a + back_b)[inner], back_b[inner], -back_a[inner]]).T
    return tuple(torch.from_numpy(np.array(each, np.float32, order="C")) for each in (of_samples, of_taps, to_outputs))


def _joined(x: Tensor, reach: int, lead: int, unit: int) -> Tensor:
    """(B, C, T) -> (any, C): the clips end to end, `reach` apart, after `lead` zeros and filled to whole units."""
    rows, channels, length = x.shape
    total = rows * (length + reach)
    joined = x.new_empty(total + -total % unit + 2 * lead, channels)
    clips = joined[lead : lead + total].view(rows, -1, channels)
    joined[:lead], clips[:, :length], clips[:, length:], joined[lead + total :] = 0, x.mT, 0, 0
    return joined


def _blocks(joined: Tensor, size: int, hop: int, dilation: int, groups: int) -> Iterator[Tensor]:
    """Views (size, groups, blocks, dilation, C) of overlapping blocks, a few at a time."""
    blocks = joined.view(-1, dilation, groups, joined.shape[1] // groups).unfold(0, size, hop)
    yield from blocks.permute(4, 2, 0, 1, 3).split(max(BLOCKS // dilation, 1), 2)


def _through(transform: Tensor, blocks: Tensor) -> Tensor:
    """-> (products x groups, blocks x dilation, C)."""
    return (transform @ blocks.reshape(len(blocks), -1)).view(len(transform) * blocks.shape[1], -1, blocks.shape[4])


def _by_blocks(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, groups: int) -> Tensor:
    (rows, _, length), (outputs, inputs, taps) = x.shape, weight.shape
    of_samples, of_taps, to_outputs = _transforms(taps)
    size, hop, reach = of_samples.shape[1], len(to_outputs), dilation * (taps // 2)
    factors = (of_taps @ weight.reshape(-1, taps).T).view(-1, outputs // groups, inputs).mT
    joined = _joined(x, reach, reach, hop * dilation)
    y, shift = x.new_empty(len(joined) - 2 * reach, outputs), 0 if bias is None else bias.view(groups, 1, 1, -1)
    for source, target in zip(
        *(_blocks(*each, hop, dilation, groups) for each in ((joined, size), (y, hop))), strict=True
    ):
        products = torch.bmm(_through(of_samples, source), factors)
        torch.add((to_outputs @ products.view(len(of_taps), -1)).view(target.shape), shift, out=target)
    del joined
    clips = y[: rows * (length + reach)].view(rows, -1, outputs)[:, :length].contiguous()
    return clips.as_strided((rows, outputs, length), (length * outputs, 1, outputs)).detach()


def _taps_by_blocks(x: Tensor, weight: Tensor, gradient: Tensor, dilation: int, groups: int) -> Tensor:
    """The weight's gradient, by the same three transforms with another one last."""
    outputs, inputs, taps = weight.shape
    of_samples, of_taps, to_outputs = _transforms(taps)
    size, hop, reach = of_samples.shape[1], len(to_outputs), dilation * (taps // 2)
    sources = _blocks(_joined(x, reach, reach, hop * dilation), size, hop, dilation, groups)
    targets = _blocks(_joined(gradient, reach, 0, hop * dilation), hop, hop, dilation, groups)
    total = x.new_zeros(len(of_taps) * groups, outputs // groups, inputs)
    for source, target in zip(sources, targets, strict=True):
        total.baddbmm_(_through(to_outputs.T, target).mT, _through(of_samples, source))
    return (total.view(len(of_taps), -1).T @ of_taps).view(weight.shape)


def _laid_out(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty_strided((len(x), len(weight), x.shape[2]), (x.shape[2] * len(weight), 1, len(weight)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *ctx.sizes = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (of_x, of_weight, of_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    mirrored = rearrange(weight.flip(2), "(g o) c k -> (g c) o k", g=ctx.sizes[1])
    return (
        by_blocks(gradient, mirrored, None, *ctx.sizes) if of_x else None,
        taps_by_blocks(x, weight, gradient, *ctx.sizes) if of_weight else None,
        gradient.sum((0, 2)) if of_bias else None,
        None,
        None,
    )


by_blocks = as_operator("by_blocks", _by_blocks, _laid_out)
taps_by_blocks = as_operator("taps_by_blocks", _taps_by_blocks, lambda x, weight, *_: weight.new_empty(weight.shape))
torch.library.register_autograd("tenuto::by_blocks", _backward, setup_context=_remember)
