"""`tenuto check`: describe a corpus, and list the clips that training would leave out."""

import argparse
import math
import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from tenuto.cli import arguments
from tenuto.data.clips.filtering import ClipFilter
from tenuto.data.clips.report import Item, build_report
from tenuto.data.clips.scanning import Screen, Skipped
from tenuto.data.clips.sources import Source, has_transcripts
from tenuto.data.text.vocabulary import TextConfig, list_symbols
from tenuto.runtime.messages import TenutoError, duration, plural, row, shorten

BINS = (0, 1, 2, 4, 6, 8, 10, 15, 20, 30, 60, math.inf)  # the edges of the histogram of lengths, in seconds
BAR_WIDTH = 40  # characters
RARE_COUNT = 5  # a symbol that occurs less often than this is hardly learnt


def add_commands(commands: arguments.Commands) -> None:
    purpose = "Describe a corpus, and list the clips that training would leave out."
    parser = arguments.add_command(commands, "check", _run, purpose)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="as for train's --data")
    parser.add_argument("--recipe", help="filter the clips as this recipe would; key=value may follow")
    arguments.add_whisper_options(parser, "find clips that do not match their text")
    parser.add_argument("--json", action="store_true", help="print JSON, with every clip")
    parser.set_defaults(overrides=[])


def _run(args: argparse.Namespace) -> None:
    keys = [word for word in args.paths if re.match(r"\w+(\.\w+)+=", word) and not Path(word).exists()]
    paths = [word for word in args.paths if word not in keys]
    overrides = [*keys, *args.overrides]
    if not paths or (overrides and not args.recipe):
        raise TenutoError("Give a PATH, and give key=value only with --recipe. See `tenuto check --help`.")
    compute = partial(check, paths, args.recipe, overrides, args.whisper, args.device)
    report = arguments.print_json(compute) if args.json else compute()
    if not args.json:
        print_report(report)
    if not report["items"]:
        raise TenutoError(f"There is no usable recording in {', '.join(paths)}.")


def check(
    paths: list[str], recipe: str | None, overrides: list[str], whisper: str | None = None, device: str | None = None
) -> dict[str, list[Item]]:
    sources = [Source.parse(path) for path in paths]
    voice, sample_rate = None, math.inf
    if recipe:
        from tenuto.config.recipes import load_recipe  # imports torch

        config = load_recipe(recipe, overrides)
        sample_rate = config.audio.sample_rate
        if config.is_voice:
            voice = ClipFilter(config.text, config.data.max_seconds, config.audio.sample_rate, config.audio.hop)
    elif any(map(has_transcripts, sources)):
        voice = ClipFilter(TextConfig(), math.inf, 48_000, 1, normalises=False)  # length and digits cost no clip
    if whisper and (not voice or voice.config.symbols == "phonemes"):
        raise TenutoError("--whisper compares clips with their text, and these are not read with any text.")
    screen: Screen | None = None
    listen = None
    if voice:
        from tenuto.preparation.screening import mismatches  # imports torch

        screen = mismatches
    if transcriber := arguments.transcriber(whisper, device):
        from tenuto.preparation.lists import find_mismatches

        listen = partial(find_mismatches, transcriber)
    return build_report(sources, voice, sample_rate, screen, listen)


def print_report(report: dict[str, list[Item]]) -> None:
    items = report["items"]
    for source in report["sources"]:
        row("source", f"{source['path']}: {source['layout']}")
    seconds = np.array([item["seconds"] for item in items])
    row("usable", f"{plural(len(items), 'clip')}, {duration(seconds.sum())}")
    if items:
        row("rates", _breakdown(items, "sample_rate", "{:,} Hz"))
        row("channels", _breakdown(items, "channels"))
        row("lengths", f"{seconds.min():.1f} to {seconds.max():.1f} s, median {np.median(seconds):.1f}")
        counts = np.histogram(seconds, BINS)[0]
        for index in range(counts.nonzero()[0][0], counts.nonzero()[0][-1] + 1):
            span = f"{BINS[index]} to {BINS[index + 1]} s" if index < len(BINS) - 2 else f"over {BINS[index]} s"
            row("", f"{span:>10} {counts[index]:7,} {'#' * math.ceil(BAR_WIDTH * counts[index] / counts.max())}")
        low, high, middle = _spread(items, "loudness_db")
        row("loudness", f"RMS {low:.0f} to {high:.0f} dB below full scale, median {middle:.0f}".replace("-", ""))
        row("noise", "{:.0f} to {:.0f} dB below the speech, median {:.0f}".format(*_spread(items, "snr_db")))
        row("bandwidth", "{:,.0f} to {:,.0f} Hz, median {:,.0f}".format(*_spread(items, "bandwidth_hz")))
        clipped = sum(item["clipped"] > 0 for item in items)
        row("clipping", f"in {plural(clipped, 'clip')}; the highest peak is {max(item['peak'] for item in items):.2f}")
    if symbols := Counter(symbol for item in items for symbol in item["symbols"] or ""):
        row("silence", f"{duration(sum(item['seconds'] - item['kept_seconds'] for item in items))} will be cut")
        row("speakers", _breakdown(items, "speaker"))
        row("pitch", _pitches(items))
        row("languages", _breakdown(items, "language"))
        row("symbols", f"{len(symbols):,}: {''.join(sorted(symbols))[:300]}")
        row("rare", list_symbols(symbol for symbol, count in symbols.items() if count < RARE_COUNT) or "none")
    row("warnings", f"{len(report['doubts']):,}; these clips are still trained on" if report["doubts"] else "none")
    for each in report["doubts"]:
        start = "" if each["start"] is None else f" at {each['start']:.2f} s"
        row("", f"{each['path']}{start}: {each['reason']}")
    row("skipped", f"{len(report['skipped']) or 'none'}")
    for each in report["skipped"]:
        row("", str(Skipped(**each)))


def _spread(items: list[Item], key: str) -> list[float]:
    """The lowest value, the highest and the median."""
    return [float(each) for each in np.quantile([item[key] for item in items], (0, 1, 0.5))]


def _pitches(items: list[Item]) -> str:
    """Each speaker's median pitch, by which to choose a base."""
    by_speaker = defaultdict(list)
    for item in items:
        if item["pitch_hz"]:
            by_speaker[item["speaker"]].append(item["pitch_hz"])
    medians = [f"{np.median(each):.0f} Hz" + (f" for {name}" if name else "") for name, each in by_speaker.items()]
    return shorten(medians, 8) or "no clip is voiced"


def _breakdown(items: list[Item], key: str, style: str = "{}") -> str:
    groups = defaultdict(list)
    for item in items:
        groups[style.format(item[key] or "unnamed")].append(item["seconds"])
    ranked = sorted(groups.items(), key=lambda pair: -sum(pair[1]))
    return shorten([f"{name} ({plural(len(lengths), 'clip')}, {duration(sum(lengths))})" for name, lengths in ranked])
