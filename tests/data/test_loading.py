"""Decoding audio, scanning a corpus, splitting it, and loading a vocoder's batches."""

from collections import Counter
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import soundfile

from helpers import python, scan, whether_a_name_is_interned
from tenuto.data.audio import probe, read_crop, read_pieces, write_pieces
from tenuto.data.batches.crops import Crop, CropLoader, read_crops
from tenuto.data.batches.loader import load_batches
from tenuto.data.clips.corpus import MAX_HELD_OUT, Clip, Corpus, choose_held_out
from tenuto.data.clips.scanning import load_split, recordings
from tenuto.runtime.messages import TenutoError


def chord(sample_rate, seconds=4.0, start=0.0):
    time = start + np.arange(round(sample_rate * seconds)) / sample_rate
    return 0.3 * np.sin(2 * np.pi * (220 * time + 9 * time**2)) + 0.2 * np.sin(2 * np.pi * 331 * time)


def index(count, seconds=1):
    return Corpus(Clip(Path(f"/{number}.wav"), f"{number}.wav", 8000 * seconds, 8000) for number in range(count))


def names(corpus):
    return [clip.path.name for clip in corpus]


@pytest.mark.parametrize(
    ("name", "subtype", "sample_rate", "channels", "tolerance"),
    [
        ("a.wav", "PCM_16", 22050, 1, 1e-4),
        ("a.WAV", "PCM_U8", 22050, 2, 1e-2),
        ("a.wav", "PCM_24", 44100, 2, 0.02),
        ("a.wav", "PCM_32", 8000, 1, 0.08),
        ("a.wav", "FLOAT", 96000, 6, 0.02),
        ("a.flac", "PCM_16", 48000, 1, 0.02),
        ("a.mp3", None, 44100, 2, 0.03),
        ("a.mp3", None, 22050, 1, 0.03),
        ("a.ogg", "VORBIS", 32000, 1, 0.04),
    ],
)
def test_every_format_gives_the_same_waveform(tmp_path, capfd, name, subtype, sample_rate, channels, tolerance):
    """A resampled crop may start a fraction of a sample early or late, so those cases have wider tolerances."""
    path = tmp_path / name
    soundfile.write(path, np.tile(chord(sample_rate)[:, None], channels), sample_rate, subtype)
    whole = np.concatenate(list(read_pieces(path, 22050)))
    assert len(whole) == 4 * 22050
    np.testing.assert_allclose(whole[1000:-1000], chord(22050)[1000:-1000], atol=tolerance)
    for position in (0.1, 0.37, 0.9):
        start = int(position * (4 * sample_rate - np.ceil(4096 * sample_rate / 22050) + 1)) / sample_rate
        expected = chord(22050, 4096 / 22050, start)
        np.testing.assert_allclose(read_crop(path, 22050, 4096, position), expected, atol=tolerance)
    assert read_crop(path, 22050, 4096, 0.999999).shape == (4096,)
    assert capfd.readouterr().err == ""


def test_an_mp3_that_states_no_length_gives_whole_crops(tmp_path):
    path = tmp_path / "a.mp3"
    soundfile.write(path, chord(22050, 9), 22050, compression_level=0.98, bitrate_mode="CONSTANT")
    assert probe(path)[0] == scan([path])[0].samples == sum(map(len, read_pieces(path, 22050)))
    assert np.abs(read_crop(path, 22050, 4096, 0.99999)[2000:]).max() > 0.1


def test_only_the_crop_is_read(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "long.flac", chord(44100, 60), 44100)
    counts, read = [], soundfile.SoundFile.read
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda *a, **k: counts.append(a[1]) or read(*a, **k))
    read_crop(tmp_path / "long.flac", 22050, 8192, 0.5)
    assert 2 * 8192 <= sum(counts) <= 2.2 * 8192


def test_a_short_clip_gets_trailing_zeros(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(100, 0.5), 8000)
    assert read_crop(tmp_path / "a.wav", 8000, 512, 0.9).tolist() == [0.5] * 100 + [0] * 412


def test_the_writer_limits_and_does_not_wrap(tmp_path):
    assert write_pieces(tmp_path / "a.wav", [np.float32([1, 1.5]), np.float32([-3, 0.25])], 8000) == (4, 3)
    np.testing.assert_allclose(soundfile.read(tmp_path / "a.wav")[0], [1 / 3, 0.5, -1, 0.25 / 3], atol=0.02)


def test_skipped_files_are_reported_once(corpus, capsys):
    (corpus / "empty.wav").touch()
    (corpus / "._babble_000.wav").write_bytes(b"\0\5\26\7" * 100)
    (corpus / "talk.m4a").write_bytes(b"....")
    soundfile.write(corpus / "header.wav", np.zeros(0), 8000)
    (corpus / "loop").symlink_to(corpus)
    assert len(scan([corpus, corpus / "babble_003.wav"])) == 11
    printed = capsys.readouterr().err
    for name in ("empty.wav", "._babble_000.wav", "talk.m4a", "header.wav", "babble_003.wav"):
        assert printed.count(name) == 1


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("wavs/a.wav\nwavs/b, é.wav\n", "utf-8"),
        ("wavs\\a.wav\r\n\r\n  wavs\\b, é.wav  \r\n", "utf-8-sig"),
        ('# mine\n"wavs/a.wav",1\n,\n"wavs/b, é.wav",2', "utf-16"),
        ('a|"An open quote|x\nb, é|Text, more|y\n', "utf-16-le"),
        ("{root}/wavs/a.wav\t3.1\n{root}/wavs/b, é.wav\t2.0\n", "utf-8"),
    ],
)
def test_lists_in_various_encodings_and_styles(tmp_path, capsys, text, encoding):
    (tmp_path / "wavs").mkdir()
    for name in ("a.wav", "b, é.wav", "unlisted.wav"):
        soundfile.write(tmp_path / "wavs" / name, chord(8000, 0.1), 8000)
    (tmp_path / "list.txt").write_bytes(text.format(root=tmp_path).encode(encoding))
    assert [clip.name for clip in scan([tmp_path / "list.txt"])] == ["wavs/a.wav", "wavs/b, é.wav"]
    assert not capsys.readouterr().err


def test_a_list_names_the_line_of_each_problem(corpus, capsys):
    (corpus / "list.txt").write_text("babble_001.wav\nabsent.wav\n\nbabble_001.wav\n", encoding="utf-8")
    assert names(scan([corpus / "list.txt"])) == ["babble_001.wav"]
    absent, doubled = capsys.readouterr().err.splitlines()
    assert "list.txt:2: " in absent
    assert "absent.wav: there is no such file" in absent
    assert "list.txt:4: " in doubled


def test_nothing_usable_is_one_error(tmp_path, capsys):
    (tmp_path / "a.wav").touch()
    with pytest.raises(TenutoError, match=r"no usable .*a\.wav"):
        scan([tmp_path])
    assert capsys.readouterr().err == ""


def test_added_files_move_no_clip_across_the_split():
    few, many = choose_held_out(index(200), 0.05), choose_held_out(index(1000), 0.05)
    assert few == many & set(names(index(200)))
    assert 30 < len(many) < 70


@pytest.mark.parametrize("counts", [range(2, 40), (1000, 3000, 5000)])
def test_added_files_move_no_training_clip_in_tiny_or_large_corpora(counts):
    trained = set()
    for count in counts:
        held_out = choose_held_out(index(count), 0.05)
        assert 1 <= len(held_out) <= min(MAX_HELD_OUT, count - 1)
        assert not held_out & trained
        trained |= set(names(index(count))) - held_out


def speakers(**counts):
    paths = (Path(f"/{speaker}/{speaker}_{number}.wav") for speaker, count in counts.items() for number in range(count))
    return Corpus(Clip(path, path.name, 8000, 8000) for path in paths)


def test_every_speaker_who_can_spare_a_clip_is_held_out():
    held_out = choose_held_out(speakers(anna=60, ben=14, cleo=14, dirk=3), 0.001)
    assert sorted(name.split("_")[0] for name in held_out) == ["anna", "ben", "cleo"]
    crowd = choose_held_out(speakers(**{f"s{number}": 40 for number in range(90)}), 0.05)
    assert (len(crowd), len({name.split("_")[0] for name in crowd})) == (MAX_HELD_OUT, 90)


def test_balanced_speakers_are_drawn_equally_often():
    loader = CropLoader(speakers(anna=90, ben=10), 10, 0, 8000, 512, balances_speakers=True)
    batches = list(islice(loader.choose_crops(0, 0), 200))
    assert np.mean([crop.path.parent.name == "ben" for batch in batches for crop in batch]) == pytest.approx(0.5, 0.1)
    assert next(loader.choose_crops(3, 4)) == batches[34]


def test_augmentation_changes_pitch_and_level_and_is_the_same_on_resume_and_on_any_rank(tmp_path):
    soundfile.write(tmp_path / "tone.wav", 0.5 * np.sin(2 * np.pi * 200 * np.arange(32000) / 16000), 16000)
    loader = partial(CropLoader, scan([tmp_path]), 40, 0, 8000, 8000, augments=True)
    first, second = (batch.arrays for batch in islice(loader().batches(), 2))
    pitches, peaks = np.abs(np.fft.rfft(first)).argmax(1), np.abs(first).max(1)
    assert 119 <= pitches.min() < 140 and 290 < pitches.max() <= 341
    assert peaks.min() < 0.2 and 0.9 < peaks.max() < 1
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(next(loader(shard=slice(1, None, 2)).batches(1, 0)).arrays, second[1::2])


def test_the_split_survives_a_move(corpus, tmp_path):
    before = load_split([recordings(corpus)], None, 0.3, [], tmp_path / "run")
    after = load_split([recordings(corpus.rename(tmp_path / "elsewhere"))], None, 0.3, [], tmp_path / "run")
    assert names(before.validation) == names(after.validation)
    assert before.training.fingerprint == after.training.fingerprint
    assert len({*names(after.training), *names(after.validation)}) == len(after.training) + len(after.validation) == 11


def test_validation_clips_inside_the_data_are_not_trained_on(corpus, tmp_path):
    (corpus / "val.txt").write_text("babble_002.wav\nbabble_005.wav", encoding="utf-8")
    split = load_split([recordings(corpus)], recordings(corpus / "val.txt"), 0.05, [], tmp_path / "run")
    assert names(split.validation) == ["babble_002.wav", "babble_005.wav"]
    assert sorted(names(split.training) + names(split.validation)) == names(scan([corpus]))
    with pytest.raises(TenutoError, match="takes every clip"):
        load_split([recordings(corpus)], recordings(corpus), 0.05, [], tmp_path / "run")


@pytest.mark.parametrize(("clips", "steps"), [(1, 1), (3, 1), (8, 2), (11, 3)])
def test_an_epoch_has_every_clip_in_full_batches(clips, steps):
    sampler = CropLoader(index(clips), 4, 1, 8000, 512)
    batches = list(islice(sampler.choose_crops(0, 0), 3 * steps))
    assert sampler.steps_per_epoch == steps
    assert all(len(batch) == 4 for batch in batches)
    assert len({crop.path for batch in batches[:steps] for crop in batch}) == clips
    assert len({crop for batch in batches for crop in batch}) == 12 * steps
    assert list(islice(sampler.choose_crops(1, steps - 1), steps + 1)) == batches[2 * steps - 1 :]
    assert next(CropLoader(index(clips), 4, 2, 8000, 512).choose_crops(0, 0)) != batches[0]


def test_a_long_recording_gives_more_crops():
    corpus = Corpus([index(1, seconds=70)[0], index(2, seconds=10)[1]])
    assert Counter(crop.path.name for crop in next(CropLoader(corpus, 8, 0, 8000, 512).choose_crops(0, 0))) == {
        "0.wav": 7,
        "1.wav": 1,
    }


def test_spawned_workers_give_the_same_batches(corpus):
    def batches(workers):
        with closing(CropLoader(scan([corpus]), 4, 0, 16000, 512).batches(0, 0, workers)) as endless:
            return np.stack([batch.arrays for batch in islice(endless, 9)])

    np.testing.assert_array_equal(batches(2), batches(0))


def test_each_worker_reads_one_batch_ahead_of_the_step(corpus):
    plans = iter([[Crop(corpus / "babble_000.wav", 0.5)]] * 20)
    with closing(load_batches(partial(read_crops, sample_rate=8000, segment=512), plans, 2)) as batches:
        assert len(list(islice(batches, 5))) == 5
    assert len(list(plans)) == 20 - 5 - 2


def test_workers_need_no_torch():
    modules = "sys, tenuto.cli, tenuto.data.batches.crops, tenuto.data.batches.utterances"
    assert python("-c", f"import {modules}; print('torch' in sys.modules)") == "False\n"


def test_an_unreadable_crop_is_named_once_and_replaced(corpus, capsys):
    soundfile.write(corpus / "nan.wav", np.full(4000, np.nan), 8000, "FLOAT")
    plan = [Crop(corpus / name, 0.5) for name in ("nan.wav", "babble_000.wav", "deleted.wav")]
    for batch in load_batches(lambda plan: read_crops(plan, 8000, 512), iter([plan, plan]), 0):
        assert batch.paths == [corpus / "babble_000.wav"] * 3
        assert np.isfinite(batch.arrays).all()
    printed = capsys.readouterr().err
    assert printed.count("nan.wav") == printed.count("deleted.wav") == 1


def test_a_worker_does_not_keep_the_names_of_the_files_that_it_read():
    [batch] = load_batches(whether_a_name_is_interned, iter([1]), 1)
    assert batch.arrays is False
