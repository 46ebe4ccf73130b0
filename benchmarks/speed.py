"""Our training step and our vocoding beside the plain way's, and beside coqui-tts if it is installed.

Each runs in fp32 in a process of its own, after a warm-up. Nothing else should be running.
"""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn.utils import parametrize

from coqui import coqui_step
from measure import apart, verdict
from plain import plain_layers, plain_step
from tenuto.config.recipes import load_recipe
from tenuto.data.buckets import Shape
from tenuto.data.text import Vocabulary
from tenuto.data.utterances import TTSBatch
from tenuto.inference.vocoder import Vocoder
from tenuto.memory import budget
from tenuto.memory.planner import Planner
from tenuto.memory.usage import resident
from tenuto.models.base import Generator
from tenuto.runtime.devices import HALVES, describe_device, pick_device, send
from tenuto.runtime.units import GIB

WORKS = {  # recipe, batch, and the least ratio that is wanted
    "batch32": ("hifigan_v1", Shape(32, 0, 0), 1.6),
    "batch8": ("hifigan_v1", Shape(8, 0, 0), 1.25),
    "vits": ("vits", Shape(8, 560, 200), 1.25),  # LJSpeech's mean clip, 6.5 s
    "vocode": ("hifigan_v1", Shape(1, 3445, 0), 2.3),  # 40 s
}
VOCABULARY = Vocabulary({}, 60, [], [""], [""], [])


def batch_of(shape: Shape, segment: int = 8192) -> Any:
    if not shape.tokens:
        return 0.1 * torch.randn(shape.rows, segment)
    audio, zeros = 0.1 * torch.randn(shape.rows, shape.frames * 256), torch.zeros(shape.rows, dtype=torch.long)
    ids = torch.randint(VOCABULARY.rows, (shape.rows, shape.tokens))
    return [TTSBatch(audio, ids, zeros + shape.frames, zeros + shape.tokens, zeros, zeros, zeros)]


def timed(work: Callable[[Any], object], given: Any, device: torch.device, rounds: int = 1) -> float:
    """The first rounds build and tune kernels, and are not timed."""
    first, rounds = (3, 10) if device.type == "cuda" else (1, rounds)
    given, wait = send(given, device), torch.get_device_module(device).synchronize
    for _ in range(first):
        work(given)
    wait()
    start = time.perf_counter()
    for _ in range(rounds):
        work(given)
    wait()
    return (time.perf_counter() - start) / rounds


def vocoding(contender: str, device: torch.device) -> float:
    config = load_recipe("hifigan_v1")
    network = config.build_task().generator.to(device).requires_grad_(False)
    assert isinstance(network, Generator)
    mel = torch.randn(80, WORKS["vocode"][1].frames)
    if contender == "tenuto":
        return timed(Vocoder(network, config.audio).vocode, mel, device, rounds=3)
    for module in filter(parametrize.is_parametrized, list(network.modules())):
        parametrize.remove_parametrizations(module, "weight")
    with plain_layers():
        return timed(lambda whole: network(whole[None]).cpu(), mel, device, rounds=3)


def seconds(name: str, contender: str, device: torch.device, memory: float, overrides: list[str]) -> float:
    if name == "vocode":
        return vocoding(contender, device)
    recipe, shape, _ = WORKS[name]
    config = load_recipe(recipe, [f"train.batch_size={shape.rows}", "train.precision=fp32"])
    with ExitStack() as stack:
        if contender == "coqui-tts":
            step: Callable[[Any], object] = coqui_step(config.is_voice, device)
        elif contender == "plain":
            stack.enter_context(plain_layers())
            step = partial(plain_step, config.build_step(device, VOCABULARY))
        else:
            config = load_recipe(recipe, [f"train.batch_size={shape.rows}", *(overrides or ["train.precision=fp32"])])
            half = config.train.precision in HALVES
            planner = Planner(config, VOCABULARY, [shape], half, resident() if device.type == "cpu" else None)
            plan = planner.choose(memory)
            stack.enter_context(budget.enforced(device, planner.peak(plan), memory))
            gan = config.build_step(device, VOCABULARY)
            gan.plan, step = plan, partial(gan, step=0, rate=2e-4)
        return timed(step, batch_of(shape), device)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", default=list(WORKS), choices=WORKS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--gib", type=float, default=6, help="our budget")
    parser.add_argument("overrides", nargs="*", help="ours, in place of train.precision=fp32")
    args = parser.parse_args()
    device, met = pick_device(args.device), []
    print(f"on {describe_device(device)}")
    for name in args.works:
        contenders = ["tenuto", "plain", *["coqui-tts"] * bool(name in ("batch8", "vits") and find_spec("TTS"))]
        times = {each: apart(seconds, name, each, device, args.gib * GIB, args.overrides) for each in contenders}
        print(f"{name}:", ", ".join(f"{each} {taken:.3f} s" for each, taken in times.items()))
        met.append(verdict("  times as fast as plain", times["plain"] / times["tenuto"], at_least=WORKS[name][2]))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
