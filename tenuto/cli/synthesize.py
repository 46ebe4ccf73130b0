"""`tenuto vocode` and `tenuto say`. Both work in chunks, so the input may have any length."""

from __future__ import annotations

import argparse
import math
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

import tenuto
from tenuto.cli import arguments
from tenuto.data.audio import SUFFIXES, AudioError, Wave, probe, read_pieces, write_pieces
from tenuto.data.folders import convert_each, output_paths
from tenuto.data.limiter import Limiter
from tenuto.runtime import limits
from tenuto.runtime.files import read_text
from tenuto.runtime.messages import RunError, TenutoError, duration, muted, note, shorten, warn

OUTPUT_HELP = "a .wav, .flac, .mp3 or .ogg file"
STANDARD_STREAM = Path("-")
TORCH_SUFFIXES = {".pt", ".pth"}
TORCH_MEL = "a mel must be a .npy file, so convert it with numpy.save(NAME, torch.load(FILE).numpy())"


def add_commands(commands: arguments.Commands) -> None:
    vocode = arguments.add_command(commands, "vocode", _vocode, "Turn audio or a mel into audio with a trained model.")
    vocode.add_argument("model", metavar="MODEL", help=arguments.MODEL_HELP)
    vocode.add_argument("input", type=Path, metavar="INPUT", help="audio, a .npy log-mel, or a folder of them")
    vocode.add_argument("-o", "--output", type=Path, required=True, help=f"{OUTPUT_HELP}, or a folder")
    vocode.add_argument("--source-speaker", metavar="S", help="for a multi-speaker voice: the speaker of INPUT")
    vocode.add_argument("--speaker", metavar="S", help="for a multi-speaker voice: convert INPUT to this speaker")
    vocode.add_argument("--device", help=arguments.DEVICE_HELP)

    say = arguments.add_command(commands, "say", _say, "Speak text of any length with a trained voice.")
    say.add_argument("model", metavar="MODEL", help=arguments.MODEL_HELP)
    say.add_argument("text", nargs="?", metavar="TEXT", help="what to say")
    say.add_argument("-f", "--file", type=Path, help="read the text from this file, or with - from standard input")
    say.add_argument("-o", "--output", type=Path, help=f"{OUTPUT_HELP}, or - to stream WAV to standard output")
    say.add_argument("--phonemes", action="store_true", help="print the symbols that the voice is given")
    say.add_argument("--speaker", metavar="S", help="a speaker's name (default: the voice's own default, or the first)")
    say.add_argument("--language", metavar="L", help="a language code (default: the speaker's most frequent)")
    say.add_argument("--speed", type=float, metavar="X", help="1 / length_scale; 2 is about 1.7 times as fast")
    say.add_argument("--noise", type=float, metavar="X", help="VITS's noise_scale (often 0.667)")
    say.add_argument("--duration-noise", type=float, metavar="X", help="VITS's noise_scale_w (often 0.8)")
    say.add_argument("--pause", type=float, metavar="S", help="seconds between sentences (default: 0.25)")
    say.add_argument("--seed", type=int, metavar="N", help="the same seed gives the same audio (default: 0)")
    arguments.add_blend_option(say)
    say.add_argument("--device", help=arguments.DEVICE_HELP)

    for parser in (vocode, say):
        arguments.add_config_option(parser)


def _vocode(args: argparse.Namespace) -> None:
    source: Path = args.input
    if not source.exists():
        raise TenutoError(f"{source} does not exist. Give an audio file, a .npy mel or a folder of them.")
    jobs = {args.output: source}
    if source.is_dir() or args.output.is_dir():
        jobs = output_paths([source], SUFFIXES | TORCH_SUFFIXES | {".npy"}, args.output, ".wav")
    if source.is_dir() and Path(os.path.realpath(args.output)).is_relative_to(source.resolve()):
        raise TenutoError(f"-o {args.output} lies inside the input. Name a folder outside {source}.")
    _refuse_to_overwrite(jobs)
    model = tenuto.load(args.model, args.device, config=args.config)
    if isinstance(model, tenuto.Vocoder) and (args.speaker or args.source_speaker):
        raise TenutoError(f"{args.model} is a vocoder and has no speakers. Leave out --speaker and --source-speaker.")
    if isinstance(model, tenuto.Voice) and len(model.speakers) > 1 and not args.source_speaker:
        raise TenutoError(f"Say who speaks in {args.input} with --source-speaker: one of {shorten(model.speakers)}.")
    convert_each(jobs, partial(_vocode_file, model, args))


def _refuse_to_overwrite(jobs: dict[Path, Path]) -> None:
    inputs = {(path.stat().st_dev, path.stat().st_ino) for path in jobs.values() if path.exists()}
    for target in jobs:
        if target.exists() and (target.stat().st_dev, target.stat().st_ino) in inputs:
            raise TenutoError(f"{target} is an input and would be overwritten. Give -o another name.")


def _vocode_file(model: tenuto.Vocoder | tenuto.Voice, args: argparse.Namespace, path: Path, target: Path) -> None:
    sample_rate = model.sample_rate
    remark = ""
    if path.suffix.lower() in TORCH_SUFFIXES:
        if path == args.input:
            raise AudioError(path, TORCH_MEL)
        warn(f"left out {path}: {TORCH_MEL}.")
        return
    if path.suffix.lower() == ".npy":
        from tenuto.inference.vocoder import vocode_file  # imports torch

        if isinstance(model, tenuto.Voice):
            raise AudioError(path, "a voice takes audio, not a mel")
        _write_audio(target, vocode_file(model, path), sample_rate)
        return
    pieces = read_pieces(path, sample_rate)
    if (original := probe(path)[1]) != sample_rate:
        remark = f", resampled from {original:,} Hz"
    if isinstance(model, tenuto.Voice):
        waveform = model.convert_stream(pieces, args.source_speaker, args.speaker)
    else:
        waveform = model.stream(pieces)
    _write_audio(target, waveform, sample_rate, remark)


def _write_audio(target: Path, pieces: Iterator[Wave], sample_rate: int, remark: str = "") -> None:
    written, peak = write_pieces(target, pieces, sample_rate)
    if peak > 1:
        remark += f"; peaks of up to {20 * math.log10(peak):.1f} dB over full scale were limited"
    note(f"{target}: {duration(written / sample_rate)} at {sample_rate:,} Hz{remark}")


def _say(args: argparse.Namespace) -> None:
    output = args.output
    if (args.text is None) == (args.file is None):
        raise TenutoError("Give either the text itself, in quotes, or -f FILE. See `tenuto say --help`.")
    if not output and not args.phonemes:
        raise TenutoError("Give -o FILE, -o - or --phonemes. See `tenuto say --help`.")
    if output == STANDARD_STREAM and sys.stdout.isatty():
        raise TenutoError("-o - writes audio to standard output. Pipe it into a player, as in `| aplay`.")
    if args.file and output:
        _refuse_to_overwrite({output: args.file})
    text = read_text(args.file, limits.TEXT) if args.file else args.text
    with redirect_stdout(sys.stderr) if output == STANDARD_STREAM else nullcontext():
        voice = tenuto.load(args.model, args.device, config=args.config, blend=args.blend)
        if not isinstance(voice, tenuto.Voice):
            raise TenutoError(f"{args.model} is a vocoder and reads no text. Use `tenuto vocode`, or train a voice.")
        if args.phonemes:
            with muted(bool(output)):  # speaking gives the same warnings
                note("\n".join(voice.symbols(text, args.speaker, args.language)))
    names = ("speaker", "language", "speed", "noise", "duration_noise", "pause", "seed")
    options = {name: getattr(args, name) for name in names}
    if output == STANDARD_STREAM:
        _stream_wav(voice.stream(text, **options), voice.sample_rate)
    elif output:
        _write_audio(output, voice.stream(text, **options), voice.sample_rate)


def _stream_wav(pieces: Iterator[Wave], sample_rate: int) -> None:
    """Write 16-bit mono WAV to standard output as it is made. The header gives the largest length, as streams do."""
    pcm_format = struct.pack("<IHHIIHH", 16, 1, 1, sample_rate, 2 * sample_rate, 2, 16)
    try:
        sys.stdout.buffer.write(b"RIFF\xff\xff\xff\xffWAVEfmt " + pcm_format + b"data\xff\xff\xff\xff")
        for piece in Limiter(sample_rate)(pieces):
            if not np.isfinite(piece).all():
                raise RunError("The voice gave NaN or infinite samples. Take an earlier checkpoint.")
            sys.stdout.buffer.write((32767 * piece).round().astype("<i2").tobytes())
            sys.stdout.buffer.flush()
    except BrokenPipeError:  # the player was closed. Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
