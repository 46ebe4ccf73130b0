"""A run that began in checkpoint format version 1 finds its speakers and its validation clips again."""

from dataclasses import replace

import pytest

from helpers import TINY_VOICE
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import write_pieces
from tenuto.data.synthetic import babble
from tenuto.runtime.messages import TenutoError
from tenuto.training.dataset import load_data

LIBRITTS = ["19/198/19_198_0", "19/198/19_198_1", "198/209/198_209_0", "198/209/198_209_1"]
NESTED = ["anna/wavs/0", "anna/wavs/1", "ben/wavs/0", "ben/wavs/1"]


def write(folder, names):
    for seed, name in enumerate(names):
        write_pieces(folder / f"{name}.wav", [babble(seed, 0.5, 8000)], 8000)
        (folder / f"{name}.txt").write_text("Hello.", encoding="utf-8")


def resume(source, held_out, speakers):
    config = load_recipe(TINY_VOICE, [])
    vocabulary = replace(load_data(config, [source], None, None).vocabulary, speakers=speakers)
    return load_data(config, [source], None, None, [held_out], vocabulary, resuming=True).split


@pytest.mark.parametrize(
    ("names", "option", "speakers", "is_old"),
    [
        (LIBRITTS, "", ["", "", ""], True),
        (LIBRITTS, ",speaker=FOLDER", ["198", "209", "209"], True),
        (LIBRITTS, ",speaker=FOLDER", ["19", "198", "198"], False),
        (NESTED, ",speaker=FOLDER", ["wavs", "wavs", "wavs"], True),
        (NESTED, ",speaker=FOLDER", ["anna", "ben", "ben"], False),
    ],
)
def test_a_run_keeps_its_speakers(tmp_path, capsys, names, option, speakers, is_old):
    write(tmp_path, names)
    split = resume(f"{tmp_path}{option}", f"{names[0]}.wav", sorted(set(speakers)))
    assert [clip.speaker for clip in split.training] == speakers
    assert ("keeps the speakers" in capsys.readouterr().out) == is_old


def test_speakers_from_a_list_are_still_refused(voices):
    with pytest.raises(TenutoError, match="no place for their speakers 'anna'"):
        resume(voices, "wavs/0.wav", [""])


def test_a_list_in_a_subfolder_does_not_rename_its_clips(tmp_path):
    write(tmp_path, NESTED)
    (tmp_path / "ben/metadata.csv").write_text("0|Hello.\n1|Hello.", encoding="utf-8")
    assert resume(tmp_path, "ben/wavs/1.wav", [""]).held_out == ["ben/wavs/1.wav"]
