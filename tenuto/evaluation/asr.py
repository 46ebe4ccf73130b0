"""Word and character error rates, as Whisper hears a voice."""

from collections.abc import Iterable
from typing import Any

import torch

from tenuto.data.audio import Wave, in_blocks, resampled
from tenuto.evaluation.metrics import MetricError
from tenuto.runtime.messages import TenutoError

RATE = 16000
SECONDS = 30  # that Whisper hears at once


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

    def transcribe(self, pieces: Iterable[Wave], rate: int, language: str) -> str:
        """With no language, Whisper guesses it."""
        told = {"language": language.split("-")[0] or None, "task": "transcribe"}
        options = told if self.model.generation_config.is_multilingual else {}
        heard = []
        for block in in_blocks(resampled(pieces, rate, RATE), SECONDS * RATE):
            features = self.processor(block, sampling_rate=RATE, return_tensors="pt").input_features
            try:
                ids = self.model.generate(features.to(self.device), **options)
            except ValueError as error:  # a language that it lacks
                raise MetricError(str(error).split(".")[0]) from None
            heard.append(self.processor.batch_decode(ids, skip_special_tokens=True)[0].strip())
        return " ".join(heard)

    def error_rates(self, text: str, heard: str, language: str) -> dict[str, tuple[float, float]]:
        """Each rate with its number of words or characters, after Whisper's own normalisation of both texts."""
        import jiwer

        tokenizer = self.processor.tokenizer
        english = language.startswith("en") or (not language and text.isascii())  # its rules also spell numbers alike
        normalise = tokenizer.normalize if english else tokenizer.basic_normalize
        text, heard = (" ".join(normalise(each).split()) for each in (text, heard))
        if not text:
            raise MetricError("the transcript has no words")
        return {"wer": (jiwer.wer(text, heard), len(text.split())), "cer": (jiwer.cer(text, heard), len(text))}
