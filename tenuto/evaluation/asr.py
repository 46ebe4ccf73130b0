"""Speech recognition with Whisper (Radford et al., 2022, arXiv:2212.04356), and word and character error rates."""

from collections.abc import Iterable
from typing import Any

import torch

from tenuto.data.audio import Wave, in_blocks, resampled
from tenuto.evaluation.metrics import MetricError
from tenuto.runtime.messages import TenutoError

SAMPLE_RATE = 16000
WINDOW_SECONDS = 30  # the length of Whisper's input


class Transcriber:
    def __init__(self, name: str, device: torch.device) -> None:
        """`name` is a model on the Hugging Face Hub, or a folder."""
        import transformers

        library: Any = transformers
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        try:
            self.processor = library.WhisperProcessor.from_pretrained(name)
            model = library.WhisperForConditionalGeneration.from_pretrained(name, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise TenutoError(
                f"Could not load the Whisper model {name}: {str(error).splitlines()[0]} Give --whisper a folder, "
                "another name, or `none`."
            ) from None
        self.model, self.device = model.float().to(device), device

    def transcribe(self, pieces: Iterable[Wave], sample_rate: int, language: str) -> str:
        """Transcribe a stream of audio chunks. If `language` is empty, Whisper detects it."""
        prompt = {"language": language.split("-")[0] or None, "task": "transcribe"}
        options = prompt if self.model.generation_config.is_multilingual else {}
        texts = []
        for block in in_blocks(resampled(pieces, sample_rate, SAMPLE_RATE), WINDOW_SECONDS * SAMPLE_RATE):
            features = self.processor(block, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
            try:
                ids = self.model.generate(features.to(self.device), **options)
            except ValueError as error:  # Whisper does not know this language
                raise MetricError(str(error).split(".")[0]) from None
            texts.append(self.processor.batch_decode(ids, skip_special_tokens=True)[0].strip())
        return " ".join(texts)

    def error_rates(self, text: str, hypothesis: str, language: str) -> dict[str, tuple[float, float]]:
        """Return WER and CER, each with the reference's length. Both texts are normalised first."""
        import jiwer

        tokenizer = self.processor.tokenizer
        english = language.startswith("en") or (not language and text.isascii())  # the English rules also unify numbers
        normalise = tokenizer.normalize if english else tokenizer.basic_normalize
        text, hypothesis = (" ".join(normalise(each).split()) for each in (text, hypothesis))
        if not text:
            raise MetricError("the transcript has no words")
        return {
            "wer": (jiwer.wer(text, hypothesis), len(text.split())),
            "cer": (jiwer.cer(text, hypothesis), len(text)),
        }
