"""The cases in tests/reference, rebuilt and renamed for our modules."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

NORMS = [
    (r"weight_orig$", "parametrizations.weight.original"),
    (r"weight_u$", "parametrizations.weight.0._u"),
    (r"weight_g$", "parametrizations.weight.original0"),
    (r"weight_v$", "parametrizations.weight.original1"),
]
HIFIGAN = [
    (r"^conv_pre", "input"),
    (r"^conv_post", "output"),
    (r"^ups\.(\d+)", r"stages.\1.upsample"),
    (r"^resblocks\.(\d+)", lambda match: "stages.{}.blocks.{}".format(*divmod(int(match[1]), 3))),
    (r"convs2", "plain"),
    (r"convs1?", "dilated"),
]
BIGVGAN = [(r"^ups\.(\d+)\.0", r"ups.\1"), (r"^activation_post", "activation"), (r"\.act\.", "."), *HIFIGAN]
APNET = [
    (r"^ASP_output_conv", "amplitude.outputs.0"),
    (r"^PSP_output_R_conv", "phase.outputs.0"),
    (r"^PSP_output_I_conv", "phase.outputs.1"),
    (r"^ASP_", "amplitude."),
    (r"^PSP_", "phase."),
    (r"input_conv", "input"),
    (r"ResNet", "blocks"),
    *HIFIGAN[4:],
]
VOCOS = [
    (r"^backbone\.embed", "input"),
    (r"^backbone\.norm", "input_norm"),
    (r"^backbone\.convnext", "blocks"),
    (r"^backbone\.final_layer_norm", "output_norm"),
    (r"^head\.out", "head"),
    (r"dwconv", "depthwise"),
    (r"pwconv1", "expand"),
    (r"pwconv2", "project"),
    (r"gamma", "scale"),
]
VITS = [
    (r"^dec\.cond", "decoder_speaker"),
    *((pattern.replace("^", r"(?<=^dec\.)"), replacement) for pattern, replacement in HIFIGAN[:4]),
    (r"(?<=\d\.)convs2", "plain"),
    (r"(?<=\d\.)convs1", "dilated"),
    (r"^dec\.", "decoder."),
    (r"^emb_g", "speakers"),
    (r"gamma$", "weight"),
    (r"beta$", "bias"),
    (r"encoder\.attn_layers\.(\d)", r"layers.\1.attention"),
    (r"encoder\.norm_layers_1\.(\d)", r"layers.\1.attention_norm"),
    (r"encoder\.norm_layers_2\.(\d)", r"layers.\1.output_norm"),
    (r"encoder\.ffn_layers\.(\d)\.conv_1", r"layers.\1.expand"),
    (r"encoder\.ffn_layers\.(\d)\.conv_2", r"layers.\1.project"),
    (r"conv_([qkvo])\b", lambda match: {"q": "query", "k": "key", "v": "value", "o": "output"}[match[1]]),
    (r"emb_rel_k", "relative_keys"),
    (r"emb_rel_v", "relative_values"),
    (r"^enc_p\.emb", "enc_p.embedding"),
    (r"^enc_p", "text_encoder"),
    (r"^enc_q", "posterior"),
    (r"^flow\.flows\.(\d)", lambda match: f"flow.couplings.{int(match[1]) // 2}"),
    (r"enc\.in_layers\.(\d+)", r"stack.layers.\1.input"),
    (r"enc\.res_skip_layers\.(\d+)", r"stack.layers.\1.output"),
    (r"enc\.cond_layer", "stack.speaker"),
    (r"^dp\.cond", "dp.conditioning.speaker"),
    (r"^dp\.post_flows", "dp.posterior_flows"),
    (r"flows\.0\.m", "flow.shift"),
    (r"flows\.0\.logs", "flow.log_scale"),
    (r"flows\.(\d)", lambda match: f"flow.couplings.{int(match[1]) // 2}"),
    (r"^dp\.post_", "dp.frames."),
    (r"^dp\.(?=pre|convs)", "dp.text."),
    (r"convs\.convs_sep\.(\d)", r"layers.\1.depthwise"),
    (r"convs\.convs_1x1\.(\d)", r"layers.\1.pointwise"),
    (r"convs\.norms_1\.(\d)", r"layers.\1.depthwise_norm"),
    (r"convs\.norms_2\.(\d)", r"layers.\1.pointwise_norm"),
    (r"^dp\.(conv|norm)_(\d)", lambda match: f"dp.{match[1]}s.{int(match[2]) - 1}"),
    (r"\.pre\.", ".input."),
    (r"\.(proj|post)\.", ".output."),
    (r"^dp", "durations"),
]
STOCHASTIC = [(r"^durations\.output", "durations.text.output")]
CRITICS = [
    (r"^discriminators\.", ""),
    (r"(band_)?convs", "layers"),
    (r"conv_post", "output"),
    (r"conv_pres", "octaves"),
]


def case(name):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text(encoding="utf-8"))


def normal(name, shape, mean=0.0, deviation=1.0):
    stream = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.tensor(stream.standard_normal(shape) * deviation + mean, dtype=torch.float32)


def tone(samples):
    """Two rising tones of twelve harmonics, over faint noise."""
    seconds = torch.arange(samples, dtype=torch.float64) / 22050
    cycles = torch.tensor([[110.0], [155.0]]) * seconds + 40 * seconds**2
    harmonics = torch.arange(1, 13)[:, None, None]
    voiced = (torch.sin(2 * torch.pi * harmonics * cycles) / (4 * harmonics.double())).sum(0)
    return voiced.float() + normal("real", (2, samples), deviation=0.01)


def load_weights(module, name, renames):
    table, state = case(name)["weights"], {}
    for key, (shape, *values) in table.items():
        if key.endswith(".filter"):  # we compute it
            continue
        tensor = normal(key, shape, *values) if len(values) == 2 else torch.tensor(values[0]).view(shape)
        if key.endswith("weight_v") and key[:-1] + "orig" in table:
            key = key.replace("weight_v", "parametrizations.weight.0._v")
        for pattern, replacement in renames + NORMS:
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
    module.load_state_dict(state)
    return module


def assert_agrees(result, expected):
    assert list(result.shape) == expected["shape"]
    probe = torch.tensor(expected["probe"])
    picks = np.linspace(0, result.numel() - 1, len(probe)).round().astype(int)
    torch.testing.assert_close(result.flatten()[picks], probe, rtol=0, atol=1e-4 * probe.abs().max().item())
    assert result.square().mean().sqrt().item() == pytest.approx(expected["rms"], rel=1e-4)
