"""`tenuto export`. Nothing is written until the exported model's output has matched PyTorch's."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tenuto.checkpoints import format as checkpoint
from tenuto.checkpoints.pretrained import Pretrained
from tenuto.checkpoints.reader import export_metadata, read_model
from tenuto.data.audio import Wave
from tenuto.data.sentences import PreparedText, SynthesisConfig
from tenuto.data.synthetic import babble
from tenuto.data.text import Vocabulary, list_symbols
from tenuto.export.onnx_graphs import PiperGraph, VocoderGraph, trace
from tenuto.inference.vocoder import Vocoder, join
from tenuto.inference.voice import Synthesizer, max_token_frames
from tenuto.models.base import Generator
from tenuto.models.vits.model import VITS
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import RunError, TenutoError, extra, note, warn

TRACE_LENGTH, LENGTHS = 50, (4, 31, 375)  # frames or tokens
TOLERANCE = 1e-3  # relative to the waveform's peak
Example = tuple[dict[str, Tensor], Wave]  # a graph's inputs and the expected waveform


def export(model: str, output: Path, config: Path | None = None) -> None:
    if output.suffix not in (".onnx", ".safetensors"):
        raise TenutoError(f"-o {output} must end in .onnx or .safetensors.")
    if output.suffix == ".onnx":
        extra("onnx", "onnx"), extra("onnxruntime", "onnx")
    pretrained = read_model(model, config)
    if output.suffix == ".safetensors":
        files = {output: _safetensors(pretrained)}
    elif pretrained.vocabulary:
        files = dict(_piper_files(pretrained, pretrained.vocabulary, output))
    else:
        files = {output: _vocoder_onnx(pretrained)}
    for path in files:
        if path.exists() and any(map(path.samefile, pretrained.files)):
            raise TenutoError(f"{path} is part of {model} and would be overwritten. Give -o another name.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for path, content in files.items():
            stack.enter_context(atomic(path)).write_bytes(content)
    for path, content in files.items():
        note(f"Wrote {path}, {len(content) / 1e6:.1f} MB." if len(content) > 1e5 else f"Wrote {path}.")


def _safetensors(pretrained: Pretrained) -> bytes:
    network, missing = pretrained.network()
    state = {name: tensor.contiguous() for name, tensor in network.state_dict().items() if name not in missing}
    content = safetensors.torch.save(state, {checkpoint.FORMAT: export_metadata(pretrained)})
    reloaded = Pretrained(
        pretrained.name, "", pretrained.config, safetensors.torch.load(content), pretrained.vocabulary
    )
    pairs = zip(_examples(reloaded), _examples(pretrained), strict=True)
    _compare("The weights", ((actual, expected) for (_, actual), (_, expected) in pairs))
    return content


def _examples(pretrained: Pretrained, language: int = 0) -> Iterator[Example]:
    """Test inputs, with the waveforms that `vocode` or `say` gives for them when both noise scales are zero."""
    network, audio, vocabulary = pretrained.network()[0], pretrained.config.audio, pretrained.vocabulary
    random = torch.Generator().manual_seed(0)
    for number, length in enumerate(LENGTHS):
        if isinstance(network, Generator):
            vocoder = Vocoder(network, audio)
            mel = vocoder.mel(babble(0, 400 * audio.hop / audio.sample_rate, audio.sample_rate))[:, 20 : 20 + length]
            yield {"mel": torch.tensor(mel)[None]}, vocoder.vocode(mel)
            continue
        assert vocabulary
        symbols = sorted(vocabulary.symbols)
        text = "".join(symbols[index] for index in torch.randint(len(symbols), (length,), generator=random))
        ids, speaker, speed = vocabulary.ids(text)[:length], -number % len(vocabulary.speakers), 1 + number / 2
        synthesizer = Synthesizer(network, audio, vocabulary)
        _, latents = synthesizer.latents(ids, PreparedText([], speaker, language), SynthesisConfig(speed, 0, 0), random)
        inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": [0, 1 / speed, 0], "sid": [speaker]}
        wanted = list(inputs)[: 3 + (len(vocabulary.speakers) > 1)]
        yield {name: torch.tensor(inputs[name]) for name in wanted}, join(synthesizer.decode(latents, speaker))


def _compare(what: str, pairs: Iterator[tuple[Wave, Wave]]) -> None:
    errors = [
        np.abs(actual - expected).max() / np.abs(expected).max() if actual.shape == expected.shape else np.inf
        for actual, expected in pairs
    ]
    lengths, worst = ", ".join(map(str, LENGTHS)), np.max(errors)
    if not worst <= TOLERANCE:
        raise RunError(
            f"{what} differed from PyTorch by {worst:.1e} of the peak at lengths {lengths}, so nothing was written."
        )
    note(f"{what} matched PyTorch to {worst:.0e} of the peak at lengths {lengths}.")


def _verified_onnx(pretrained: Pretrained, graph: nn.Module, examples: list[Example]) -> bytes:
    """Export the graph, add the metadata, and check it in onnxruntime at lengths other than the traced one."""
    onnx, runtime = extra("onnx", "onnx"), extra("onnxruntime", "onnx")
    example = {name: each[..., :TRACE_LENGTH] for name, each in examples[-1][0].items()}
    model = onnx.load_model_from_string(trace(graph, example))
    onnx.helper.set_model_props(model, {checkpoint.FORMAT: export_metadata(pretrained)})
    content: bytes = model.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    actual = (session.run(None, {name: each.numpy() for name, each in inputs.items()})[0] for inputs, _ in examples)
    _compare("The graph", zip(map(np.ravel, actual), (expected for _, expected in examples), strict=True))
    return content


def _vocoder_onnx(pretrained: Pretrained) -> bytes:
    network = pretrained.network()[0]
    assert isinstance(network, Generator)
    return _verified_onnx(pretrained, VocoderGraph(network), list(_examples(pretrained)))


def _piper_files(pretrained: Pretrained, vocabulary: Vocabulary, output: Path) -> Iterator[tuple[Path, bytes]]:
    network, table = pretrained.network()[0], _piper_ids(pretrained, vocabulary)
    assert isinstance(network, VITS)
    max_frames = max_token_frames(pretrained.config.audio)
    for row, language in enumerate(vocabulary.languages):
        name = "".join(letter if letter.isalnum() else "-" for letter in language)
        path = output.with_suffix(f".{name}.onnx") if len(vocabulary.languages) > 1 else output
        yield path, _verified_onnx(pretrained, PiperGraph(network, row, max_frames), list(_examples(pretrained, row)))
        settings = _piper_settings(pretrained, vocabulary, language) | {"phoneme_id_map": table}
        yield path.with_suffix(".onnx.json"), json.dumps(settings, ensure_ascii=False, indent=1).encode()


def _piper_ids(pretrained: Pretrained, vocabulary: Vocabulary) -> dict[str, list[int]]:
    text, table = pretrained.config.text, {symbol: [row] for symbol, row in vocabulary.symbols.items()}
    if text.symbols == "characters" and text.lowercase:  # Piper keeps the case
        table |= {symbol.upper(): ids for symbol, ids in table.items() if len(symbol.upper()) == 1}
    composed = [symbol for symbol in table if text.composed and unicodedata.normalize("NFD", symbol) != symbol]
    if lost := [*composed, *(mark for mark in "^_$" if mark in table)]:
        warn(f"Piper splits accents from letters and reserves ^, _ and $, so it will misread {list_symbols(lost)}.")
    return table | {mark: list(ids) for mark, ids in zip("^_$", vocabulary.frame, strict=True)}


def _piper_settings(pretrained: Pretrained, vocabulary: Vocabulary, language: str) -> dict[str, Any]:
    config, delivery, speakers = pretrained.config, pretrained.config.delivery, vocabulary.speakers
    return {
        "audio": {"sample_rate": config.audio.sample_rate},
        "espeak": {"voice": language or "en-us"},  # required even of a voice that reads characters
        "phoneme_type": "espeak" if config.text.symbols == "espeak" else "text",
        "inference": {
            "noise_scale": delivery.noise,
            "length_scale": 1 / delivery.speed,
            "noise_w": delivery.duration_noise,
        },
        "hop_length": config.audio.hop,
        "num_symbols": vocabulary.rows,
        "num_speakers": len(speakers),
        "speaker_id_map": {name: row for row, name in enumerate(speakers)} if len(speakers) > 1 else {},
    }
