"""Turning the networks into ONNX graphs that accept inputs of any length."""

import io
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv_transpose1d, pad
from torch.nn.utils import parametrize

from tenuto.dsp import STFT, InverseSTFT
from tenuto.models.base import Generator
from tenuto.models.vits.layers import length_mask
from tenuto.models.vits.model import VITS

OPSET = 17  # the first with layer norm
DYNAMIC_AXES = {
    "mel": {0: "batch", 2: "frames"},
    "audio": {0: "batch", 1: "samples"},
    "input": {0: "batch", 1: "tokens"},
    "input_lengths": {0: "batch"},
    "scales": {},
    "sid": {0: "batch"},
    "output": {0: "batch", 3: "samples"},
}


class ConvolvedSTFT(nn.Module):
    """The STFT as a convolution, because ONNX has no complex numbers."""

    def __init__(self, original: STFT) -> None:
        super().__init__()
        self.audio, waves = original.audio, torch.fft.rfft(torch.eye(original.audio.n_fft, dtype=torch.float64)).T
        self.basis = (torch.cat([waves.real, waves.imag]).float() * original.window)[:, None]

    def polar(self, wave: Tensor) -> tuple[Tensor, Tensor]:
        padded = pad(wave[:, None], (self.audio.padding, self.audio.padding), "reflect")
        real, imaginary = conv1d(padded, self.basis, stride=self.audio.hop).chunk(2, 1)
        return (real.square() + imaginary.square()).sqrt(), torch.atan2(imaginary + 1e-30, real)


class ConvolvedInverseSTFT(nn.Module):
    """The inverse STFT as a transposed convolution."""

    def __init__(self, original: InverseSTFT) -> None:
        super().__init__()
        self.audio, window = original.audio, original.window[:, 0]
        bins = torch.eye(self.audio.n_fft // 2 + 1, dtype=torch.float64)
        basis = torch.fft.irfft(torch.cat([bins + 0j, bins * 1j]), self.audio.n_fft).float() * window
        self.basis, self.envelope = basis[:, None], window.square()[None, None]

    def forward(self, magnitude: Tensor, phase: Tensor) -> Tensor:
        hop, padding = self.audio.hop, self.audio.padding
        parts = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], 1)
        envelope = conv_transpose1d(torch.ones_like(phase[:1, :1]), self.envelope, stride=hop, padding=padding)
        return (conv_transpose1d(parts, self.basis, stride=hop, padding=padding) / envelope)[:, 0]


class VocoderGraph(nn.Module):
    def __init__(self, network: Generator) -> None:
        super().__init__()
        self.network = network
        for name, module in list(network.named_modules()):
            if isinstance(module, STFT | InverseSTFT):
                real = ConvolvedSTFT(module) if isinstance(module, STFT) else ConvolvedInverseSTFT(module)
                network.set_submodule(name, real)

    def forward(self, mel: Tensor) -> Tensor:
        wave: Tensor = self.network(mel)
        return wave


class PiperGraph(nn.Module):
    """A voice with its language fixed, and with the inputs and output that Piper expects."""

    def __init__(self, network: VITS, language: int, max_frames: float) -> None:
        super().__init__()
        self.network, self.language, self.max_frames = network, language, max_frames

    def forward(self, ids: Tensor, lengths: Tensor, scales: Tensor, speaker: Tensor | None = None) -> Tensor:
        model, first = self.network, torch.zeros_like(lengths)
        embeddings = model.embed(first if speaker is None else speaker, first + self.language)
        mask = length_mask(lengths, ids.shape[1])
        text, frames = model.predict(ids, mask, embeddings, scales[2] * torch.randn_like(torch.cat([mask, mask], 1)))
        frames = (frames.clamp(max=self.max_frames) * scales[1]).ceil().clamp(min=1) * mask
        ends = frames.cumsum(2)
        time = torch.arange(ends.max().long())[None, :, None]  # type: ignore[call-overload]
        path = ((time < ends) & (time >= ends - frames)).float().transpose(1, 2)  # (B, L, F)
        frame_mask, mean, log_scale = path.sum(1, keepdim=True), text.mean @ path, text.log_scale @ path
        sampled = (mean + scales[0] * torch.randn_like(mean) * log_scale.exp()) * frame_mask
        latent = model.flow.inverse(sampled, frame_mask, embeddings.speaker) * frame_mask
        return model.decode(latent, embeddings.speaker)[:, None, None]


def trace(graph: nn.Module, inputs: dict[str, Tensor]) -> bytes:
    """Export with weight norm folded. Constants are not folded, so the weights keep their names and can be imported."""
    for module in list(graph.modules()):
        if parametrize.is_parametrized(module):
            parametrize.remove_parametrizations(module, "weight")
            if "weight" in dict(module.named_buffers(recurse=False)):  # a frozen weight is folded into a buffer
                module.weight = nn.Parameter(module.get_buffer("weight"))
    file: Any = io.BytesIO()
    output = "audio" if "mel" in inputs else "output"
    # The tracing exporter takes seconds, and follows lengths that depend on the data.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            graph.eval(),
            tuple(inputs.values()),
            file,
            input_names=list(inputs),
            output_names=[output],
            dynamic_axes={name: DYNAMIC_AXES[name] for name in (*inputs, output)},
            opset_version=OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    return bytes(file.getvalue())
