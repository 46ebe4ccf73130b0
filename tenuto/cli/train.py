"""`tenuto train`."""

import argparse

import tenuto
from tenuto.cli import arguments
from tenuto.configs import BUILT_IN


def add_commands(commands: arguments.Commands) -> None:
    purpose = "Train a recipe on recordings. Repeat the command to resume."
    parser = arguments.add_command(commands, "train", _run, purpose)
    parser.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {', '.join(BUILT_IN)}")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.precision=bf16")
    parser.add_argument("--data", action="append", required=True, metavar="PATH", help=arguments.DATA_HELP)
    parser.add_argument("--out", required=True, metavar="DIR", help="the run folder")
    parser.add_argument("--from", dest="base", metavar="MODEL", help=f"fine-tune this model: {arguments.MODEL_HELP}")
    parser.add_argument("--validation", metavar="PATH", help="a folder or a list (default: hold out 5%% of --data)")
    parser.add_argument("--steps", type=int, metavar="N", help="stop when the run has taken N steps in all")
    parser.add_argument("--time", help="stop when this command has trained that long: 90s, 10m, 8h")
    parser.add_argument("--device", help=arguments.DEVICE_HELP)
    arguments.add_budget_options(parser)
    arguments.add_config_option(parser)


def _run(args: argparse.Namespace) -> None:
    names = ("base", "validation", "steps", "time", "batch_size", "memory", "device", "overrides")
    options = {name: getattr(args, name) for name in names}
    tenuto.train(args.recipe, args.data, args.out, base_config=args.config, **options)
