"""Clips that are spans of a long recording, in every form that can describe them."""

import json
import re

import numpy as np
import pytest
import soundfile

from helpers import TINY_VOICE, scan, tiny
from tenuto.cli.check import check
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import Span, probe, read_crop, read_pieces, read_whole
from tenuto.data.synthetic import babble
from tenuto.training.dataset import load_data

RATE = 8000
CLIPS = [(0.5, 2.5, "The kettle began."), (3.25, 6.25, "Nobody came & went."), (7.0, 11.5, "It rained, all day.")]
SRT = """1
00:00:00,500 --> 00:00:02,500
<i>The kettle</i>
began.

2
00:00:03,250 --> 00:00:06,250
{\\an8}Nobody came & went.
3
00:00:07,000 --> 00:00:11,500
It rained, all day.
"""
VTT = """WEBVTT

NOTE made by a tool

intro
00:00.500 --> 00:02.500 align:start
The kettle began.

00:03.250 --> 00:06.250
Nobody came &amp; went.

NOTE 3

00:00:07.000 --> 00:00:11.500
It rained, all day.
"""
YOUTUBE = """WEBVTT

00:00:00.500 --> 00:00:02.500
\x20
The<00:00:01.000><c> kettle began.</c>

00:00:02.500 --> 00:00:02.510
The kettle began.
\x20

00:00:03.250 --> 00:00:06.250
The kettle began.
Nobody came &amp; went.

00:00:07.000 --> 00:00:11.500
Nobody came &amp; went.
It rained, all day.
"""


def lines(pattern, header=""):
    rows = (pattern.format(s=s, e=e, d=e - s, t=t, n=n, ms=1000 * s, me=1000 * e) for n, (s, e, t) in enumerate(CLIPS))
    return header + "\n".join(rows) + "\n"


NEMO = lines('{{"audio_filepath": "talk.wav", "offset": {s}, "duration": {d}, "text": "{t}"}}')
FORMS = {  # the files, and which of them is given as the source
    "srt": ({"talk.srt": SRT, "talk.txt": "All of the text."}, "."),
    "srt as the source": ({"talk.en.srt": SRT, "talk.de.srt": "1"}, "talk.en.srt"),
    "vtt": ({"talk.en-US.vtt": VTT}, "talk.wav"),
    "youtube": ({"talk.en.vtt": YOUTUBE}, "."),
    "youtube as srt": ({"talk.zh-Hans-en.srt": re.sub("<[^>]*>", "", YOUTUBE).removeprefix("WEBVTT")}, "."),
    "srt with breaks": ({"talk.srt": SRT.replace("</i>\n", "</i><br>").replace("came &", "came\\N&")}, "."),
    "srt with sounds": ({"talk.srt": SRT.replace("It rained,", ">> [Music] It rained, (coughs)")}, "."),
    "vtt with ruby": ({"talk.vtt": VTT.replace("kettle", "<ruby>kettle<rp>(</rp><rt>ketl</rt></ruby>")}, "."),
    "audacity": ({"talk.txt": lines("{s:f}\t{e:f}\t{t}\n\\\t100.0\t900.0")}, "."),
    "audacity through a spreadsheet": ({"talk.txt": lines('"{s:f}";"{e:f}";"{t}"', "# My labels\n")}, "."),
    "audacity as the source": ({"talk_labels.txt": lines("{s:f}\t{e:f}\t{t}")}, "talk_labels.txt"),
    "audacity with exponents": ({"talk.txt": lines("{s:e}\t{e:e}\t{t}")}, "."),
    "audacity with bare exponents": ({"talk.txt": lines("{ms:.0f}E-003\t{me:.0f}e-3\t{t}")}, "talk.txt"),
    "nemo": ({"train_manifest.json": NEMO}, "."),
    "json array": ({"a.json": json.dumps(list(map(json.loads, NEMO.splitlines())), indent=1)}, "a.json"),
    "start and end": ({"metadata.csv": lines("talk|{s}|{e}|{d}|{t}", "audio|Start (s)|end_time|duration|text\n")}, "."),
    "milliseconds": ({"a.tsv": lines("talk\t{ms:.0f}\t{me:.0f}\t{t}", "file\tstart_ms\tend_ms\ttext\n")}, "a.tsv"),
    "clock times": ({"a.csv": lines("talk;0:{s:06.3f};0:00:{e:06.3f};{t}", "file;begin;stop;text\n")}, "a.csv"),
    "kaldi": (
        {
            "data/train/wav.scp": "rec talk.wav\n",
            "data/train/segments": lines("u{n} rec {s} {e}"),
            "data/train/text": lines("u{n} {t}"),
        },
        "data/train",
    ),
}


@pytest.fixture
def talk(tmp_path):
    soundfile.write(tmp_path / "talk.wav", wave := babble(0, 12, RATE), RATE, "FLOAT")
    return wave


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_spans_to_voices_and_vocoders(tmp_path, talk, form):
    files, source = FORMS[form]
    write(tmp_path, files)
    report = check([tmp_path / source], None, [])
    assert [(item["start"], item["start"] + item["seconds"], item["text"]) for item in report["items"]] == CLIPS
    assert report["skipped"] == []
    for clip, (start, end, _) in zip(scan([tmp_path / source]), CLIPS, strict=True):
        expected = talk[int(start * RATE) : int(end * RATE)]
        np.testing.assert_array_equal(np.concatenate(list(clip.read_pieces(RATE))), expected)


def test_bad_spans_are_reported_by_line(tmp_path, talk):
    times = ["1|2", "5|4", "x|3", "8000|16000", "1|2", "11|12.3", "10|", "|3"]
    write(tmp_path, {"a.csv": "audio|start|end|text\n" + "".join(f"talk|{each}|Words.\n" for each in times)})
    report = check([tmp_path / "a.csv"], None, [])
    assert [(item["start"], item["seconds"]) for item in report["items"]] == [(1, 1), (11, 1), (10, 2)]
    reasons = {3: "ends at 4", 4: "'x' is not a time", 5: "must be in seconds", 6: "already named", 9: "no start"}
    assert [each["line"] for each in report["skipped"]] == list(reasons)
    assert all(reasons[each["line"]] in each["reason"] for each in report["skipped"])


def test_a_duration_alone_is_a_span_only_in_a_manifest_with_offsets(tmp_path, talk):
    first = '{"audio_filepath": "talk.wav", "duration": 0.4}\n'
    write(tmp_path, {"alone.json": first, "mixed.json": first + NEMO})
    assert [scan([tmp_path / name])[0].seconds for name in ("alone.json", "mixed.json")] == [12, 0.4]


def test_a_cue_with_broken_times_enters_no_other_text(tmp_path, talk):
    write(tmp_path, {"talk.srt": SRT.replace("00:00:03,250 --> ", "00:00:03,250 ").replace("went.\n", "went.\n\n")})
    report = check([tmp_path], None, [])
    assert [item["text"] for item in report["items"]] == [CLIPS[0][2], CLIPS[2][2]]
    assert [each["line"] for each in report["skipped"]] == [6]


def test_a_command_in_wav_scp_is_not_run(tmp_path, talk):
    write(tmp_path, {"wav.scp": f"a talk.wav\nb touch {tmp_path}/ran |\n", "text": "a Yes.\nb No.", "utt2spk": "a x\n"})
    report = check([tmp_path], None, [])
    assert [(item["text"], item["speaker"]) for item in report["items"]] == [("Yes.", "x")]
    assert "command" in report["skipped"][0]["reason"]
    assert not (tmp_path / "ran").exists()


def test_batches_hold_only_the_training_spans(tmp_path):
    """Each second has its own constant level, which tells where a sample came from."""
    soundfile.write(tmp_path / "talk.wav", np.repeat(np.arange(1, 9) / 16, RATE), RATE)
    rows = {"train.csv": (1, 3, 5), "val.csv": (5, 7)}
    for name, starts in rows.items():
        write(tmp_path, {name: "audio|start|end|text\n" + "".join(f"talk|{s}|{s + 1}|Hi.\n" for s in starts)})
    for config in (tiny(), load_recipe(TINY_VOICE, [])):
        data = load_data(config, [tmp_path / "train.csv"], tmp_path / "val.csv", None, edits_takes=False)
        arrays = next(data.loader.batches(0, 0, 0)).arrays
        samples = np.concatenate([group.audio.ravel() for group in arrays]) if config.is_voice else arrays
        assert set(np.unique(16 * samples)) - {0} == {2, 4}


@pytest.mark.parametrize("seed", range(20))
def test_spans_and_crops_equal_the_same_samples_of_the_whole_file(tmp_path, capfd, seed):
    draw = np.random.default_rng(seed)
    formats = [("wav", "PCM_24"), ("flac", None), ("mp3", None), ("ogg", "VORBIS"), ("ogg", "OPUS")]
    suffix, subtype = formats[seed % len(formats)]
    rate = int(draw.choice([8000, 16000, 48000] if subtype == "OPUS" else [8000, 22050, 44100]))
    wave = np.resize(babble(seed, 1, rate), int(draw.uniform(0.3, 5) * rate))
    wave = wave[:, None] + draw.normal(0, 0.01, (len(wave), draw.integers(1, 3)))
    soundfile.write(path := tmp_path / f"a.{suffix}", wave, rate, subtype)
    rate = probe(path)[1]  # Opus is always decoded at 48 kHz
    whole = read_whole(path, rate)
    for start in [*draw.integers(0, len(whole) - 600, 8).tolist(), len(whole) - 600]:
        span = Span(start, int(draw.integers(start + 600, len(whole) + 1)))
        expected, position = whole[span.start : span.end], draw.random()
        crop = expected[int(position * (len(expected) - 511)) :][:512]
        np.testing.assert_allclose(read_whole(path, rate, span=span), expected)
        np.testing.assert_allclose(np.concatenate(list(read_pieces(path, rate, span))), expected)
        np.testing.assert_allclose(read_crop(path, rate, 512, position, span=span), crop)
        np.testing.assert_allclose(read_crop(path, rate, 512, 0, start), whole[start : start + 512])
    soundfile.write(cut := tmp_path / "cut.wav", whole[100:2000], rate, "FLOAT")  # resampled, it is like a file
    np.testing.assert_allclose(
        read_crop(path, 24000, 512, 0.5, span=Span(100, 2000)), read_crop(cut, 24000, 512, 0.5), atol=1e-6
    )
    assert capfd.readouterr().err == ""


def test_cues_without_one_speakers_words_are_named(tmp_path, talk, capsys):
    texts = ["[Music]", "Yes. >> No.", "From\n10:30 -> 11:00 (laughs)", "<v " * 30_000]
    cues = (f"00:0{index}.000 --> 00:0{index + 1}.000\n{text}\n\n" for index, text in enumerate(texts))
    write(tmp_path, {"talk.vtt": "".join(cues)})
    report = check([tmp_path], "vocoder_quick", [])
    assert [item["text"][:20] for item in report["items"]] == ["From 10:30 -> 11:00", texts[-1][:20]]
    reasons = ["the cue has no speech, only [Music]", "the cue has several speakers"]
    assert [each["reason"] for each in report["skipped"]] == reasons
    assert "took [Music], (laughs) out of the texts" in capsys.readouterr().err


def test_a_channel_in_kaldis_segments_is_read_alone(tmp_path, talk):
    soundfile.write(tmp_path / "talk.wav", np.stack([talk, -talk[::-1]], 1), RATE, "FLOAT")
    write(tmp_path, {"wav.scp": "rec talk.wav\n", "segments": "a rec 1 2 0\nb rec 1 2 B\nc rec 1 2 2\nd rec 1 2 x\n"})
    left, right = (clip.read_start(RATE, 9) for clip in scan([tmp_path]))
    np.testing.assert_array_equal([left, right], [talk[RATE : 2 * RATE], -talk[::-1][RATE : 2 * RATE]])
    assert ["channel" in each["reason"] for each in check([tmp_path], None, [])["skipped"]] == [True, True]


def captioned(folder, cues, newline="\n"):
    """The start, end, speaker and text of each clip that cues of (start, end, text) give, and what is left out."""
    srt = "".join(f"1\n00:00:{start:06.3f} --> 00:00:{end:06.3f}\n{text}\n\n" for start, end, text in cues)
    (folder / "talk.srt").write_bytes(srt.replace("\n", newline).encode())
    report = check([folder], "vocoder_quick", [])
    clips = [
        (item["start"], item["start"] + item["seconds"], item["speaker"], item["text"]) for item in report["items"]
    ]
    return clips, [each["reason"] for each in report["skipped"]]


@pytest.mark.parametrize("newline", ["\n", "\r\r\n"])
def test_cues_that_linger_end_where_the_next_begins(tmp_path, talk, newline):
    clips, _ = captioned(tmp_path, [(0, 4, "one"), (2, 6, "two"), (4, 8, "three"), (6, 10, "four")], newline)
    assert clips == [(0, 2, None, "one"), (2, 4, None, "two"), (4, 6, None, "three"), (6, 10, None, "four")]


def test_cues_that_are_spoken_at_once_are_left_out(tmp_path, talk):
    clips, reasons = captioned(
        tmp_path, [(0, 3, "a"), (2, 4, "b"), (5, 6.1, "c"), (6, 7, "d"), (8, 9, "e"), (9, 10, "f")]
    )
    assert [clip[:2] for clip in clips] == [(5, 6), (6, 7), (8, 9), (9, 10)]
    assert reasons == ["the cue overlaps another by 1.0 s"] * 2


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Anna Smith: Yes.", "ben: No: never.", "And so on.", "李明：好。"], ["Anna Smith", "ben", "ben", "李明"]),  # noqa: RUF001
        (["ANNA: Yes.", "No: never.", "And so on.", "好。"], ["ANNA"] * 4),
    ],
)
def test_a_name_before_a_colon_is_the_speaker(tmp_path, talk, texts, expected):
    texts = [*texts, "BEN: Well." if texts[0] == "ANNA: Yes." else "Anna Smith: Well."]
    clips, _ = captioned(tmp_path, [(index, index + 1, text) for index, text in enumerate(texts)])
    assert [clip[2:] for clip in clips[:4]] == list(
        zip(expected, ["Yes.", "No: never.", "And so on.", "好。"], strict=True)
    )


def test_a_cue_within_any_earlier_one_is_left_out(tmp_path, talk):
    clips, _ = captioned(tmp_path, [(0, 7, "a"), (2, 3, "b"), (5, 6, "c"), (7, 8, "d"), (9, 10, "e")])
    assert [clip[3] for clip in clips] == ["d", "e"]


def test_a_name_does_not_hold_beyond_a_change_of_speaker(tmp_path, talk):
    texts = ["ANNA: One.", "ANNA: Two.\nBEN: Three.", "Four.", "BEN: Five.", "Six.", ">> Seven."]
    clips, _ = captioned(tmp_path, [(index, index + 1, text) for index, text in enumerate(texts)])
    assert [clip[2:] for clip in clips] == [("ANNA", "One."), ("BEN", "Five."), ("BEN", "Six.")]


def test_dashes_and_sounds_in_any_scripts_brackets_are_no_text(tmp_path, talk):
    texts = ["- Yes?\n- No.", "Yes?\n\u2013No.", "- Yes? - No.", "- Well - maybe.", "（笑）「はい」【音楽】", "-5 now"]  # noqa: RUF001
    clips, reasons = captioned(tmp_path, [(index, index + 1, text) for index, text in enumerate(texts)])
    assert [clip[3] for clip in clips] == ["Well - maybe.", "「はい」", "-5 now"]
    assert reasons == ["the cue has several speakers"] * 3


def test_one_word_in_capitals_is_no_speaker_and_an_unnamed_opening_is_left_out(tmp_path, talk):
    def read(*texts):
        return captioned(tmp_path, [(index, index + 1, text) for index, text in enumerate(texts)])

    assert read("Hello.", "OK: go.", "Yes.")[0][1][2:] == (None, "OK: go.")
    clips, [reason] = read("Hello.", "ANNA: Go.", "BEN: Yes.", "No.", "Well.")
    assert [clip[2] for clip in clips] == ["ANNA", "BEN", "BEN", "BEN"]
    assert "names no speaker" in reason
