"""Fine-tune Piper's john voice, from its ONNX file alone, on another speaker's clips. Then compare it with its base.

Both speak new sentences. Whisper counts their word errors, and their pitch and timbre are set beside the recordings'.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import librosa
import numpy as np
import torch

import tenuto
from measure import data_parser, metrics, peak_mib, verdict
from tenuto.data.audio import Wave, read_whole
from tenuto.data.lists import find_recordings
from tenuto.evaluation.asr import Transcriber
from tenuto.inference.voice import Voice

JOHN, RATE = "hf://rhasspy/piper-voices/en/en_US/john/medium/en_US-john-medium.onnx", 22050
SENTENCES = (
    "The kettle began to whistle just as the doorbell rang.",
    "We walked along the beach until the tide came in.",
    "Her brother keeps three goats and a very noisy goose.",
    "Please leave the windows open when you finish painting.",
    "A thick fog covered the valley for most of the morning.",
    "Nobody expected the old bridge to survive the storm.",
    "He bought fresh bread, some cheese, and a bottle of milk.",
    "The children were asleep long before the film had ended.",
    "Would you rather travel by train or take the ferry?",
    "My neighbor plays the trumpet every Sunday afternoon.",
    "The garden looks much larger since they cut the hedge.",
    "She found her missing glasses under a pile of letters.",
    "Good coffee needs clean water and a little patience.",
    "The museum closes early during the winter months.",
    "They argued about the map and still got lost in the forest.",
    "Turn left at the church, and follow the road to the river.",
)


def traits(waves: list[Wave]) -> tuple[float, Wave]:
    """The median pitch in Hz, and the mean cepstrum of the voiced frames without their level."""
    wave = np.concatenate(waves)
    pitch = librosa.pyin(wave, fmin=60, fmax=500, sr=RATE)[0]
    return float(np.nanmedian(pitch)), librosa.feature.mfcc(y=wave, sr=RATE)[1:, ~np.isnan(pitch)].mean(1)


def compare(run: Path, data: Path, whisper: str) -> bool:
    real = [read_whole(entry.path, RATE) for entry in find_recordings(data)]
    (pitch, timbre), transcriber, rows = traits(real[0:16:2]), Transcriber(whisper, torch.device("cpu")), []
    print(
        f"recordings: {pitch:.0f} Hz; other recordings lie {np.linalg.norm(traits(real[1:16:2])[1] - timbre):.1f} away"
    )
    for model in (JOHN, run):
        voice = tenuto.load(model, "cpu")
        assert isinstance(voice, Voice)
        waves = [voice.say(text) for text in SENTENCES]
        heard = (transcriber.transcribe([wave], RATE, "en") for wave in waves)
        rates, words = np.transpose(
            [transcriber.error_rates(*pair, "en")["wer"] for pair in zip(SENTENCES, heard, strict=True)]
        )
        own_pitch, own_timbre = traits(waves)
        errors, away = float(100 * np.average(rates, weights=words)), float(np.linalg.norm(own_timbre - timbre))
        rows.append((errors, away))
        print(f"{model}: {own_pitch:.0f} Hz, {away:.1f} away in timbre, {errors:.1f}% of {words.sum():.0f} words wrong")
    errors_met = verdict("rise in word errors, points", rows[1][0] - rows[0][0], 10)
    return verdict("share of the distance in timbre left", rows[1][1] / rows[0][1], 0.5) and errors_met


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("--whisper", default="openai/whisper-base")
    parser.add_argument("--out", type=Path, help="keep the run in this new folder")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run, start = args.out or Path(scratch), time.monotonic()
        peak = peak_mib("train", "vits_medium_gentle", "--from", JOHN, "--data", args.data, "--out", run)
        first, *_, last = metrics(run, "val/mel")
        print(f"{last['step']:,} steps, {(time.monotonic() - start) / 60:.1f} minutes in all, peak {peak:,.0f} MiB")
        print(f"val/mel {first['val/mel']:.3f} once rebuilt, and {last['val/mel']:.3f} at the end")
        return compare(run, args.data, args.whisper)


if __name__ == "__main__":
    sys.exit(not main())
