"""Checking before step 1 that an acoustic model's mels belong to the recordings, and have the vocoder's scale."""

import math
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from tenuto.data.audio import AudioError, Wave
from tenuto.data.corpus import Clip, Split
from tenuto.data.mels import GivenMels, MelFolder, Pairing, open_mel, read_frames
from tenuto.dsp import AudioSpec, LogMel
from tenuto.runtime.messages import TenutoError, plural, row, shorten

SLACK = 2  # frames by which a mel's length may differ from its recording's
CLIPS, FRAMES = 16, 400  # that are compared
SCALES = {"base-10 logarithms": math.log(10), "decibels": math.log(10) / 20, "logarithms of power": 0.5}


def pair(split: Split, mels: MelFolder, audio: AudioSpec) -> GivenMels:
    problems, frames_first = [], False
    for clip in chain(split.training, split.validation):
        try:
            frames = open_mel(mels.of(clip), audio.bands).shape[1]
            if frames != audio.bands:
                frames_first = np.load(mels.of(clip), "r").shape[-1] == audio.bands
            if abs(frames - (due := clip.seconds * audio.sample_rate / audio.hop)) > SLACK:
                raise AudioError(mels.of(clip), f"it has {frames:,} frames, and its recording makes {due:,.0f}")
        except AudioError as error:
            problems.append(str(error))
    if problems:
        raise TenutoError(
            f"data.mels does not fit {plural(len(problems), 'recording')}: {shorten(problems, 10)}. Each needs a "
            f"teacher-forced mel of its own name, with a hop of {audio.hop} at {audio.sample_rate:,} Hz."
        )

    clips = [split.training[index] for index in range(0, len(split.training), -(-len(split.training) // CLIPS))]
    both = {kind: _beside(clips, mels, replace(audio, framing=kind), frames_first) for kind in ("same", "centered")}
    likeness = {kind: float(np.nan_to_num(np.asarray(np.corrcoef(values))[0, 1])) for kind, values in both.items()}
    framing = max(likeness, key=lambda kind: likeness[kind])
    _check_scale(both[framing][0], both[framing][1], likeness[framing], mels, audio)
    # A centred frame sits half a hop before the other kind's.
    shift = audio.hop // 2 * ((audio.framing == "centered") - (framing == "centered"))
    remark = f"; their framing is {framing}, so the audio is shifted by half a hop" if shift else ""
    row("mels", f"{mels.folder}, correlating {likeness[framing]:.3f} with the recordings' own{remark}")
    return GivenMels(
        mels, Pairing(audio.sample_rate, audio.hop, audio.bands, int(audio.framing == "centered"), shift, frames_first)
    )


def _beside(clips: list[Clip], mels: MelFolder, audio: AudioSpec, frames_first: bool) -> Wave:
    """(2, any): the given values over our own, for the opening of each clip."""
    analyse, pairs = LogMel(audio), []
    for clip in clips:
        given = read_frames(mels.of(clip), audio.bands, 0, FRAMES, frames_first)
        wave = clip.read_start(audio.sample_rate, given.shape[1] * audio.hop)
        pairs.append(np.stack([given, analyse(torch.from_numpy(wave)[None])[0, :, : given.shape[1]].numpy()]))
    return np.concatenate(pairs, -1).reshape(2, -1)


def _check_scale(given: Wave, own: Wave, likeness: float, mels: MelFolder, audio: AudioSpec) -> None:
    def fits(factor: float) -> bool:
        """Loosely: predicted mels are smoother than real ones, and may come from audio at another level."""
        spread, level = factor * given.std() / own.std(), (factor * given.mean() - own.mean()) / audio.mel_gain
        return bool(0.75 < spread < 1.25 and abs(level) < 1)

    if likeness < 0.7:
        raise TenutoError(
            f"The mels in {mels.folder} correlate only {likeness:.2f} with the recordings' own. They must be "
            "logarithmic, teacher-forced, and made with the model's audio.fmin and audio.fmax."
        )
    if not fits(1):
        known = [f"They look like {name}: multiply them by {by:.6g}." for name, by in SCALES.items() if fits(by)]
        raise TenutoError(
            f"The mels in {mels.folder} have another scale than the model's: mean {given.mean():.2f} and deviation "
            f"{given.std():.2f}, where the recordings give {own.mean():.2f} and {own.std():.2f}. "
            + (
                known[0]
                if known
                else "Undo their normalisation, or describe it by audio.mel_gain and audio.mel_offset."
            )
        )
