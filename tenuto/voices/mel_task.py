"""The training of the voice that predicts a mel (models/mel_voice.py)."""

from functools import partial

from torch import Tensor

from tenuto.data.batches.utterances import TTSBatch
from tenuto.models.mel_voice import MelVoice, Targets
from tenuto.models.voice import Embeddings
from tenuto.pitch import PITCH_RANGE, track_pitch
from tenuto.voices.task import TextLosses, VoiceTask

ALIGNMENT_WEIGHT, PITCH_WEIGHT = 0.5, 1.5  # relative to the loss on the predicted mel


class MelVoiceTask(VoiceTask):
    """The decoder learns from the recordings' own mels. `loss.kl` weights the losses on alignment, pitch and mel."""

    generator: MelVoice

    def encode(
        self, batch: TTSBatch[Tensor], spectrogram: Tensor, mask: Tensor, embeddings: Embeddings
    ) -> tuple[Tensor, TextLosses]:
        mel = self.generator.encode(spectrogram, mask, embeddings.speaker)
        return mel, partial(self._text_losses, batch, mel, mask, embeddings)

    def _text_losses(
        self,
        batch: TTSBatch[Tensor],
        mel: Tensor,
        mask: Tensor,
        embeddings: Embeddings,
        token_mask: Tensor,
        denominators: Tensor,
    ) -> dict[str, Tensor]:
        if not self.selected & {"kl", "duration"}:
            return {}
        _, total_frames, total_tokens = denominators
        pitch_range = getattr(self.generator.decoder, "pitch_range", PITCH_RANGE)
        pitch, voiced = track_pitch(batch.audio, self.mel.stft, *pitch_range)
        targets = Targets(mel, pitch[:, None], voiced[:, None])
        prior = self.generator.losses(batch.ids, token_mask, targets, mask, embeddings)
        losses = {}
        if "kl" in self.selected:
            weight = self.loss_weights.kl / total_frames
            losses["alignment"] = weight * ALIGNMENT_WEIGHT * prior.alignment
            losses["prior_pitch"] = weight * PITCH_WEIGHT * prior.pitch
            losses["prior_mel"] = weight * prior.mel
        if "duration" in self.selected:
            losses["duration"] = self.loss_weights.duration * prior.duration / total_tokens
        return losses
