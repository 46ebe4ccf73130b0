"""The argument parsing and help texts that several commands share."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeAlias, TypeVar

from tenuto.runtime.messages import TenutoError

if TYPE_CHECKING:
    from tenuto.evaluation.asr import Transcriber

DEVICE_HELP = "cuda, cuda:N, mps or cpu (default: the first of these that is present)"
DATA_HELP = "a folder or a list; may repeat. For a voice, add ,speaker=NAME or ,language=CODE if the list has none"
MODEL_HELP = (
    "a run folder, a checkpoint of tenuto or another trainer, a Piper .onnx, hf://owner/repo/path, or builtin:vocoder"
)

Result = TypeVar("Result")
Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TenutoError(f"{message}. See `{self.prog} --help`.")


class _StoreOnce(argparse.Action):
    """Refuse a flag that is given twice. argparse would silently keep the last value."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not self.default:
            parser.error(f"{flag} may be given only once")
        setattr(namespace, self.dest, values)


def add_command(commands: Commands, name: str, run: Callable[[argparse.Namespace], None], purpose: str) -> Parser:
    parser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
    parser.register("action", None, _StoreOnce)
    parser.set_defaults(run=run)
    parser.add_argument("--plugin", action="append", metavar="FILE.py", help="your own networks and losses; may repeat")
    return parser


def add_blend_option(parser: argparse.ArgumentParser) -> None:
    meaning = "for a run of vits_finetune: from 0, its base, to 1, the fine-tuned voice (the default)"
    parser.add_argument("--blend", type=float, metavar="X", help=meaning)


def add_config_option(parser: Parser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="another trainer's config, if not beside MODEL")


def add_budget_options(parser: Parser) -> None:
    parser.add_argument("--batch-size", type=int, metavar="N", help="clips per update, over all GPUs")
    parser.add_argument("--memory", metavar="SIZE", help="budget for each device, such as 16GB (default: what is free)")


def add_whisper_options(parser: Parser, purpose: str) -> None:
    parser.add_argument("--whisper", metavar="MODEL", help=f"{purpose} with this model, such as openai/whisper-small")
    parser.add_argument("--device", help=f"for Whisper: {DEVICE_HELP}")


def transcriber(whisper: str | None, device: str | None) -> "Transcriber | None":
    if not whisper or whisper == "none":
        if device:
            raise TenutoError("--device is only for Whisper. Give --whisper MODEL too, or leave it out.")
        return None
    from tenuto.evaluation.asr import Transcriber  # imports torch
    from tenuto.runtime.devices import pick_device

    return Transcriber(whisper, pick_device(device))


def print_json(compute: Callable[[], Result]) -> Result:
    """Print the result of `compute` as JSON. Anything else that it prints goes to stderr."""
    with redirect_stdout(sys.stderr):
        result = compute()
    print(json.dumps(result, indent=1))
    return result
