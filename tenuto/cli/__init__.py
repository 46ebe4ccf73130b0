"""The command line. Each command has a module, which imports torch only when the command runs."""

import argparse
import re
from collections.abc import Sequence

from tenuto import __version__
from tenuto.cli import check, demo, evaluate, export, mel, plan, prepare, synthesize, train
from tenuto.cli.arguments import Parser
from tenuto.runtime.messages import TenutoError, warn


def _parser() -> argparse.ArgumentParser:
    description = "Train GAN vocoders and VITS voices within a fixed memory budget."
    parser = Parser("tenuto", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tenuto {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (demo, train, prepare, check, plan, synthesize, mel, evaluate, export):
        module.add_commands(commands)
    return parser


def _dispatch(argv: Sequence[str] | None) -> None:
    args, rest = _parser().parse_known_args(argv)  # overrides and the text to speak may come anywhere among the flags
    if args.command == "say" and args.text is None and len(rest) == 1 and not re.match(r"--?\w", rest[0]):
        args.text = rest.pop()
    if "overrides" in args and not any(word.startswith("-") for word in rest):
        args.overrides, rest = [*args.overrides, *rest], []
    if rest:
        raise TenutoError(f"Unrecognised arguments: {' '.join(rest)}. See `tenuto {args.command} --help`.")
    if not args.plugin:
        args.run(args)
        return
    from tenuto.config import plugins  # imports torch

    with plugins.loaded(args.plugin):
        args.run(args)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _dispatch(argv)
    except TenutoError as error:
        warn(str(error), label="error")
        return error.exit_status
    except OSError as error:
        warn(f"{error.filename}: {error.strerror}." if error.filename else str(error), label="error")
        return TenutoError.exit_status
    except KeyboardInterrupt:
        return 130
    return 0
