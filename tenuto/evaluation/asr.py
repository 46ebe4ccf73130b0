"""Speech recognition with Whisper (Radford et al., 2022, arXiv:2212.04356), and word and character error rates."""

import json
import re
import unicodedata
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import langcodes
import torch

from tenuto.data.audio import Wave, in_blocks, resampled
from tenuto.data.cache import Cache
from tenuto.data.clips.corpus import Clip
from tenuto.evaluation.metrics import MetricError, Outcomes, Score
from tenuto.runtime.messages import TenutoError, extra, note

SAMPLE_RATE = 16000
WINDOW_SECONDS = 30  # the length of Whisper's input
WHISPER_OPTION = "Give --whisper a folder or another name, or leave it out."
WHISPER_CODES = {"nb": "no", "jv": "jw", "fil": "tl"}  # where Whisper differs from BCP 47
UNSPACED = {"zh", "yue", "ja", "th", "lo", "my", "km", "bo"}  # languages that put no spaces between words
# Hebrew and Arabic vowel marks, and the stress mark of Cyrillic. Writers may add them, and Whisper does not.
OPTIONAL_MARKS = re.compile("[\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f\u0670]|(?<=[\u0400-\u04ff])\u0301")


class Transcript(NamedTuple):
    text: str
    confidence: float  # the probability of its least likely token


class Transcriber:
    def __init__(self, name: str, device: torch.device, cure: str = WHISPER_OPTION) -> None:
        """`name` is a model on the Hugging Face Hub, or a folder. `cure` ends the message if it cannot be loaded."""
        extra("jiwer", "whisper")
        library = extra("transformers", "whisper")
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        try:
            self.processor = library.WhisperProcessor.from_pretrained(name)
            model = library.WhisperForConditionalGeneration.from_pretrained(name, use_safetensors=True)
        except Exception as error:  # a dropped download raises the error types of the Hub's HTTP library
            cause = str(error).partition("\n")[0]
            raise TenutoError(f"Could not load the Whisper model {name}: {cause} {cure}") from None
        self.name = name
        self.model = model.float().to(device)
        tokenizer = self.processor.tokenizer
        if tokenizer.english_spelling_normalizer is None:  # transformers 5 does not save it
            tokenizer.english_spelling_normalizer = {}
            note(f"{name} has no normalizer.json, so British and American spellings count as different words.")

    def transcribe(self, pieces: Iterable[Wave], sample_rate: int, language: str) -> str:
        """Transcribe a stream of audio chunks. If `language` is empty, Whisper detects it."""
        return self._transcribe(pieces, sample_rate, language).text

    def transcribe_clip(self, clip: Clip, cache: Cache) -> Transcript:
        """Transcribe a clip in its language. The result is cached by the clip's audio, so its text may change."""
        key = f"{self.name} {whisper_code(clip.language)} {clip.sample_rate} {clip.digest}"
        if (cached := cache.get(key)) is None:
            pieces = clip._replace(edit=None).read_pieces(SAMPLE_RATE)
            cached = json.dumps(self._transcribe(pieces, SAMPLE_RATE, clip.language))
            cache.put(key, cached)
        return Transcript(*json.loads(cached))

    def _transcribe(self, pieces: Iterable[Wave], sample_rate: int, language: str) -> Transcript:
        options = self.prompt(language)
        texts = []
        confidence = 1.0
        for block in in_blocks(resampled(pieces, sample_rate, SAMPLE_RATE), WINDOW_SECONDS * SAMPLE_RATE):
            features = self.processor(block, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
            output = self.model.generate(
                features.to(self.model.device), return_dict_in_generate=True, output_scores=True, **options
            )
            text = self.processor.batch_decode(output.sequences, skip_special_tokens=True)[0]
            texts.append(text.strip())
            confidence = min(confidence, *(logits.softmax(-1).max().item() for logits in output.scores))
        return Transcript(" ".join(texts), confidence)

    def prompt(self, language: str) -> dict[str, Any]:
        """The options that tell this model the language. Raises MetricError if it does not know that language."""
        config = self.model.generation_config
        code = whisper_code(language)
        is_multilingual = getattr(config, "is_multilingual", hasattr(config, "lang_to_id"))
        known = getattr(config, "lang_to_id", {}) if is_multilingual else {"<|en|>"}
        if code == "yue" and "<|yue|>" not in known:  # models before large-v3 count Cantonese as Chinese
            code = "zh"
        if code and f"<|{code}|>" not in known:
            raise MetricError(f"{self.name} does not know the language {language!r}")
        return {"language": code or None, "task": "transcribe"} if is_multilingual else {}

    def error_rates(self, text: str, hypothesis: str, language: str) -> dict[str, Score]:
        """Return WER and CER, each with the reference's length. Both texts are normalised first.

        In a language without spaces between words, both rates count characters, as in Whisper's paper.
        """
        jiwer = extra("jiwer", "whisper")
        code = whisper_code(language)
        english = code == "en" or (not code and text.isascii())  # Whisper's English rules also unify numbers
        normaliser = self.processor.tokenizer.normalize if english else partial(normalise, code=code)
        space = "" if code in UNSPACED else " "
        text = space.join(normaliser(text).split())
        hypothesis = space.join(normaliser(hypothesis).split())
        if not text:
            raise MetricError("the transcript has no words")
        cer = Score(jiwer.cer(text, hypothesis), len(text))
        wer = cer if code in UNSPACED else Score(jiwer.wer(text, hypothesis), len(text.split()))
        return {"wer": wer, "cer": cer}

    def score(self, speech: Iterable[Wave], sample_rate: int, text: str, language: str) -> Outcomes:
        """The error rates of speech that should say `text`, or the reason why it has none."""
        try:
            return {**self.error_rates(text, self.transcribe(speech, sample_rate, language), language)}
        except MetricError as error:
            return dict.fromkeys(("wer", "cer"), str(error))


def whisper_code(language: str) -> str:
    """Whisper's code for a language, from a locale such as pt_BR, any ISO 639 code, or its English name."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    code = re.split(r"[-_.@]", language.strip().lower())[0]
    if code not in LANGUAGES and re.fullmatch("[a-z]{2,3}", code):
        code = langcodes.Language.get(code).prefer_macrolanguage().language or ""
    return WHISPER_CODES.get(code) or TO_LANGUAGE_CODE.get(code, code)


def normalise(text: str, code: str) -> str:
    """Lower the case, and remove punctuation, symbols and anything in brackets.

    Whisper's basic normaliser also removes every combining mark, and with them the vowels of Hindi and Thai.
    """
    text = unicodedata.normalize("NFKC", text).replace("\u0130", "i")
    text = (text.replace("I", "\u0131") if code in ("tr", "az") else text).lower()
    text = OPTIONAL_MARKS.sub("", re.sub(r"\[[^\]]*\]|<[^>]*>|\([^)]*\)", "", text))
    text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return "".join(" " if unicodedata.category(character)[0] in "PS" else character for character in text)
