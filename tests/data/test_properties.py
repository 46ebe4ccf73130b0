"""Seeded random cases for the list reader, the samplers and chunking."""

import csv
import io
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, pad

from tenuto.chunking import apply_in_chunks
from tenuto.data.batches.buckets import MAX_SHAPES, Buckets, shard
from tenuto.data.batches.shape import Shape
from tenuto.data.clips.sources import Source, find_clips
from tenuto.runtime.messages import TenutoError

WORDS = ["so", "Café", "it's", '"said"', '"open', "a,b", "x;", "3.5", "naïve", "end.", "#1", "€"]


@pytest.mark.parametrize("seed", range(10))
def test_a_saved_list_reads_back_the_same(tmp_path, seed):
    draw = random.Random(seed)
    for _ in range(20):
        rows = [
            {
                "audio": f"clip {n}.wav",
                "speaker": draw.choice(["Zoé", "p225"]),
                "text": " ".join(draw.choices(WORDS, k=5)),
            }
            for n in range(draw.randint(1, 8))
        ]
        delimiter, ending, names = (
            draw.choice(",;\t|"),
            draw.choice(["\n", "\r\n", "\r"]),
            draw.sample(list(rows[0]), 3),
        )
        lines = [[draw.choice([str.upper, str.title, str])(name) for name in names]]
        for row in rows:
            lines += [[row[name] for name in names]] + [["", "", ""]] * (draw.random() < 0.2)
        file = io.StringIO(newline="")
        file.write(f"My recordings{ending}" * draw.randint(0, 1))
        if delimiter == "|":
            file.write(ending.join(map(delimiter.join, lines)))
        else:
            quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            csv.writer(file, delimiter=delimiter, lineterminator=ending, quoting=quoting).writerows(lines)
        (tmp_path / "list.csv").write_bytes(file.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"])))
        entries = find_clips(Source(tmp_path / "list.csv"), "text")
        assert [{"audio": each.name, "speaker": each.speaker, "text": each.text} for each in entries] == rows


@pytest.mark.parametrize("seed", range(5))
def test_random_text_is_parsed_or_refused_with_a_message(tmp_path, seed):
    draw = random.Random(seed)
    for _ in range(100):
        text = "".join(
            draw.choices([*'|,;\t"\n\n {}:\\#', "audio", "text", "a.wav", "Hello there."], k=draw.randint(0, 40))
        )
        (tmp_path / "list.txt").write_text(text, encoding="utf-8")
        try:
            lines = [entry.origin[1] for entry in find_clips(Source(tmp_path / "list.txt"), "text")]
        except TenutoError as error:
            assert "list.txt" in str(error)
        else:
            assert lines == sorted(set(lines))


@pytest.mark.parametrize("seed", range(15))
def test_every_clip_fits_the_shape_of_its_bucket(seed):
    draw = np.random.default_rng(seed)
    count, rows, ranks = int(draw.integers(1, 300)), int(draw.integers(3, 40)), int(draw.integers(1, 4))
    frames, tokens = draw.lognormal(5, 1, (2, count)).astype(int) + 1
    buckets = Buckets(frames, tokens, np.ones(count), rows)
    epoch = list(islice(buckets.batches(seed, 3, 0), buckets.steps_per_epoch))
    assert {clip for batch in epoch for group in batch for clip in group.clips} == set(range(count))
    assert len({group.shape for batch in epoch for group in batch}) <= MAX_SHAPES
    assert next(buckets.batches(seed, 3, len(epoch) - 1)) == epoch[-1]
    for batch in epoch:
        shards = [group for index in range(ranks) for group in shard(batch, slice(index, None, ranks))]
        clips = Counter(clip for group in shards for clip in group.clips)
        assert clips == Counter(clip for group in batch for clip in group.clips)
        assert clips.total() == rows
        assert all(frames[own].max() <= shape.frames and tokens[own].max() <= shape.tokens for shape, own, _ in shards)
    for _ in range(50):
        shape, limits = Shape(*draw.integers(1, (70, 900, 400)).tolist()), draw.integers(1, (40, 9000)).tolist()
        part = shape.micro_batch(*limits)
        assert part.rows == 1 or (part.rows <= limits[0] and part.size <= limits[1])


@pytest.mark.parametrize("seed", range(10))
def test_chunked_output_equals_the_whole_however_the_input_is_split(seed):
    draw = random.Random(seed)
    for _ in range(30):
        context, takes, gives, window = (draw.randint(*span) for span in ((0, 9), (1, 4), (1, 3), (1, 70)))
        x = torch.arange(draw.randint(1, 600)).double().sin()
        pieces = x.tensor_split(sorted(draw.choices(range(len(x) + 1), k=draw.randint(0, 6))))

        def local(x, context=context, takes=takes, gives=gives):
            frames = x.view(-1, takes).sum(1).cos()[None]
            return conv1d(frames, x.new_ones(1, 1, 2 * context + 1), padding=context)[0].repeat_interleave(gives)

        whole = local(pad(x, (0, -len(x) % takes)))
        torch.testing.assert_close(
            torch.cat(list(apply_in_chunks(local, pieces, context, takes, gives, window))), whole
        )
