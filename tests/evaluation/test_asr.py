"""Language codes and text normalisation for Whisper."""

import pytest

from tenuto.evaluation.asr import Transcriber, whisper_code

for module in ("transformers", "jiwer", "langcodes"):
    pytest.importorskip(module, reason="needs the whisper extra")

CODES = {
    "en": "en_GB en-us en_US.UTF-8 eng English",
    "zh": "zh_CN cmn cmn-latn-pinyin zho",
    "no": "no nb nb_NO nob",
    "de": "de_DE deu ger",
    "he": "he iw",
    "jw": "jv jav",
    "tl": "tl fil",
    "fa": "fa_IR pes",
    "nn": "nn nno",
}


@pytest.mark.parametrize("expected", CODES)
def test_a_language_has_one_whisper_code(expected):
    assert set(map(whisper_code, CODES[expected].split())) == {expected}


@pytest.mark.parametrize(
    ("language", "text", "hypothesis", "wer", "cer"),
    [
        ("hi", "दिल है।", "दाल है", 1 / 2, 1 / 6),
        ("th", "ดี มาก", "ดูมาก", 1 / 5, 1 / 5),
        ("ar", "ذَهَبَ الوَلَدُ", "ذهب الولد", 0, 0),
        ("tr_TR", "Irmak, İzmir!", "\u0131rmak izmir", 0, 0),
    ],
)
def test_error_rates_count_vowel_signs_but_not_spelling_conventions(language, text, hypothesis, wer, cer):
    rates = Transcriber.__new__(Transcriber).error_rates(text, hypothesis, language)  # these need no model
    assert (rates["wer"][0], rates["cer"][0]) == pytest.approx((wer, cer))
