"""The options of `tenuto eval`."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from tenuto.cli import arguments


def add_commands(commands: arguments.Commands) -> None:
    purpose = "Score models on the same clips, beside the recordings and a Griffin-Lim baseline."
    parser = arguments.add_command(commands, "eval", _run, purpose)
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"{arguments.MODEL_HELP}; or a folder of audio")
    parser.add_argument("--data", action="append", required=True, metavar="PATH", help=arguments.DATA_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON, with every clip's scores")
    parser.add_argument("--labels", metavar="A,B", help="name each MODEL; runs with one label are seeds of a system")
    parser.add_argument("--by-speaker", action="store_true", help="add a table with each speaker's means")
    parser.add_argument("--mels", type=Path, metavar="DIR", help="vocode these .npy mels instead of the clips' own")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every clip's scores")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write DIR/index.html, with audio and plots")
    parser.add_argument("--rate", type=int, metavar="HZ", help="sample rate to score at (default: the lowest present)")
    parser.add_argument("--whisper", metavar="MODEL", help="count a voice's word errors, as with openai/whisper-small")
    parser.add_argument("--refine", action="store_true", help="also score each model with its model.refinements")
    parser.add_argument("--device", help=arguments.DEVICE_HELP)
    arguments.add_config_option(parser)


def _run(args: argparse.Namespace) -> None:
    from tenuto.evaluation import report
    from tenuto.evaluation.evaluate import evaluate

    page = args.report and report.page_in(args.report)
    if args.csv:
        report.check_csv(args.csv)
    messages = redirect_stdout(sys.stderr if args.json else sys.stdout)
    options = {name: getattr(args, name) for name in ("config", "refine", "labels", "mels")}
    with messages:
        results = evaluate(args.models, args.data, args.rate, args.whisper, args.device, bool(page), **options)
    if args.json:
        arguments.print_json(lambda: report.to_json(results))
    else:
        report.print_table(results, args.by_speaker)
    with messages:  # last, so that the scores are not lost if a file cannot be written
        if args.csv:
            report.write_csv(results, args.csv)
        if page:
            report.write_page(results, page, args.by_speaker)
