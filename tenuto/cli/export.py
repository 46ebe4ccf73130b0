"""`tenuto export`."""

import argparse
from pathlib import Path

from tenuto.cli import arguments


def add_commands(commands: arguments.Commands) -> None:
    purpose = "Write a model for other programs. A voice's ONNX file runs in Piper and sherpa-onnx."
    parser = arguments.add_command(commands, "export", _run, purpose)
    parser.add_argument("model", metavar="MODEL", help=arguments.MODEL_HELP)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .onnx or .safetensors file, or a folder")
    formats = ("onnx", "safetensors", "transformers", "hifigan")
    parser.add_argument("--format", choices=formats, help="the last two write a folder (default: by the suffix of -o)")
    arguments.add_blend_option(parser)
    arguments.add_config_option(parser)


def _run(args: argparse.Namespace) -> None:
    from tenuto.export.write import export

    export(args.model, args.output, args.config, args.format, args.blend)
