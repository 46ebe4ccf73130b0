"""`tenuto plan`: whether a run will fit, and where its memory will go."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tenuto.cli import arguments
from tenuto.runtime.messages import TenutoError, note, row
from tenuto.runtime.units import MIB, gib, size

SECONDS, TOKENS = 10, 400  # the clip size that is assumed without --data: about LJ Speech's longest


def add_commands(commands: arguments.Commands) -> None:
    purpose = "Say whether a run will fit, and where its memory will go. It needs no GPU."
    parser = arguments.add_command(commands, "plan", _run, purpose)
    parser.add_argument("recipe", metavar="RECIPE", help="as for train")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as for train")
    parser.add_argument("--data", action="append", metavar="PATH", help="a voice's plan depends on its clips' lengths")
    parser.add_argument("--from", dest="base", metavar="MODEL", help="as for train")
    parser.add_argument("--device", help="as for train; cuda works even without a GPU")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments.add_config_option(parser)
    arguments.add_budget_options(parser)


def _run(args: argparse.Namespace) -> None:
    batch_size = [] if args.batch_size is None else [f"train.batch_size={args.batch_size}"]
    overrides = [*args.overrides, *batch_size]
    make_plan = partial(plan, args.recipe, overrides, args.data or [], args.memory, args.device, args.base, args.config)
    if args.json:
        arguments.print_json(make_plan)
    else:
        make_plan()


def plan(
    recipe: str,
    overrides: Sequence[str],
    data: Sequence[str],
    memory: str | None,
    device: str | None,
    base: str | None = None,
    base_config: Path | None = None,
) -> dict[str, Any]:
    """Print the plan, and return what --json prints. With --device cuda, no GPU needs to be present."""
    import torch

    from tenuto.config.recipes import load_recipe
    from tenuto.data.batches.shape import Shape
    from tenuto.data.text.vocabulary import Vocabulary
    from tenuto.memory import budget
    from tenuto.memory.planner import Planner
    from tenuto.memory.usage import resident
    from tenuto.runtime.devices import HALVES, pick_device, pick_precision
    from tenuto.training import finetune
    from tenuto.training.dataset import load_data

    limit = size(memory)
    if absent := (device == "cuda" and not torch.cuda.is_available()):
        if limit is None:
            raise TenutoError("This machine has no GPU. Give the memory of the one to plan for, as in --memory 16GB.")
        target = torch.device("cuda")
    else:
        target = pick_device(device)
    cuda = target.type == "cuda"
    limit, before = limit or budget.free(target), resident()
    pretrained = finetune.read_base(base, base_config)
    base_bytes = resident() - before  # training frees those before its first step
    config = (
        finetune.configure(recipe, overrides, pretrained, cuda) if base else load_recipe(recipe, overrides, gpu=cuda)
    )
    asked = config.train.precision
    precision = asked.replace("auto", "bf16") if absent else pick_precision(asked, target)

    vocabulary, shapes, batch = (
        pretrained.vocabulary if pretrained else None,
        [Shape(config.train.batch_size, 0, 0)],
        None,
    )
    if data:
        training_data = load_data(config, data, None, None, vocabulary=vocabulary, cuda=cuda)
        vocabulary, shapes, batch = training_data.vocabulary, training_data.loader.shapes, training_data.batch_bytes
    elif config.is_voice:
        vocabulary = vocabulary or Vocabulary({}, 256, [], [""], [""], [])
        shapes = [Shape(config.train.batch_size, SECONDS * config.audio.sample_rate // config.audio.hop, TOKENS)]
        note(f"Without --data, this is for clips of {SECONDS} s with {TOKENS} tokens.")
    process, workers = resident() - base_bytes if target.type == "cpu" else None, config.data.workers or 0
    distils = finetune.lacks_posterior(pretrained)
    planner = Planner(config, vocabulary, shapes, precision in HALVES, process, workers, 1, distils, cuda, batch)
    chosen = planner.choose(limit)
    parts, least = planner.breakdown(chosen), planner.least()
    peak = sum(parts.values())

    hint = "; to plan for a GPU, even without one, add --device cuda" if not device and target.type == "cpu" else ""
    row("device", f"{'a CUDA GPU' if absent else target}, {precision}{hint}")
    row("batch", f"{config.train.batch_size:,} clips; {chosen}")
    expected = f"{gib(peak)} expected, within a budget of {gib(limit)}"
    row("memory", f"{expected}; the smallest budget that fits is {gib(least)}")
    for name, count in parts.items():
        row("", f"{count / MIB:7,.0f} MiB  {name}")
    return {
        "device": target.type,
        "precision": precision,
        "batch_size": config.train.batch_size,
        "plan": asdict(chosen),
        "budget_mib": limit / MIB,
        "peak_mib": peak / MIB,
        "least_mib": least / MIB,
        "parts_mib": {name: count / MIB for name, count in parts.items()},
    }
