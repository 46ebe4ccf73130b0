"""Checks that are too slow for the tests, or that need a network."""

import io
import math
import random
import re
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import common
import numpy as np
import peers
import torch
from common import FAILED, SMALL_VITS, Rows, logged, start_tenuto, target

import tenuto
from tenuto.checkpoints.reader import read_model
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import Wave, write_pieces
from tenuto.data.synthetic import babble, write_corpus
from tenuto.export.write import export

sys.path.append(str(common.ROOT / "tests"))  # for its faults, kills and stand-ins

PIPER_VOICES = (
    "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    common.JOHN,
    "hf://rhasspy/piper-voices/en/en_GB/cori/high/en_GB-cori-high.onnx",
)
TEXTS = (
    "Hi.",
    "Would you like some tea?",
    "The harbour was quiet, and a single boat moved slowly towards the open sea.",
    "Nobody in the village could remember a colder winter; the river froze in November, the roads were closed for "
    "weeks, and the school did not open again until March.",
)


def resume(data: Path, recipe: str = SMALL_VITS, steps: int = 130) -> Rows:
    """Kill a voice's run three times and resume it. It must end bit-identical to a run that was not interrupted."""
    options = ["--data", data, "--steps", steps, "model.durations=stochastic", "train.log_every=1"]
    options += [f"train.reconstruction_steps={int(0.4 * steps)}", f"train.save_every={max(steps // 13, 1)}"]
    killed = []
    with TemporaryDirectory() as unbroken, TemporaryDirectory() as broken:
        for fraction in (0.2, 0.45, 0.7):
            process = start_tenuto("train", recipe, "--out", broken, *options)
            while process.poll() is None and len(logged(Path(broken), "loss/mel")) < fraction * steps:
                time.sleep(0.05)
            time.sleep(random.uniform(0, 0.5))
            process.kill()
            if process.wait() >= 0:
                sys.exit(f"Training ended with status {process.returncode} before it could be killed.")
            killed.append(str(len(logged(Path(broken), "loss/mel"))))
        for run in (unbroken, broken):
            common.run_tenuto("train", recipe, "--out", run, *options)
        first, second = (torch.load(Path(run, "checkpoints/final.pt"))["state"] for run in (unbroken, broken))
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        outcome = "bit-identical"
    except AssertionError as error:
        outcome = f"{FAILED}: {error}"
    row = {"Recipe": f"`{Path(recipe).stem}`", "Steps": steps, "Killed after steps": ", ".join(killed)}
    yield row | {"Weights and optimiser states": outcome}


def faults(tries: int = 3) -> Rows:
    """Apply each fault of tests/faults.py several times, and count how often the run handled it as it should."""
    with TemporaryDirectory() as scratch:
        write_corpus(corpus := Path(scratch, "clips"), clips=11, seconds=0.5, sample_rate=8000)
        for fault in import_module("faults").FAULTS:
            passed = tries
            for number in range(tries):
                try:
                    fault(corpus, Path(scratch, f"{fault.__name__}{number}"), random.Random())
                except AssertionError:
                    traceback.print_exc()
                    passed -= 1
            handled = f"{passed} of {tries}" + f": {FAILED}" * (passed < tries)
            yield {"Fault": fault.__name__.replace("_", " "), "Handled": handled, "Expected behaviour": fault.__doc__}


def kills(count: int = 50) -> Rows:
    """Kill a run of a vocoder and one of `vits_finetune_long` at least `count` times each, in every stage."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup ignores it, and so would the runs
    cases, helpers, rng = import_module("kills"), import_module("helpers"), random.Random()
    with TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        write_corpus(clips := Path(scratch, "clips"), clips=11, seconds=0.5, sample_rate=8000)
        helpers.train_voice(voices := helpers.write_voices(Path(scratch, "voices")), base := Path(scratch, "base"))
        per_stage = math.ceil(count / len(load_recipe("vits_finetune_long").schedule))
        runs = {
            "HiFi-GAN": cases.kill_a_vocoder(clips, Path(scratch, "vocoder"), math.ceil(count / 2), rng),
            "`vits_finetune_long`": cases.kill_a_finetune(base, voices, Path(scratch, "voice"), per_stage, rng),
        }
    for name, sent in runs.items():  # a run that ended differently has raised AssertionError
        by_stage = ", ".join(f"{stage} {number}" for stage, number in Counter(stage for stage, _ in sent).items())
        by_signal = Counter(number.name for _, number in sent)
        yield {"Run": name, **by_signal, "By stage": by_stage, "End": "bit-identical"}


def formats(names: tuple[str, ...] = ()) -> Rows:
    """Open, fine-tune and export a full-size stand-in for each other trainer's checkpoint, or for the named ones."""
    standins, upstream = import_module("standins"), import_module("upstream")
    for name in names or standins.FORMATS:
        write, case, recipe, present = standins.FORMATS[name]
        new = load_recipe(recipe).discriminators.enabled.keys() - present
        options = [f"discriminators.{each}.width=0.1" for each in new]
        options += ["data.segment=2560", "train.discriminator_warmup_steps=1", "train.log_every=1"]
        with TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()) as output:
            base, clips, run = write(Path(scratch, "base")), Path(scratch, "clips"), Path(scratch, "run")
            upstream.assert_agrees(*standins.sound_of(tenuto.load(base, "cpu"), case))
            for index in range(2):
                write_pieces(clips / f"{index}.wav", [babble(index, 0.6)], 22050)
                (clips / f"{index}.txt").write_text("a dog.", encoding="utf-8")
            tenuto.train(recipe, clips, run, base=base, steps=3, batch_size=1, device="cpu", overrides=options)
            for suffix in ("safetensors", "onnx"):
                export(str(run), Path(scratch, f"exported.{suffix}"))
            steps = sum(not line["skipped"] for line in logged(run, "loss/adversarial"))
        error = re.findall(r"^The graph.*?(\d[\d.]*e[-+]\d+)", output.getvalue(), re.MULTILINE)[0]
        yield {"Format": name, "Adversarial steps": target(steps, at_least=2), "ONNX error, of the peak": error}


def _in_piper(path: Path) -> list[Wave]:
    from piper import PiperVoice, SynthesisConfig

    voice, config = PiperVoice.load(path), SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    return [np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, config)]) for text in TEXTS]


def _largest_error(actual: list[Wave], expected: list[Wave]) -> str:
    pairs = zip(actual, expected, strict=True)
    errors = (np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf for a, b in pairs)
    return target(float(max(errors)), 0.001)


def piper_parity(models: tuple[str, ...] = PIPER_VOICES) -> Rows:
    """The largest difference from piper-tts on published voices, as a fraction of the peak, with both noises at 0."""
    for model in models:
        voice, expected = common.load_voice(model), _in_piper(read_model(model).files[0])
        spoken = [voice.say(text, noise=0, duration_noise=0, pause=0) for text in TEXTS]
        with TemporaryDirectory() as scratch:
            export(model, exported := Path(scratch, "voice.onnx"))
            yield {
                "Voice": f"`{Path(model).stem}`",
                "Spoken by tenuto": _largest_error(spoken, expected),
                "Exported again, and spoken by piper-tts": _largest_error(_in_piper(exported), expected),
            }


def packages() -> Rows:
    """The largest difference from coqui-tts, vocos and piper-tts, on checkpoints that those packages write."""
    if not all(map(find_spec, ("TTS", "vocos", "lightning"))):
        sys.exit("This benchmark needs other trainers: pip install 'coqui-tts[codec]' six vocos 'piper-tts[train]'")
    models = (
        ("coqui-tts", "HiFi-GAN", peers.coqui_hifigan),
        ("coqui-tts", "VITS with speakers and languages", peers.coqui_vits),
        ("vocos", "centred framing", partial(peers.vocos, padding="center")),
        ("vocos", "`same` framing", partial(peers.vocos, padding="same")),
        ("piper-tts", "x-low with three speakers, as `.ckpt`", peers.piper),
    )
    torch.manual_seed(0)
    for package, name, run in models:
        with TemporaryDirectory() as scratch:
            theirs, ours = run(Path(scratch))
        error = _largest_error([ours], [theirs.flatten().numpy()])
        yield {"Package": f"{package} {version(package)}", "Model": name, "Difference, of the peak": error}


if __name__ == "__main__":
    common.main(__doc__, resume, faults, kills, formats, piper_parity, packages)
