"""Numbers, question marks and stress marks are read as a person reads them."""
# ruff: noqa: RUF001

import json

import pytest

from helpers import write_voices
from tenuto.cli import main
from tenuto.data.text.normalising import normalise
from tenuto.data.text.phonemes import phonemise

pytest.importorskip("wetext", reason="needs the phonemes extra")
ENGLISH = {
    "It costs $5.": "It costs five dollars.",
    "$4.50, £3.01 or €0.99": "four dollars and fifty cents, three pounds and one penny or ninety nine cents",
    "$1,200 and $2.50 million": "one thousand two hundred dollars and two point five million dollars",
    "$5-$10, or 20 €": "five to ten dollars, or twenty euros",
    "In 2020 £5 was a lot": "In twenty twenty five pounds was a lot",
    "$20/month, $10k, $5-10 million": "twenty dollars per month, ten thousand dollars, five to ten million dollars",
    "$1.25 Billion, £2.25 bn": "one point two five billion dollars, two point two five billion pounds",
    "24/7, 1 1/2 cups, 20 m², 6'2\"": "twenty four seven, one and one half cups, twenty square meters, six foot two",
    "Call 555-1234.": "Call five five five, one two three four.",
    "In 1905 prices rose for 1001 nights.": "In nineteen oh five prices rose for one thousand and one nights.",
    "The 7 October vote, see Fig. 3": "The seventh of October vote, see Figure three",
    "500-1000 people": "five hundred to one thousand people",
    "from 1990 onwards, March 2020 prices": "from nineteen ninety onwards, March twenty twenty prices",
    "At 9 a.m. Monday": "At nine AM Monday",
    "9/11, the 100m, A4": "9/11, the 100m, A4",
    "Come at 10:00, or 7:05 p.m. today.": "Come at ten o'clock, or seven o five PM today.",
    "At 9 a.m. We met.": "At nine AM. We met.",
    "It is 21°C, not −3 °F.": "It is twenty one degrees Celsius, not negative three degrees Fahrenheit.",
    "5 km at 60 km/h, 2 m, 50%": "five kilometers at sixty kilometers per hour, two meters, fifty percent",
    "March 3, 2021, or 1 Jan. 1984": "March third, twenty twenty one, or the first of January nineteen eighty four",
    "the 1990s, 1914-1918": "the nineteen nineties, nineteen fourteen to nineteen eighteen",
    "Up to 5 may come, 2 in a row.": "Up to five may come, two in a row.",
    'Gov. Li said "No. 5" — café 2…': 'Governor Li said "number five" — café two…',
    "He said no. Sat. is [[ma1]]'s.": "He said no. Sat. is [[ma1]]'s.",
    "PART II IS UP TO US": "part II is up to us",
}


@pytest.mark.parametrize(("written", "spoken"), ENGLISH.items())
def test_english(written, spoken):
    assert normalise(written, "en-us", for_phonemes=True) == spoken


def test_chinese_numbers():
    assert normalise("气温21°C。", "cmn", for_phonemes=True) == "气温二十一摄氏度。"


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("你好嗎？", "yue"),
        ("안녕？", "ko"),
        ("Είσαι καλά;", "el"),
        ("Ինչպե՞ս ես։", "hy"),
        ("خوبی؟", "fa"),
        ("ደህና ነህ፧", "am"),
    ],
)
def test_any_scripts_question_mark_is_a_question(text, language):
    assert phonemise(normalise(text, language, for_phonemes=True), language).endswith("?")


@pytest.mark.parametrize("marked", ["тв+орог", "тв'орог", "тво'рог", "твОрог", "тво\u0300рог", "тв\u00f3рог"])
def test_any_usual_stress_mark_is_followed(marked):
    read = phonemise(normalise(marked, "ru", for_phonemes=True), "ru")
    assert read == phonemise("тво\u0301рог", "ru") != phonemise("творо\u0301г", "ru")


@pytest.mark.parametrize(
    ("text", "language"), [("МГУ и ВКонтакте, д'Артаньян + я", "ru"), ("м'ясо", "uk"), ("KIRMIZI IŞIK YANDI", "tr")]
)
def test_what_needs_no_rewriting_stays(text, language):
    assert normalise(text, language, for_phonemes=True) == text


@pytest.mark.parametrize(
    ("symbols", "language", "reason"),
    [
        ("espeak", "de", "would misread 10:00 (a time)"),
        ("characters", "de", "digits (10:00)"),
        ("characters", "en", ""),
    ],
)
def test_a_clip_that_would_be_misread_is_left_out(tmp_path, capsys, symbols, language, reason):
    clips = write_voices(tmp_path, 2, seconds=(3, 3))
    (clips / "metadata.csv").write_text("0|Um 10:00.\n1|Um zehn.\n", encoding="utf-8")
    main(["check", f"{clips},language={language}", "--recipe", "vits", f"text.symbols={symbols}", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [reason in each["reason"] for each in report["skipped"]] == [True] * bool(reason)
    assert reason or report["items"][0]["symbols"] == "um ten o'clock."
