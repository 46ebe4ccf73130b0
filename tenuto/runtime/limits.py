"""Upper limits on the size of inputs, far above normal use. docs/data.md lists them."""

from collections.abc import Mapping
from typing import Any

import yaml

LINE = 100_000  # bytes in a line of a list, or in a transcript's own file
LIST = 2**31  # bytes in a list
TEXT = 2**24  # bytes of text for `tenuto say`
RECIPE = 2**20  # bytes in a recipe
SETTINGS = 2**29  # bytes in another trainer's JSON config, which may hold speaker embeddings
DEPTH, VALUES = 20, 100_000  # nesting depth and number of values in a recipe, with aliases expanded
HOURS, CHANNELS, SAMPLE_RATES = 24, 64, range(1000, 768_001)  # of a recording
CONTEXT = 2048  # a generator's one-sided receptive field, in frames

ITEMS, SIZE = 64, 16_384  # the length of a list and the value of a number, in NETWORK_SECTIONS
LAYER_COUNTS = ("blocks", "refinements", "scales", "text_layers", "posterior_layers", "couplings", "coupling_layers")
SIZES = {"sample_rate": SAMPLE_RATES[-1], "n_fft": 32_768, "window": 32_768, "bands": 1024, "width": 16.0}
SIZES |= dict.fromkeys((*LAYER_COUNTS, "prior_blocks"), 64)
COUNTS = {"data.segment": 2**22, "data.workers": 256, "train.batch_size": 2**16}
STEPS = 10**12
NETWORK_SECTIONS = ("audio.", "model.", "discriminators.")


def check_yaml(text: str) -> None:
    """Raise a YAML error at the line where the document gets too deep or too large. No values are constructed."""
    sizes: dict[str | None, int] = {}  # by anchor
    unclosed: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            sizes[event.anchor] = VALUES  # an alias inside its own anchor would expand forever
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > VALUES or len(unclosed) > DEPTH:
            problem = f"it holds over {VALUES:,} values, or nests them over {DEPTH} deep"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def check_values(values: Any) -> None:
    """Apply the limits of `check_yaml` to values that are already constructed, and may share their parts."""
    waiting, count = [(values, 0)], 0
    while waiting:
        value, depth = waiting.pop()
        parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        if (count := count + len(parts)) > VALUES or depth > DEPTH:
            raise ValueError(f"it holds over {VALUES:,} values, or nests them over {DEPTH} deep")
        waiting += [(part, depth + 1) for part in parts]


def check_size(key: str, value: Any) -> None:
    """Raise ValueError if a config value would make the networks, the batches or the run absurdly large."""
    name = key.split(".")[-1]
    limit = COUNTS.get(key) or (SIZES.get(name, SIZE) if key.startswith(NETWORK_SECTIONS) else None)
    limit = STEPS if name.endswith("steps") else limit
    if limit and isinstance(value, list):
        if len(value) > ITEMS:
            raise ValueError(f"{key} has {len(value):,} items, and the limit is {ITEMS}")
        for each in value:
            check_size(key, each)
    elif limit and type(value) is type(limit) and value > limit:
        raise ValueError(f"{key} is {value:,}, and the limit is {limit:,}")
