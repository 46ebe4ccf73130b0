"""Turning the networks into ONNX graphs that accept inputs of any length."""

import io
import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv_transpose1d
from torch.nn.utils import parametrize

from tenuto.checkpoints.format import FORMAT
from tenuto.checkpoints.pretrained import Pretrained
from tenuto.checkpoints.reader import export_metadata
from tenuto.dsp import STFT, InverseSTFT
from tenuto.export.parity import TOLERANCE, compare, examples
from tenuto.models.base import Generator
from tenuto.models.source_filter import Oscillator
from tenuto.models.vits.layers import length_mask
from tenuto.models.voice import VoiceModel
from tenuto.runtime.messages import RunError, extra, note

OPSET = 18  # the lowest that PyTorch's current exporter writes
IR_VERSION = 8  # the newest that onnxruntime 1.14.1 reads. Piper's C++ program and wyoming-piper 1 have that release
USE_TRACING = torch.__version__ < "2.9"  # the version that deprecated the tracing exporter
OSCILLATOR_TOLERANCE = 0.03  # of the peak. Rounding in the pitch adds up in the phase, which moves the sharp pulses
EXPORT_LENGTH = 50  # frames or tokens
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

    def cartesian(self, wave: Tensor) -> Tensor:
        # ONNX's reflection padding fails on a wave that is shorter than the padding, as that of one frame is.
        last = wave.shape[1] - 1
        time = torch.arange(wave.shape[1] + 2 * self.audio.padding) - self.audio.padding
        period = torch.zeros_like(time) + 2 * last  # the exporter can divide only by a tensor
        reflected = last - (time.abs() % period - last).abs()
        padded = wave.index_select(1, reflected)[:, None]
        return torch.stack(conv1d(padded, self.basis, stride=self.audio.hop).chunk(2, 1))

    def polar(self, wave: Tensor) -> tuple[Tensor, Tensor]:
        real, imaginary = self.cartesian(wave).unbind()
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
        return self.from_cartesian((magnitude * phase.cos(), magnitude * phase.sin()))

    def from_cartesian(self, parts: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        hop, padding, stacked = self.audio.hop, self.audio.padding, torch.cat([parts[0], parts[1]], 1)
        envelope = conv_transpose1d(torch.ones_like(stacked[:1, :1]), self.envelope, stride=hop, padding=padding)
        return (conv_transpose1d(stacked, self.basis, stride=hop, padding=padding) / envelope)[:, 0]


class VocoderGraph(nn.Module):
    def __init__(self, network: Generator) -> None:
        super().__init__()
        self.network = network

    def forward(self, mel: Tensor) -> Tensor:
        wave: Tensor = self.network(mel)
        return wave


class PiperGraph(nn.Module):
    """A voice with its language fixed, and with the inputs and output that Piper expects."""

    def __init__(self, network: VoiceModel, language: int, max_frames: float) -> None:
        super().__init__()
        self.network, self.language, self.max_frames = network, language, max_frames

    def forward(self, ids: Tensor, lengths: Tensor, scales: Tensor, speaker: Tensor | None = None) -> Tensor:
        model, first = self.network, torch.zeros_like(lengths)
        embeddings = model.embed(first if speaker is None else speaker, first + self.language)
        mask = length_mask(lengths, ids.shape[1])
        vectors, frames = model.predict(ids, mask, embeddings, scales[2] * torch.randn_like(torch.cat([mask, mask], 1)))
        frames = (frames.clamp(max=self.max_frames) * scales[1]).ceil().clamp(min=1) * mask
        ends = frames.cumsum(2)
        time = torch.arange(ends.max().long())[None, :, None]  # type: ignore[call-overload]
        path = ((time < ends) & (time >= ends - frames)).float().transpose(1, 2)  # (B, L, F)
        frame_mask = path.sum(1, keepdim=True)
        noise = scales[0] * torch.randn_like(frame_mask.expand(-1, model.noise_channels, -1))
        latent = model.to_frames(vectors @ path, noise, frame_mask, embeddings.speaker) * frame_mask
        return model.decode(latent, embeddings.speaker)[:, None, None]


def verified_onnx(pretrained: Pretrained, graph: nn.Module, language: int, metadata: dict[str, Any]) -> bytes:
    """Export the graph, add the metadata, and check it in onnxruntime at other lengths than it was exported with."""
    onnx, runtime = extra("onnx", "onnx"), extra("onnxruntime", "onnx")
    cases = list(examples(pretrained, language))
    model = _export(graph, {name: each[..., :EXPORT_LENGTH] for name, each in cases[-1][0].items()})
    model.ir_version = IR_VERSION
    metadata = metadata | {FORMAT: export_metadata(pretrained)}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    content: bytes = model.SerializeToString()
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        outputs = [session.run(None, {name: each.numpy() for name, each in inputs.items()})[0] for inputs, _ in cases]
    except Exception as error:  # onnxruntime's errors share no other base class
        raise RunError(f"onnxruntime could not run the graph, so nothing was written: {error}") from None
    pairs = ((actual.ravel(), expected) for actual, (_, expected) in zip(outputs, cases, strict=True))
    has_oscillator = any(isinstance(module, Oscillator) for module in graph.modules())
    compare("The graph", pairs, OSCILLATOR_TOLERANCE if has_oscillator else TOLERANCE)
    return content


def _export(graph: nn.Module, inputs: dict[str, Tensor]) -> Any:
    """Export with weight norm folded. Constants are not folded, so the weights keep their names and can be imported."""
    for name, module in list(graph.named_modules()):
        if isinstance(module, STFT | InverseSTFT):
            real = ConvolvedSTFT(module) if isinstance(module, STFT) else ConvolvedInverseSTFT(module)
            graph.set_submodule(name, real)
        if parametrize.is_parametrized(module):
            parametrize.remove_parametrizations(module, "weight")
            if "weight" in dict(module.named_buffers(recurse=False)):  # a frozen weight is folded into a buffer
                module.weight = nn.Parameter(module.get_buffer("weight"))
        if isinstance(module, nn.LayerNorm) and module.bias is None:  # without one, onnxruntime 1.14.1 crashes
            del module.bias
            module.register_buffer("bias", torch.zeros(module.normalized_shape), persistent=False)
    output = "audio" if "mel" in inputs else "output"
    options = {"input_names": list(inputs), "output_names": [output], "opset_version": OPSET, "verbose": False}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return (_by_tracing if USE_TRACING else _by_torch_export)(graph.eval(), inputs, options)


def _by_tracing(graph: nn.Module, inputs: dict[str, Tensor], options: dict[str, Any]) -> Any:
    file: Any = io.BytesIO()
    axes = {name: DYNAMIC_AXES[name] for name in (*inputs, *options["output_names"])}
    example = tuple(inputs.values())
    torch.onnx.export(graph, example, file, dynamic_axes=axes, do_constant_folding=False, dynamo=False, **options)
    return extra("onnx", "onnx").load_model_from_string(file.getvalue())


def _by_torch_export(graph: nn.Module, inputs: dict[str, Tensor], options: dict[str, Any]) -> Any:
    optimizer = extra("onnxscript", "onnx").optimizer
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the libraries that it does not find
    note("Building the ONNX graph. For a voice this takes about a minute.")
    # A batch of two, because torch.export takes any size of one for a constant.
    batch = tuple(torch.cat([each, each]) if DYNAMIC_AXES[name] else each for name, each in inputs.items())
    shapes = tuple(DYNAMIC_AXES[name] for name in inputs)
    try:
        program: Any = torch.onnx.export(graph, batch, dynamic_shapes=shapes, optimize=False, dynamo=True, **options)
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"PyTorch could not export the network, so nothing was written: {error.__cause__}") from None
    optimizer.fold_constants(program.model, should_fold=lambda _: False)  # only simplifies casts and shapes
    optimizer.remove_unused_nodes(program.model)
    weights = graph.state_dict()
    for value in list(program.model.graph.initializers.values()):
        if value.name not in weights:  # a filter or a window, which the importer must not take for a weight
            value.name = f"constant.{value.name}"
    model = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    return model
