"""Published Piper voices with both noises at 0: ours beside piper-tts, on their own file and on our export of it."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from piper import PiperVoice, SynthesisConfig

import tenuto
from measure import verdict
from tenuto.checkpoints.upstream.source import ModelSource
from tenuto.data.audio import Wave
from tenuto.export.write import export
from tenuto.inference.voice import Voice

VOICES = (
    "en_US/ljspeech/medium/en_US-ljspeech-medium",
    "en_US/john/medium/en_US-john-medium",
    "en_GB/cori/high/en_GB-cori-high",
)
TEXTS = (
    "Hi.",
    "Would you like some tea?",
    "The harbour was quiet, and a single boat moved slowly towards the open sea.",
    "Nobody in the village could remember a colder winter; the river froze in November, the roads were closed for "
    "weeks, and the school did not open again until March.",
)


def in_piper(path: Path, text: str) -> Wave:
    quiet = SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    return np.concatenate([chunk.audio_float_array for chunk in PiperVoice.load(path).synthesize(text, quiet)])


def worst(made: list[Wave], due: list[Wave]) -> float:
    pairs = zip(made, due, strict=True)
    return float(max(np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf for a, b in pairs))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[f"hf://rhasspy/piper-voices/en/{name}.onnx" for name in VOICES])
    errors = []
    for model in parser.parse_args().models:
        voice = tenuto.load(model, "cpu")
        assert isinstance(voice, Voice)
        due = [in_piper(ModelSource.of(model, None, False).path, text) for text in TEXTS]
        errors.append(worst([voice.say(text, noise=0, duration_noise=0, pause=0) for text in TEXTS], due))
        with TemporaryDirectory() as scratch:
            export(model, again := Path(scratch, "voice.onnx"))
            errors.append(worst([in_piper(again, text) for text in TEXTS], due))
        print(f"{Path(model).stem}: ours {errors[-2]:.1e} of the peak; exported again, in piper-tts, {errors[-1]:.1e}")
    return verdict("worst, in thousandths of the peak", 1000 * max(errors), 1)


if __name__ == "__main__":
    sys.exit(not main())
