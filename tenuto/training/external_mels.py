"""Check before training that an acoustic model's mels match the recordings and have the vocoder's scale."""

import math
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from tenuto.data.audio import AudioError, Wave, read_crop
from tenuto.data.batches.mels import GivenMels, Pairing, open_mel, read_frames
from tenuto.data.clips.corpus import Clip
from tenuto.data.clips.matching import MatchedFiles
from tenuto.data.clips.scanning import Split
from tenuto.dsp import AudioSpec, LogMel
from tenuto.runtime.messages import TenutoError, plural, row, shorten

LENGTH_TOLERANCE = 2  # frames by which a mel's length may differ from its recording's
CLIPS = 16  # that are compared with mels computed here
FRAMES = 400  # of each
SCALES = {"base-10 logarithms": math.log(10), "decibels": math.log(10) / 20, "logarithms of power": 0.5}


def pair(split: Split, folder: Path, audio: AudioSpec) -> GivenMels:
    """Check the mels' lengths and scale, and detect their framing by correlation with the recordings' own mels."""
    mels = MatchedFiles(folder, {".npy"}, chain(split.training, split.validation))
    problems = []
    frames_first = False
    for clip in chain(split.training, split.validation):
        try:
            frames = open_mel(mels.of(clip), audio.bands).shape[1]
            if frames != audio.bands:
                frames_first = np.load(mels.of(clip), "r").shape[-1] == audio.bands
            expected = clip.seconds * audio.sample_rate / audio.hop
            if abs(frames - expected) > LENGTH_TOLERANCE:
                raise AudioError(mels.of(clip), f"it has {frames:,} frames, and its recording makes {expected:,.0f}")
        except AudioError as error:
            problems.append(str(error))
    if problems:
        raise TenutoError(
            f"data.mels does not fit {plural(len(problems), 'recording')}: {shorten(problems, 10)}. Each needs a "
            f"teacher-forced mel of its own name, with a hop of {audio.hop} at {audio.sample_rate:,} Hz."
        )

    clips = [split.training[index] for index in range(0, len(split.training), math.ceil(len(split.training) / CLIPS))]
    by_framing = {
        kind: _given_and_computed(clips, mels, replace(audio, framing=kind), frames_first)
        for kind in ("same", "centered")
    }
    correlation = {kind: np.nan_to_num(np.asarray(np.corrcoef(values))[0, 1]) for kind, values in by_framing.items()}
    framing = max(correlation, key=lambda kind: correlation[kind])
    _check_scale(by_framing[framing][0], by_framing[framing][1], correlation[framing], mels, audio)
    # A centred frame starts half a hop earlier than a frame with "same" padding.
    shift = audio.hop // 2 * ((audio.framing == "centered") - (framing == "centered"))
    remark = f"; their framing is {framing}, so the audio is shifted by half a hop" if shift else ""
    row("mels", f"{mels.folder}, correlating {correlation[framing]:.3f} with the recordings' own{remark}")
    extra_frames = int(audio.framing == "centered")
    return GivenMels(mels, Pairing(audio.sample_rate, audio.hop, audio.bands, extra_frames, shift, frames_first))


def _given_and_computed(clips: list[Clip], mels: MatchedFiles, audio: AudioSpec, frames_first: bool) -> Wave:
    """Return (2, N): the given mel values, and those computed from the audio, for the start of each clip."""
    log_mel = LogMel(audio)
    pairs = []
    for clip in clips:
        given = read_frames(mels.of(clip), audio.bands, 0, FRAMES, frames_first)
        wave = read_crop(clip.path, audio.sample_rate, given.shape[1] * audio.hop, 0)
        pairs.append(np.stack([given, log_mel(torch.from_numpy(wave)[None])[0, :, : given.shape[1]].numpy()]))
    return np.concatenate(pairs, -1).reshape(2, -1)


def _check_scale(given: Wave, computed: Wave, correlation: float, mels: MatchedFiles, audio: AudioSpec) -> None:
    def fits(factor: float) -> bool:
        """The test is loose: predicted mels are smoother than real ones, and may differ in loudness."""
        spread = factor * given.std() / computed.std()
        level = (factor * given.mean() - computed.mean()) / audio.mel_gain
        return bool(0.75 < spread < 1.25 and abs(level) < 1)

    if correlation < 0.7:
        raise TenutoError(
            f"The mels in {mels.folder} correlate only {correlation:.2f} with the recordings' own. They must be "
            "logarithmic, teacher-forced, and made with the model's audio.fmin and audio.fmax."
        )
    if not fits(1):
        hints = [f"They look like {name}: multiply them by {by:.6g}." for name, by in SCALES.items() if fits(by)]
        hints.append("Undo their normalisation, or describe it by audio.mel_gain and audio.mel_offset.")
        raise TenutoError(
            f"The mels in {mels.folder} have another scale than the model's: mean {given.mean():.2f} and deviation "
            f"{given.std():.2f}, where the recordings give {computed.mean():.2f} and {computed.std():.2f}. {hints[0]}"
        )
