"""Published corpora as they unpack, the columns of lists without a header, and text encodings."""

import json
import unicodedata

import pytest

from tenuto.data.audio import write_pieces
from tenuto.data.clips.sources import Source, find_clips, has_transcripts
from tenuto.data.synthetic import babble
from tenuto.runtime.messages import TenutoError

TEXTS = ["It was four in the morning.", "Nobody came to the door.", "It rained all day.", "We left before dark."]
PROMPTS = ["turn on the light", "what time is it"] * 2
SPEAKERS, NOBODY = ["anna", "anna", "ben", "ben"], [""] * 4
SECONDS = [0.61, 1.87, 1.05, 0.8]


def rows(pattern, texts=TEXTS):
    cells = zip("abcd", texts, SPEAKERS, SECONDS, strict=True)
    return [
        pattern.format(n=n, t=t, raw=t.replace("four", "4"), who=who, s=s, ms=round(1000 * s), r=round(s))
        for n, t, who, s in cells
    ]


def write(folder, files):
    """A number stands for a recording of that many seconds, and a list for its lines."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, float):
            write_pieces(folder / name, [babble(0, content, 8000)], 8000)
        else:
            (folder / name).write_text(content if isinstance(content, str) else "\n".join(content), encoding="utf-8")
    return folder


def recordings(pattern="wavs/{n}.wav"):
    return dict(zip(rows(pattern), SECONDS, strict=True))


def read(source):
    entries = list(find_clips(Source.parse(source), "text"))
    assert all(entry.path.is_file() and not entry.problem for entry in entries), entries
    return [entry.text for entry in entries], [entry.speaker for entry in entries]


@pytest.mark.parametrize(
    ("pattern", "texts", "speakers"),
    [
        ("{n}|{t}|{s}", TEXTS, NOBODY),
        ("{n}\t{s}\t{t}", TEXTS, NOBODY),
        ("{n}|{t}|{ms}", TEXTS, NOBODY),
        ("{n}|{r}|{t}", TEXTS, NOBODY),
        ("{n}|{raw}|{t}|{s}", TEXTS, NOBODY),
        ("{n}||{t}", TEXTS, NOBODY),
        ("{n}|mels/{n}.npy|{t}", TEXTS, NOBODY),
        ("{n}|{who}|{t}|{s}", TEXTS, SPEAKERS),
        ("{n}|{who}|{raw}|{t}", TEXTS, SPEAKERS),
        ("{n}|{raw}|{t}|{who}", TEXTS, SPEAKERS),
        ("{n}|{t}|{who}|en", TEXTS, SPEAKERS),
        ("{n}|{t}|{who}", PROMPTS, SPEAKERS),
        ("{n}|{who}|{t}", PROMPTS, SPEAKERS),
        ("{n}|texts/{n}.txt|{who}", TEXTS, SPEAKERS),
    ],
)
def test_columns_without_a_header(tmp_path, pattern, texts, speakers):
    transcripts = dict(zip(rows("texts/{n}.txt"), texts, strict=True))
    assert read(write(tmp_path, {"metadata.csv": rows(pattern, texts), **recordings(), **transcripts})) == (
        texts,
        speakers,
    )


@pytest.mark.parametrize("missing", ["|", ""])
def test_a_speaker_that_some_lines_lack_enters_no_text(tmp_path, missing):
    lines = rows("{n}|{t}|{who}")[:2] + rows("{n}|{t}" + missing)[2:]
    assert read(write(tmp_path, {"metadata.csv": lines, **recordings()})) == (TEXTS, ["anna", "anna", "", ""])


def test_times_without_a_header_are_ambiguous_and_a_duration_is_no_text(tmp_path):
    write(tmp_path, {"times.txt": rows("{n}|0.1|{s}|{t}"), "lengths.txt": rows("{n}|{s}"), **recordings()})
    with pytest.raises(TenutoError, match=r"times\.txt:1: .* header .* start, end"):
        read(tmp_path / "times.txt")
    assert not has_transcripts(Source(tmp_path / "lengths.txt"))


@pytest.mark.parametrize("delimiter", ",;|\t")
def test_a_quoted_text_may_have_line_breaks(tmp_path, delimiter):
    lines = ["file~text", 'a~"Nobody came,\n# so ""we"" waited\nhere."', 'b~"An open quote', 'c~closed later."']
    texts, _ = read(write(tmp_path, {"metadata.csv": "\n".join(lines).replace("~", delimiter), **recordings()}))
    assert (texts[0], len(texts)) == ('Nobody came, # so "we" waited here.', 3)


def sidecars(pattern):
    return dict(zip(rows(pattern), TEXTS, strict=True))


KOREAN = ["그는 괜찮은 척했다.", "오늘은 날씨가 좋다.", "용돈을 아껴 써라.", "그 애 전화번호 알아?"]
KSS = [
    f"1/{n}.wav|{t}|{t}|{unicodedata.normalize('NFD', t)}|3.5|{e}"
    for n, t, e in zip("abcd", KOREAN, TEXTS, strict=True)
]
OBJECTS = rows('{{"audio_path": "wavs/{n}.wav", "speaker": "{who}", "speaker_id": 0, "duration": {s}, "text": "{t}"}}')
CORPORA = {
    "vctk": (
        recordings("wav48/{who}/{n}_mic1.flac")
        | recordings("wav48/{who}/{n}_mic2.flac")
        | sidecars("txt/{who}/{n}.txt"),
        (TEXTS, SPEAKERS),
    ),
    "libritts": (
        recordings("dev/19/198/19_198_{n}.wav") | sidecars("dev/19/198/19_198_{n}.normalized.txt"),
        (TEXTS, ["19"] * 4),
    ),
    "librispeech": (
        recordings("19/198/19-198-{n}.flac") | {"19/198/19-198.trans.txt": rows("19-198-{n} {t}")},
        (TEXTS, ["19"] * 4),
    ),
    "css10": (
        recordings("book/{n}.wav") | {"transcript.txt": rows("book/{n}.wav|雨が降る。|{t}|{s}")},
        (TEXTS, NOBODY),
    ),
    "kss": (recordings("kss/1/{n}.wav") | {"transcript.v.1.4.txt": KSS}, (KOREAN, NOBODY)),
    "piper": (recordings() | {"dataset.jsonl": OBJECTS, "config.json": "{}"}, (TEXTS, SPEAKERS)),
    "json array": (recordings() | {"metadata.json": f"[{','.join(OBJECTS)}]"}, (TEXTS, SPEAKERS)),
    "a manifest of something else": (
        recordings() | sidecars("wavs/{n}.lab") | {"manifest.json": json.dumps({"version": 2}, indent=1)},
        (TEXTS, NOBODY),
    ),
}


@pytest.mark.parametrize("name", CORPORA)
def test_published_corpora(tmp_path, name):
    files, expected = CORPORA[name]
    assert read(write(tmp_path, files)) == expected


def test_a_folder_for_each_speaker(tmp_path, capsys):
    write(tmp_path, {**recordings("{who}/wavs/{n}.wav"), "anna/metadata.csv": rows("{n}|{t}")[:2]})
    write(tmp_path, dict(list(sidecars("{who}/wavs/{n}.txt").items())[2:]))
    assert read(tmp_path) == (TEXTS, NOBODY)
    assert "speaker=FOLDER" in capsys.readouterr().out
    assert read(f"{tmp_path},speaker=FOLDER") == (TEXTS, SPEAKERS)


def saved(folder, texts, encoding):
    write(folder, recordings())
    (folder / "metadata.csv").write_bytes("\r\n".join(rows("{n}|{t}", texts)).encode(encoding))
    return folder


SPANISH = ["¿Qué pasó mañana?", "¡Sí!", "¿Él?", "El niño está aquí."]
RUSSIAN = ["Чайник закипел.", "Никто не пришёл.", "Весь день шёл дождь.", "Мы ушли засветло."]


@pytest.mark.parametrize(("texts", "encoding"), [(SPANISH, "utf-8"), (RUSSIAN, "utf-16")])
def test_unicode_is_read_without_a_word(tmp_path, capsys, texts, encoding):
    assert read(saved(tmp_path, texts, encoding))[0] == texts
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("texts", "encoding"), [(SPANISH, "cp1252"), (RUSSIAN, "cp1251"), (RUSSIAN, "koi8-r")])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, texts, encoding):
    with pytest.raises(TenutoError, match=r"metadata\.csv:1: the byte .* is not utf-8.*PATH,encoding="):
        read(saved(tmp_path, texts, encoding))
    assert read(f"{tmp_path},encoding={encoding}")[0] == texts


def test_a_named_encoding_is_followed_and_a_bad_byte_is_reported_by_line(tmp_path, capsys):
    polish = ["One.", "Two.", "Zażółć gęślą jaźń.", "Dzień dobry."]
    assert read(f"{saved(tmp_path, polish, 'cp1250')},encoding=cp1250")[0] == polish
    assert not capsys.readouterr().err
    with pytest.raises(TenutoError, match=r"metadata\.csv:3: the byte 0xBF"):
        read(f"{tmp_path},encoding=utf-8")
    with pytest.raises(TenutoError, match="unknown encoding"):
        read(f"{tmp_path},encoding=base64")


@pytest.mark.parametrize("joint", ["\n", ""])
def test_lists_that_were_joined_end_to_end(tmp_path, joint):
    parts = ["\ufeffaudio|text\n" + "\n".join(part) for part in (rows("{n}|{t}")[:2], rows("{n}|{t}")[2:])]
    assert read(write(tmp_path, {"metadata.csv": joint.join(parts), **recordings()}))[0] == TEXTS
