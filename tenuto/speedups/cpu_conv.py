"""Drop-in convolution layers that are faster on a CPU. On any other device they run PyTorch's own code.

A long kernel is applied by the overlap-save method: the signal is cut into short blocks, and in each block's discrete
Fourier transform the convolution is a product. With three real multiplications for each complex one, that takes up to
five times fewer multiplications. Other convolutions with frozen weights run in the faster channels-last layout.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv2d, conv_transpose1d, conv_transpose2d, pad
from torch.nn.utils.parametrize import is_parametrized

from tenuto.models.discriminators import waveform
from tenuto.runtime.custom_ops import as_operator

MIN_TAPS, MIN_CHANNELS, MIN_POSITIONS = 5, 16, 1000  # below these, the transforms cost more than they save
# With AVX-512, PyTorch's convolutions run up to three times as fast as its matrix products. Overlap-save is then
# faster only for some grouped convolutions.
BLOCKS_PAY = torch.backends.cpu.get_cpu_capability() == "AVX2"
BLOCKS = 128  # the blocks that are transformed at once, few enough to stay in the CPU's cache


class Conv1d(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        (kernel,), (stride,), (dilation,) = self.kernel_size, self.stride, self.dilation
        keeps_length = kernel % 2 and self.padding == (dilation * (kernel // 2),) and self.padding_mode == "zeros"
        if not (keeps_length and 1 in (stride, dilation) and x.ndim == 3 and _is_plain_cpu(x)):
            return super().forward(x)
        weight, padding = self.weight, dilation * (kernel // 2)
        if suits_blocks(x, weight, stride):
            return convolve(x, weight, self.bias, stride, dilation, self.groups)
        if stride > 2:
            x, weight = _polyphase(x, weight, stride)
            return conv1d(x.contiguous(), weight, self.bias, padding=weight.shape[2] // 2, groups=self.groups)
        if (image := _channels_last(x, weight)) is None:
            return conv1d(x, weight, self.bias, stride, padding, dilation, self.groups)
        image = conv2d(image, weight[:, :, None], self.bias, (1, stride), (0, padding), (1, dilation), self.groups)
        return image[:, :, 0]


class ConvTranspose1d(nn.ConvTranspose1d):
    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        is_simple = (output_size, self.output_padding, self.dilation, self.groups) == (None, (0,), (1,), 1)
        if not (is_simple and x.ndim == 3 and _is_plain_cpu(x)):
            return super().forward(x, output_size)
        weight, stride, padding = self.weight, self.stride[0], int(self.padding[0])
        if (image := _channels_last(x, weight)) is None:
            return conv_transpose1d(x, weight, self.bias, stride, padding)
        return conv_transpose2d(image, weight[:, :, None], self.bias, (1, stride), (0, padding))[:, :, 0]


class RowConv2d(waveform.RowConv2d):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.squeeze(3)
        if not suits_blocks(x, weight, self.stride[0]):
            return super().forward(x)
        rows = convolve(rearrange(x, "b c period t -> (b period) c t"), weight, self.bias, self.stride[0], 1, 1)
        return rearrange(rows, "(b period) c t -> b c period t", b=len(x)).contiguous()


def use_cpu_convolutions(network: nn.Module) -> None:
    """Give these layers' `forward` to a built network's normalised convolutions, which do most of its work.

    PyTorch gives a layer with weight norm or spectral norm a class of its own. Ours is put between that and torch.nn's.
    """
    faster: dict[type, type] = {nn.Conv1d: Conv1d, nn.ConvTranspose1d: ConvTranspose1d, waveform.RowConv2d: RowConv2d}
    for layer in network.modules():
        kind = type(layer).__bases__[0]
        if is_parametrized(layer) and kind in faster and layer.kernel_size != (1,):
            type(layer).__bases__ = (faster[kind],)


def _is_plain_cpu(x: Tensor) -> bool:
    traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return x.is_cpu and x.dtype == torch.float32 and not (traced or torch.is_autocast_enabled("cpu"))


def _channels_last(x: Tensor, weight: Tensor) -> Tensor | None:
    """The input as a channels-last image (B, C, 1, T), or None if the weight needs a gradient, which is slower so."""
    if weight.requires_grad and torch.is_grad_enabled():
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
    return by_blocks(*(_polyphase(x, weight, stride) if stride > 1 else (x, weight)), bias, dilation, groups)


def _polyphase(x: Tensor, weight: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Polyphase decomposition: each phase of the stride becomes a channel, which leaves a shorter kernel."""
    spare = -(weight.shape[2] // 2) % stride
    weight = rearrange(pad(weight, (spare, spare + stride - 1)), "o c (k s) -> o (c s) k", s=stride)
    return rearrange(pad(x, (0, -x.shape[2] % stride)), "b c (t s) -> b t (c s)", s=stride).mT, weight


def _block_size(taps: int) -> int:
    return 16 if taps <= 5 else 24 if taps <= 11 else max(64, 2 * taps - 32)


@cache
def _transforms(taps: int) -> tuple[Tensor, ...]:
    """Three matrices: the transform of a block's samples, that of the kernel, and the inverse of their product."""
    size = _block_size(taps)
    waves, inner, ends = np.fft.rfft(np.eye(size)).T, slice(1, -1), [0, -1]
    a, b = waves.real, waves.imag
    back_a, back_b = (np.fft.irfft(unit * np.eye(len(waves)))[:, : size - taps + 1] for unit in (1, 1j))
    block_transform = np.concatenate([a[ends], (a + b)[inner], a[inner], b[inner]])
    kernel_transform = np.concatenate([a[ends], a[inner], -(a + b)[inner], (a - b)[inner]])[:, :taps]
    inverse = np.concatenate([back_a[ends], (back_a + back_b)[inner], back_b[inner], -back_a[inner]]).T
    return tuple(
        torch.from_numpy(np.array(each, np.float32, order="C")) for each in (block_transform, kernel_transform, inverse)
    )


def _joined(x: Tensor, gap: int, lead: int, unit: int) -> Tensor:
    """(B, C, T) -> (any, C): `lead` zeros, then the clips with `gap` zeros between, padded to a multiple of `unit`."""
    clips, channels, length = x.shape
    total = clips * (length + gap)
    joined = x.new_empty(total + -total % unit + 2 * lead, channels)
    slots = joined[lead : lead + total].view(clips, -1, channels)
    joined[:lead], slots[:, :length], slots[:, length:], joined[lead + total :] = 0, x.mT, 0, 0
    return joined


def _blocks(joined: Tensor, size: int, hop: int, dilation: int, groups: int) -> Iterator[Tensor]:
    """Views (size, groups, blocks, dilation, C) of overlapping blocks, a few at a time."""
    blocks = joined.view(-1, dilation, groups, joined.shape[1] // groups).unfold(0, size, hop)
    yield from blocks.permute(4, 2, 0, 1, 3).split(max(BLOCKS // dilation, 1), 2)


def _transformed(transform: Tensor, blocks: Tensor) -> Tensor:
    """Returns (products x groups, blocks x dilation, C)."""
    return (transform @ blocks.reshape(len(blocks), -1)).view(len(transform) * blocks.shape[1], -1, blocks.shape[4])


def _by_blocks(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, groups: int) -> Tensor:
    (rows, _, length), (outputs, inputs, taps) = x.shape, weight.shape
    block_transform, kernel_transform, inverse = _transforms(taps)
    size, hop, gap = block_transform.shape[1], len(inverse), dilation * (taps // 2)
    factors = (kernel_transform @ weight.reshape(-1, taps).T).view(-1, outputs // groups, inputs).mT
    joined = _joined(x, gap, gap, hop * dilation)
    y, shift = x.new_empty(len(joined) - 2 * gap, outputs), 0 if bias is None else bias.view(groups, 1, 1, -1)
    for source, target in zip(
        *(_blocks(*each, hop, dilation, groups) for each in ((joined, size), (y, hop))), strict=True
    ):
        products = torch.bmm(_transformed(block_transform, source), factors)
        torch.add((inverse @ products.view(len(kernel_transform), -1)).view(target.shape), shift, out=target)
    del joined
    clips = y[: rows * (length + gap)].view(rows, -1, outputs)[:, :length].contiguous()
    return clips.as_strided((rows, outputs, length), (length * outputs, 1, outputs)).detach()


def _taps_by_blocks(x: Tensor, weight: Tensor, gradient: Tensor, dilation: int, groups: int) -> Tensor:
    """The weight's gradient. It uses the same three transforms in another order."""
    outputs, inputs, taps = weight.shape
    block_transform, kernel_transform, inverse = _transforms(taps)
    size, hop, gap = block_transform.shape[1], len(inverse), dilation * (taps // 2)
    sources = _blocks(_joined(x, gap, gap, hop * dilation), size, hop, dilation, groups)
    targets = _blocks(_joined(gradient, gap, 0, hop * dilation), hop, hop, dilation, groups)
    total = x.new_zeros(len(kernel_transform) * groups, outputs // groups, inputs)
    for source, target in zip(sources, targets, strict=True):
        total.baddbmm_(_transformed(inverse.T, target).mT, _transformed(block_transform, source))
    return (total.view(len(kernel_transform), -1).T @ kernel_transform).view(weight.shape)


def _empty_output(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty_strided((len(x), len(weight), x.shape[2]), (x.shape[2] * len(weight), 1, len(weight)))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *ctx.sizes = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (needs_x, needs_weight, needs_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    mirrored = rearrange(weight.flip(2), "(g o) c k -> (g c) o k", g=ctx.sizes[1])
    return (
        by_blocks(gradient, mirrored, None, *ctx.sizes) if needs_x else None,
        taps_by_blocks(x, weight, gradient, *ctx.sizes) if needs_weight else None,
        gradient.sum((0, 2)) if needs_bias else None,
        None,
        None,
    )


by_blocks = as_operator("by_blocks", _by_blocks, _empty_output)
taps_by_blocks = as_operator("taps_by_blocks", _taps_by_blocks, lambda x, weight, *_: weight.new_empty(weight.shape))
torch.library.register_autograd("tenuto::by_blocks", _backward, setup_context=_save_for_backward)
