"""`tenuto export`: a file for inference, which is written only once it has given PyTorch's sound."""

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
from tenuto.inference.voice import Synthesizer, longest_token
from tenuto.models.base import Generator
from tenuto.models.vits.model import VITS
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import RunError, TenutoError, extra, note, warn

TRACED, LENGTHS = 50, (4, 31, 375)  # frames or tokens
TOLERANCE = 1e-3  # of the sound's peak
Trial = tuple[dict[str, Tensor], Wave]  # a graph's inputs, and the sound that is due


def export(model: str, output: Path, config: Path | None = None) -> None:
    if output.suffix not in (".onnx", ".safetensors"):
        raise TenutoError(f"-o {output} must end in .onnx or .safetensors.")
    if output.suffix == ".onnx":
        extra("onnx", "onnx"), extra("onnxruntime", "onnx")
    trained = read_model(model, config)
    if output.suffix == ".safetensors":
        files = {output: _safetensors(trained)}
    elif trained.vocabulary:
        files = dict(_piper_pairs(trained, trained.vocabulary, output))
    else:
        files = {output: _vocoder_onnx(trained)}
    for path in files:
        if path.exists() and any(map(path.samefile, trained.files)):
            raise TenutoError(f"{path} is part of {model} and would be overwritten. Give -o another name.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for path, content in files.items():
            stack.enter_context(atomic(path)).write_bytes(content)
    for path, content in files.items():
        note(f"Wrote {path}, {len(content) / 1e6:.1f} MB." if len(content) > 1e5 else f"Wrote {path}.")


def _safetensors(trained: Pretrained) -> bytes:
    network, missing = trained.network()
    state = {name: tensor.contiguous() for name, tensor in network.state_dict().items() if name not in missing}
    content = safetensors.torch.save(state, {checkpoint.FORMAT: export_metadata(trained)})
    copy = Pretrained(trained.name, "", trained.config, safetensors.torch.load(content), trained.vocabulary)
    pairs = zip(_trials(copy), _trials(trained), strict=True)
    _compare("The weights", ((made, due) for (_, made), (_, due) in pairs))
    return content


def _trials(trained: Pretrained, language: int = 0) -> Iterator[Trial]:
    """By the path of `vocode` and `say`, with no noise."""
    network, audio, vocabulary = trained.network()[0], trained.config.audio, trained.vocabulary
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
        np.abs(made - due).max() / np.abs(due).max() if made.shape == due.shape else np.inf for made, due in pairs
    ]
    lengths, worst = ", ".join(map(str, LENGTHS)), np.max(errors)
    if not worst <= TOLERANCE:
        raise RunError(
            f"{what} differed from PyTorch by {worst:.1e} of the peak at lengths {lengths}, so nothing was written."
        )
    note(f"{what} matched PyTorch to {worst:.0e} of the peak at lengths {lengths}.")


def _checked(trained: Pretrained, graph: nn.Module, trials: list[Trial]) -> bytes:
    """Trace at a length of its own, label the graph, and run it at the others."""
    onnx, runtime = extra("onnx", "onnx"), extra("onnxruntime", "onnx")
    example = {name: each[..., :TRACED] for name, each in trials[-1][0].items()}
    model = onnx.load_model_from_string(trace(graph, example))
    onnx.helper.set_model_props(model, {checkpoint.FORMAT: export_metadata(trained)})
    content: bytes = model.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    made = (session.run(None, {name: each.numpy() for name, each in inputs.items()})[0] for inputs, _ in trials)
    _compare("The graph", zip(map(np.ravel, made), (due for _, due in trials), strict=True))
    return content


def _vocoder_onnx(trained: Pretrained) -> bytes:
    network = trained.network()[0]
    assert isinstance(network, Generator)
    return _checked(trained, VocoderGraph(network), list(_trials(trained)))


def _piper_pairs(trained: Pretrained, vocabulary: Vocabulary, output: Path) -> Iterator[tuple[Path, bytes]]:
    network, table = trained.network()[0], _piper_ids(trained, vocabulary)
    assert isinstance(network, VITS)
    longest = longest_token(trained.config.audio)
    for row, language in enumerate(vocabulary.languages):
        name = "".join(letter if letter.isalnum() else "-" for letter in language)
        path = output.with_suffix(f".{name}.onnx") if len(vocabulary.languages) > 1 else output
        yield path, _checked(trained, PiperGraph(network, row, longest), list(_trials(trained, row)))
        settings = _piper_settings(trained, vocabulary, language) | {"phoneme_id_map": table}
        yield path.with_suffix(".onnx.json"), json.dumps(settings, ensure_ascii=False, indent=1).encode()


def _piper_ids(trained: Pretrained, vocabulary: Vocabulary) -> dict[str, list[int]]:
    text, table = trained.config.text, {symbol: [row] for symbol, row in vocabulary.symbols.items()}
    if text.symbols == "characters" and text.lowercase:  # Piper keeps the case
        table |= {symbol.upper(): ids for symbol, ids in table.items() if len(symbol.upper()) == 1}
    composed = [symbol for symbol in table if text.composed and unicodedata.normalize("NFD", symbol) != symbol]
    if lost := [*composed, *(mark for mark in "^_$" if mark in table)]:
        warn(f"Piper splits accents from letters and reserves ^, _ and $, so it will misread {list_symbols(lost)}.")
    return table | {mark: list(ids) for mark, ids in zip("^_$", vocabulary.frame, strict=True)}


def _piper_settings(trained: Pretrained, vocabulary: Vocabulary, language: str) -> dict[str, Any]:
    config, delivery, speakers = trained.config, trained.config.delivery, vocabulary.speakers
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
