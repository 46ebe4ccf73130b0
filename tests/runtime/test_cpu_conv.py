"""The faster CPU convolutions are drop-in replacements for torch.nn's."""

import pytest
import torch
from torch import nn

from tenuto.speedups import cpu_conv


def assert_same_as(reference, layer, x, frozen):
    reference.load_state_dict(layer.requires_grad_(not frozen).state_dict())
    torch.testing.assert_close(layer(x), reference(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 7, "padding": 3},
        {"kernel_size": 7},
        {"kernel_size": 8, "padding": 4},
        {"kernel_size": 7, "padding": "same"},
        {"kernel_size": 7, "padding": 3, "padding_mode": "reflect"},
        {"kernel_size": 11, "stride": 2, "dilation": 3, "padding": 15},
        {"kernel_size": 9, "stride": 4, "padding": 4},
        {"kernel_size": 9, "stride": 4, "padding": 1},
        {"kernel_size": 9, "stride": 3, "dilation": 2, "padding": 8},
        {"kernel_size": 7, "padding": 3, "dtype": torch.float64},
    ],
    ids=str,
)
def test_conv1d_takes_all_of_pytorchs_arguments(monkeypatch, options, frozen):
    monkeypatch.setattr(cpu_conv, "BLOCKS_PAY", True)
    x = torch.randn(2, 16, 2001, dtype=options.get("dtype"))
    for given in (x, x[0]):
        assert_same_as(nn.Conv1d(16, 16, **options), cpu_conv.Conv1d(16, 16, **options), given, frozen)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("options", [{}, {"output_padding": 1}, {"dilation": 2}, {"groups": 2}], ids=str)
def test_conv_transpose1d_takes_all_of_pytorchs_arguments(options, frozen):
    reference, layer = (kind(4, 4, 8, 4, 2, **options) for kind in (nn.ConvTranspose1d, cpu_conv.ConvTranspose1d))
    for x in (torch.randn(2, 4, 50), torch.randn(4, 50)):
        assert_same_as(reference, layer, x, frozen)
    length = reference(x).shape[-1] + 1
    assert layer(x[None], output_size=[length]).shape[-1] == length
