"""`tenuto export`."""

import argparse
from pathlib import Path

from tenuto.cli import arguments


def add_commands(commands: arguments.Commands) -> None:
    purpose = "Write a model as safetensors or ONNX. A voice's ONNX file runs in Piper."
    parser = arguments.add_command(commands, "export", _run, purpose)
    parser.add_argument("model", metavar="MODEL", help=arguments.MODEL_HELP)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=".onnx or .safetensors")
    arguments.add_config_option(parser)


def _run(args: argparse.Namespace) -> None:
    from tenuto.export.write import export

    export(args.model, args.output, args.config)
