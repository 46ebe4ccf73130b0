"""Peak bytes of live tensors in real fp32 steps of `vits` at batch 48 and 16 kHz, optimiser state included."""

import argparse
import sys

import torch

from measure import verdict
from tenuto.data.text import Vocabulary
from tenuto.data.utterances import Speech
from tenuto.devices import describe_device, pick_device, send
from tenuto.memory import LiveTensors
from tenuto.recipes import load_recipe
from tenuto.units import MIB

ROWS, RATE, SYMBOLS = 48, 16000, 100
TOKENS_PER_SECOND = 32  # LJSpeech's pace in characters, with a pad after each
SECONDS = (2, 7.5, 25)  # of every clip in a batch. At 7.5 s a micro-batch is at both of its limits


def batch_of(seconds: float, hop: int) -> list[Speech[torch.Tensor]]:
    frames, tokens, rows = int(seconds * RATE / hop), int(seconds * TOKENS_PER_SECOND), torch.arange(ROWS)
    audio, ids = 0.1 * torch.randn(ROWS, frames * hop), torch.randint(SYMBOLS, (ROWS, tokens))
    return [Speech(audio, ids, 0 * rows + frames, 0 * rows + tokens, rows % 10, rows % 2, rows)]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as train.checkpointing=true")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    config = load_recipe("vits", [f"audio.sample_rate={RATE}", "train.precision=fp32", *args.overrides])
    device, peaks = pick_device(args.device), []
    print(f"vits with ten speakers and two languages, batch {ROWS}, on {describe_device(device)}")
    with LiveTensors() as tensors:
        gan = config.build_step(device, Vocabulary({}, SYMBOLS, [], list("0123456789"), ["en", "fa"], []))
        gan.rehearse(send([Speech(*(field[:1] for field in batch_of(2, config.audio.hop)[0]))], device))  # the moments
        for step, seconds in enumerate(SECONDS):
            tensors.peak = 0
            if gan(send(batch_of(seconds, config.audio.hop), device), step, config.optimizer.learning_rate)["skipped"]:
                sys.exit("a step was not finite")
            peaks.append(tensors.peak / MIB)
            print(f"clips of {seconds} s: {peaks[-1]:,.0f} MiB")
    return verdict("highest, MiB", max(peaks), 6144)


if __name__ == "__main__":
    sys.exit(not main())
