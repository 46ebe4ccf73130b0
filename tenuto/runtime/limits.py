"""Bounds on what a file may ask for, far above what users bring. docs/data.md lists them."""

from collections.abc import Mapping
from typing import Any

import yaml

LINE = 100_000  # bytes in a line of a list, or in a transcript's own file
LIST = 2**31
TEXT = 2**24  # to speak
RECIPE = 2**20
SETTINGS = 2**29  # another trainer's JSON, which may hold speaker vectors
DEPTH, VALUES = 20, 100_000  # of a recipe, with every alias written out
HOURS, CHANNELS, RATES = 24, 64, range(1000, 768_001)  # of a recording
CONTEXT = 2048  # frames on each side that a generator may need

ITEMS, SIZE = 64, 16_384  # in a list, and of a number, in the sections that size the networks
SIZES = {"sample_rate": RATES[-1], "n_fft": 32_768, "window": 32_768, "bands": 1024, "width": 16.0} | dict.fromkeys(
    ("blocks", "refinements", "scales", "text_layers", "posterior_layers", "couplings", "coupling_layers"), 64
)
COUNTS = {"data.segment": 2**22, "data.workers": 256, "train.batch_size": 2**16}
SIZED = ("audio.", "model.", "discriminators.")


def check_yaml(text: str) -> None:
    """Raise a YAML error at the line where it grows too deep or too large, before anything is built."""
    sizes: dict[str | None, int] = {}  # by anchor
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = VALUES  # until it ends: an alias to it from within has no end
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > VALUES or len(opened) > DEPTH:
            problem = f"it holds over {VALUES:,} values, or nests them over {DEPTH} deep"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def check_values(values: Any) -> None:
    """The same for values that are already built, and may share their parts."""
    waiting, count = [(values, 0)], 0
    while waiting:
        value, depth = waiting.pop()
        parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        if (count := count + len(parts)) > VALUES or depth > DEPTH:
            raise ValueError(f"it holds over {VALUES:,} values, or nests them over {DEPTH} deep")
        waiting += [(part, depth + 1) for part in parts]


def check_size(key: str, value: Any) -> None:
    name = key.split(".")[-1]
    limit = COUNTS.get(key) or (SIZES.get(name, SIZE) if key.startswith(SIZED) else None)
    if limit and isinstance(value, list):
        if len(value) > ITEMS:
            raise ValueError(f"{key} has {len(value):,} items, and the limit is {ITEMS}")
        for each in value:
            check_size(key, each)
    elif limit and type(value) is type(limit) and value > limit:
        raise ValueError(f"{key} is {value:,}, and the limit is {limit:,}")
