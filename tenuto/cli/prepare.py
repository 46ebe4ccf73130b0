"""`tenuto prepare`: turn long recordings into a list of clips, and transcribe them."""

import argparse
from pathlib import Path

from tenuto.cli import arguments


def add_commands(commands: arguments.Commands) -> None:
    purpose = "Cut long recordings into a list of clips at their pauses, and transcribe them."
    parser = arguments.add_command(commands, "prepare", _run, purpose)
    parser.add_argument("recordings", nargs="+", type=Path, metavar="RECORDINGS", help="audio files or folders")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="LIST", help="a .csv, .tsv or .jsonl file")
    arguments.add_whisper_options(parser, "transcribe")
    parser.add_argument("--language", default="", metavar="CODE", help="such as en (default: Whisper detects it)")


def _run(args: argparse.Namespace) -> None:
    from tenuto.preparation.lists import prepare  # imports torch

    prepare(args.recordings, args.output, arguments.transcriber(args.whisper, args.device), args.language)
