"""Recovering the weights of a Piper voice from its ONNX graph, in which some weights have lost their names."""

import math
import re
from typing import Any

import torch

from tenuto.checkpoints.pretrained import Pretrained, State
from tenuto.checkpoints.upstream.discriminators import ImportedDiscriminators
from tenuto.checkpoints.upstream.source import ModelSource
from tenuto.checkpoints.upstream.voices import piper_voice
from tenuto.runtime.messages import TenutoError, extra


def constants(model: Any) -> State:
    """The graph's weights by name. Equal weights are stored once, and Identity nodes give them their other names."""
    onnx = extra("onnx", "onnx")
    stored = [each for each in model.graph.initializer if each.data_location != onnx.TensorProto.EXTERNAL]
    found = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in stored}
    for node in model.graph.node:
        if node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def recover(source: ModelSource, model: Any) -> Pretrained:
    found = constants(model)
    state = {name: tensor for name, tensor in found.items() if re.match(r"(enc_p|dp|flow|dec|emb_g)\.", name)}
    if "dec.conv_pre.bias" not in state:
        raise TenutoError(f"{source.name} is not a Piper voice, or an optimiser has removed the names of its weights.")
    attributes: dict[str, dict[str, int]] = {}  # of each convolution
    for node in model.graph.node:
        first = found.get(node.input[0]) if node.input else None
        if node.op_type in ("Conv", "ConvTranspose") and node.input[-1].endswith(".bias"):
            layer = node.input[-1].removesuffix(".bias")  # a folded weight has no name, but its bias does
            attributes[layer] = {each.name: each.ints[0] for each in node.attribute if each.ints}
            if node.input[1] in found:
                state[f"{layer}.weight"] = found[node.input[1]]
        elif node.op_type == "Gather" and node.input[1] == "input" and first is not None:
            state["enc_p.emb.weight"] = first
        elif node.op_type == "Exp" and first is not None and first.shape == (2, 1):
            state["dp.flows.0.logs"] = -first  # the graph holds the inverse of the duration flow's affine layer
        elif node.op_type == "Mul" and (factor := found.get(node.input[1])) is not None and factor.shape == (2, 1):
            state["dp.flows.0.logs"] = -factor.log()  # the same, after constant folding of the exponential

    def layers(pattern: str) -> list[dict[str, int]]:
        return [each for layer, each in attributes.items() if re.fullmatch(pattern, layer)]

    stages = layers(r"dec\.ups\.\d+")
    per_stage = len(layers(r"dec\.resblocks\.\d+\.convs1?\.0")) // len(stages)
    blocks = [layers(rf"dec\.resblocks\.{index}\.convs1?\.\d+") for index in range(per_stage)]
    decoder = {
        "channels": len(state["dec.conv_pre.bias"]),
        "strides": [stage["strides"] for stage in stages],
        "upsample_kernels": [stage["kernel_shape"] for stage in stages],
        "block_type": 1 if "dec.resblocks.0.convs1.0" in attributes else 2,
        "block_kernels": [block[0]["kernel_shape"] for block in blocks],
        "block_dilations": [[conv["dilations"] for conv in block] for block in blocks],
    }
    hop = math.prod(stage["strides"] for stage in stages)
    # The file does not give the STFT sizes. They matter only to the posterior encoder, which is trained anew.
    audio = {"n_fft": 4 * hop, "window": 4 * hop, "hop": hop, "fmax": None}
    return piper_voice(source, state, decoder, audio, ImportedDiscriminators())
