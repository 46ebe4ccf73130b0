"""The command line. The engine is imported only once the arguments are known to be good."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import NoReturn

from tenuto import __version__
from tenuto.configs import BUILT_IN
from tenuto.runtime.messages import TenutoError, note, warn

DEVICE_HELP = "cuda, cuda:N, mps or cpu (default: the first of these that is present)"
DATA_HELP = "a folder or a list; may repeat. For a voice, add ,speaker=NAME or ,language=CODE if it does not say"
MODEL_HELP = "a run folder, a file of ours or of another trainer, a Piper .onnx, or hf://owner/repo/path"
WHISPER = "openai/whisper-small"
OUTPUT_HELP = "a .wav, .flac, .mp3 or .ogg file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TenutoError(f"{message}. See `{self.prog} --help`.")


class _Once(argparse.Action):
    """argparse would drop the first of two values in silence."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not self.default:
            parser.error(f"{flag} may be given only once")
        setattr(namespace, self.dest, values)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("tenuto", description="Train GAN vocoders and VITS voices in flat memory.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tenuto {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], None], purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        subparser.register("action", None, _Once)
        subparser.set_defaults(run=run)
        return subparser

    demo = command("demo", _demo, "Train for two minutes on synthetic speech, with no download.")
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: runs/demo")
    demo.add_argument("--time", default="2m", help="how long to train (default: 2m)")

    train = command("train", _train, "Train a recipe on recordings. Repeat the command to resume.")
    train.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {', '.join(BUILT_IN)}")
    train.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.precision=bf16")
    train.add_argument("--data", action="append", required=True, metavar="PATH", help=DATA_HELP)
    train.add_argument("--out", required=True, metavar="DIR", help="the run folder")
    train.add_argument("--from", dest="base", metavar="MODEL", help=f"start from its weights: {MODEL_HELP}")
    train.add_argument("--validation", metavar="PATH", help="a folder or a list (default: hold out 5%% of --data)")
    train.add_argument("--steps", type=int, metavar="N", help="stop when the run has taken N steps in all")
    train.add_argument("--time", help="stop when this command has trained that long: 90s, 10m, 8h")
    train.add_argument("--device", help=DEVICE_HELP)

    check = command("check", _check, "Say what tenuto makes of a corpus, and what it would leave out.")
    check.add_argument("paths", nargs="+", metavar="PATH", help="as for train's --data")
    check.add_argument("--recipe", help="admit clips as training it would; key=value may follow")
    check.add_argument("--json", action="store_true", help="print JSON, with every clip")
    check.set_defaults(overrides=[])

    plan = command("plan", _plan, "Say whether a run will fit, and where its memory will go. It needs no GPU.")
    plan.add_argument("recipe", metavar="RECIPE", help="as for train")
    plan.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as for train")
    plan.add_argument("--data", action="append", metavar="PATH", help="a voice's plan follows its clips' lengths")
    plan.add_argument("--device", help="as for train; cuda also where there is no card")
    plan.add_argument("--json", action="store_true", help="print JSON")
    for each in (train, plan):
        each.add_argument("--batch-size", type=int, metavar="N", help="clips per update, over all ranks")
        each.add_argument("--memory", metavar="SIZE", help="for each device, such as 16GB (default: what is free)")

    vocode = command("vocode", _vocode, "Turn audio or a mel into audio with a trained model.")
    vocode.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    vocode.add_argument("input", type=Path, metavar="INPUT", help="audio, a .npy log-mel, or a folder of them")
    vocode.add_argument("-o", "--output", type=Path, required=True, help=f"{OUTPUT_HELP}, or a folder")
    vocode.add_argument("--source-speaker", metavar="S", help="for a voice with several: who speaks in INPUT")
    vocode.add_argument("--speaker", metavar="S", help="for a voice with several: convert INPUT to this one")
    vocode.add_argument("--device", help=DEVICE_HELP)

    say = command("say", _say, "Speak text of any length with a trained voice.")
    say.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    say.add_argument("text", nargs="?", metavar="TEXT", help="what to say")
    say.add_argument("-f", "--file", type=Path, help="read the text from this file, or with - from standard input")
    say.add_argument("-o", "--output", type=Path, required=True, help=OUTPUT_HELP)
    say.add_argument("--speaker", metavar="S", help="default: the first")
    say.add_argument("--language", metavar="L", help="default: the speaker's own")
    say.add_argument("--speed", type=float, metavar="X", help="2 is twice as fast (default: the voice's, often 1)")
    say.add_argument("--noise", type=float, metavar="X", help="how much the sound varies (often 0.667)")
    say.add_argument("--duration-noise", type=float, metavar="X", help="how much the rhythm varies (often 0.8)")
    say.add_argument("--pause", type=float, metavar="S", help="seconds between sentences (default: 0.25)")
    say.add_argument("--seed", type=int, metavar="N", help="the same seed gives the same sound (default: 0)")
    say.add_argument("--device", help=DEVICE_HELP)

    compare = command("eval", _eval, "Score models on the same clips, with Griffin-Lim as the floor.")
    compare.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    compare.add_argument("--data", action="append", required=True, metavar="PATH", help=DATA_HELP)
    compare.add_argument("--json", action="store_true", help="print JSON, with every clip's scores")
    compare.add_argument("--report", type=Path, metavar="DIR", help="write index.html there, with players and pictures")
    compare.add_argument("--rate", type=int, metavar="HZ", help="score at this rate (default: the lowest present)")
    compare.add_argument(
        "--whisper", default=WHISPER, metavar="NAME", help=f"or a folder, or none (default: {WHISPER})"
    )
    compare.add_argument("--device", help=DEVICE_HELP)

    export = command("export", _export, "Write a model as safetensors or ONNX; a voice's ONNX is Piper's.")
    export.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    export.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=".onnx or .safetensors")
    for each in (train, vocode, say, compare, export):
        each.add_argument("--config", type=Path, metavar="FILE", help="another trainer's, if it is not beside MODEL")
    return parser


def _demo(args: argparse.Namespace) -> None:
    from tenuto.cli.demo import demo

    demo(args.out, args.time)


def _train(args: argparse.Namespace) -> None:
    from tenuto.training.launch import train

    options = ("base", "validation", "steps", "time", "batch_size", "memory", "device", "overrides")
    train(args.recipe, args.data, args.out, base_config=args.config, **{name: getattr(args, name) for name in options})


def _check(args: argparse.Namespace) -> None:
    from tenuto.cli.check import check, print_report

    keys = [word for word in args.paths if re.match(r"\w+(\.\w+)+=", word) and not Path(word).exists()]
    paths, overrides = [word for word in args.paths if word not in keys], [*keys, *args.overrides]
    if not paths or (overrides and not args.recipe):
        raise TenutoError("Give a PATH, and give key=value only with --recipe. See `tenuto check --help`.")
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        report = check(paths, args.recipe, overrides)
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        print_report(report)
    if not report["items"]:
        raise TenutoError(f"There is no usable WAV, FLAC, MP3 or Ogg recording in {', '.join(paths)}.")


def _plan(args: argparse.Namespace) -> None:
    from tenuto.cli.plan import plan

    overrides = [*args.overrides, *[f"train.batch_size={args.batch_size}"] * (args.batch_size is not None)]
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        answer = plan(args.recipe, overrides, args.data or [], args.memory, args.device)
    if args.json:
        print(json.dumps(answer, indent=1))


def _vocode(args: argparse.Namespace) -> None:
    from tenuto.cli.synthesize import vocode

    vocode(args.model, args.input, args.output, args.device, args.source_speaker, args.speaker, args.config)


def _say(args: argparse.Namespace) -> None:
    if (args.text is None) == (args.file is None):
        raise TenutoError("Give either the text itself, in quotes, or -f FILE. See `tenuto say --help`.")
    from tenuto.cli.synthesize import say

    names = ("speaker", "language", "speed", "noise", "duration_noise", "pause", "seed")
    options = {name: getattr(args, name) for name in names}
    say(args.model, args.file or args.text, args.output, options, args.device, args.config)


def _eval(args: argparse.Namespace) -> None:
    from tenuto.evaluation import report
    from tenuto.evaluation.evaluate import evaluate

    page = args.report and report.page_in(args.report)
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        results = evaluate(args.models, args.data, args.rate, args.whisper, args.device, bool(page), args.config)
        if page:
            report.write_page(results, page)
            note(f"Wrote {page}.")
    if args.json:
        print(json.dumps(results.to_dict(), indent=1))
    else:
        report.print_table(results)


def _export(args: argparse.Namespace) -> None:
    from tenuto.export.write import export

    export(args.model, args.output, args.config)


def _dispatch(argv: Sequence[str] | None) -> None:
    args, rest = _parser().parse_known_args(argv)  # overrides and the text may stand anywhere among the flags
    if args.command == "say" and args.text is None and len(rest) == 1 and not re.match(r"--?\w", rest[0]):
        args.text = rest.pop()
    if args.command in ("train", "plan", "check") and not any(word.startswith("-") for word in rest):
        args.overrides, rest = [*args.overrides, *rest], []
    if rest:
        raise TenutoError(f"Unrecognised arguments: {' '.join(rest)}. See `tenuto {args.command} --help`.")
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
