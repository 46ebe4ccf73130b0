"""Recognising a mel spectrogram that was made on another scale than a vocoder's, from its values alone."""

import math

from torch import Tensor

from tenuto.dsp import LogMel
from tenuto.runtime.messages import TenutoError, warn

FLOOR_MARGIN = 5.0  # how far below audio.mel_floor a predicted log-mel may go
LOUD_NOISE = 0.5  # the RMS of white noise that fills the whole scale. No audio has a higher mean log-mel
MIN_DEVIATION, MIN_FRAMES = 1.2, 50  # in natural logarithms, speech has a standard deviation of about 2


def check_scale(name: str, mel: Tensor, log_mel: LogMel) -> None:
    """Refuse a mel (bands, F) that no audio gives on the scale of `log_mel`. Warn of one that speech does not give."""
    audio = log_mel.audio
    if not mel.numel():
        return
    logarithms = (mel - audio.mel_offset) / audio.mel_gain
    too_low = (logarithms < math.log(audio.mel_floor) - FLOOR_MARGIN).float().mean()
    noise = LOUD_NOISE * log_mel.stft.window.norm() * log_mel.bank.sum(1).mean()
    if 0 <= logarithms.min() < 0.1:
        likeness, is_certain = "magnitudes or power, with no logarithm", True
    elif logarithms.mean() > math.log(noise):
        likeness, is_certain = "normalised values", True
    elif too_low > 0:  # on the right scale but with a lower floor, only digital silence lies that low
        likeness, is_certain = "decibels, or logarithms of power", bool(too_low > 0.5)
    elif mel.shape[1] >= MIN_FRAMES and logarithms.std() < MIN_DEVIATION:  # steady noise is that even too
        likeness, is_certain = "normalised values, or base-10 logarithms", False
    else:
        return
    message = (
        f"{name} {'has' if is_certain else 'seems to have'} another scale than this model's. It runs from "
        f"{mel.min():.3g} to {mel.max():.3g}, which looks like {likeness}. Convert it to the scale that `tenuto mel` "
        "writes."
    )
    if is_certain:
        raise TenutoError(message)
    warn(message)
