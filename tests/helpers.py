import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import tenuto
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import write_pieces
from tenuto.data.batches.loader import Batch
from tenuto.data.batches.utterances import TTSBatch
from tenuto.data.clips import scanning
from tenuto.data.synthetic import babble
from tenuto.data.text.vocabulary import Vocabulary

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.yaml"
TINY_VOICE = ROOT / "tests" / "tiny_voice.yaml"
TINY_QUICK = ROOT / "tests" / "tiny_quick.yaml"
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1")
CPU = torch.device("cpu")
ENGLISH = ["Hello there.", "The quick brown fox,", "jumps over it!", "A lazy dog?", "Good morning."]
PERSIAN = ["سلام دنیا.", "صبح بخیر", "دنیا بخیر، سلام"]
VOCOS = ["model.kind=vocos", "model.channels=16", "model.hidden_channels=32", "model.blocks=2"]
BLOCKS = ["model.channels=16", "model.block_kernels=[3]", "model.block_dilations=[[1,2]]"]
BIGVGAN = ["model.kind=bigvgan", *BLOCKS, "model.strides=[8,4]", "model.upsample_kernels=[16,8]"]
RNDVOC = ["model.kind=rndvoc", "model.channels=16", "model.squeeze_channels=4", "model.blocks=1"]
SOURCE_FILTER = ["model.kind=source_filter", "model.channels=16", "model.blocks=1"]
LOG_STFT = "discriminators.log_stft={width: 0.25, windows: [64, 256]}"
GENERATORS = {
    "hifigan": [],
    "hifigan type 2": ["model.block_type=2", "model.upsample_kernels=[8,10]"],
    "hifigan centered": ["audio.framing=centered"],
    "vocos": VOCOS,
    "vocos centered": [*VOCOS, "audio.framing=centered", "audio.mel_scale=htk"],
    "vocos with prior": [*VOCOS, "model.amplitude_prior=true", "audio.window=96", "loss.multiscale_mel=15"],
    "vocos refined": [*VOCOS, "model.amplitude_prior=true", "model.refinements=2"],
    "bigvgan": BIGVGAN,
    "bigvgan snake": [*BIGVGAN, "model.activation=snake", "model.log_scale=false", "model.output_tanh=false"],
    "apnet centered": ["model.kind=apnet", *BLOCKS, "audio.framing=centered", "audio.window=64"],
    "source filter": [*SOURCE_FILTER, "model.spectrum_channels=4"],
    "source filter centered": [*SOURCE_FILTER, "audio.framing=centered", "audio.fmax=3000", "loss.stft=100"],
    "rndvoc centered": [*RNDVOC, "model.subbands=[[4,4],[4,12]]", "audio.framing=centered"],
}
SPECTRAL = [
    "discriminators.mrd={width: 0.1, resolutions: [[128, 30, 100]]}",
    "discriminators.band_mrd={width: 0.1, windows: [64, 128], weight: 0.1}",
    "discriminators.ms_stft={width: 0.1, resolutions: [[128, 32, 128]], weight: 3}",
    "discriminators.cqt={width: 0.1, resolutions: [[64, 6]]}",
]
VOCABULARY = Vocabulary({}, 20, [], ["a", "b", "c"], ["de", "en"], [])
HOP = 32


def tiny(*overrides):
    return load_recipe(TINY, overrides)


def scan(paths):
    return scanning.scan([scanning.recordings(path) for path in paths])


def crops(rows=4, samples=512):
    return torch.from_numpy(np.stack([babble(row, 1, 8000)[1000 : 1000 + samples] for row in range(rows)]))


def train(data, out, *overrides, **options):
    return tenuto.train(TINY, data, out, overrides=overrides, **{"device": "cpu", **options})


def train_voice(data, out, *overrides, **options):
    return tenuto.train(TINY_VOICE, data, out, overrides=overrides, **{"device": "cpu", **options})


def write_voices(folder, clips=12, speakers=("anna", "ben", "cyrus"), seconds=(0.3, 1.2)):
    """Babble of rising length, with a list that has a header. The last speaker is Persian."""
    lines = ["audio|speaker|language|text"]
    for index, length in enumerate(np.linspace(*seconds, clips)):
        write_pieces(folder / "wavs" / f"{index}.wav", [babble(index, length, 8000)], 8000)
        speaker = speakers[index % len(speakers)]
        language, texts = ("fa", PERSIAN) if speaker == "cyrus" else ("en-us", ENGLISH)
        lines.append(f"{index}|{speaker}|{language}|{texts[index % len(texts)]}")
    (folder / "metadata.csv").write_text("\n".join(lines), encoding="utf-8")
    return folder


def build_voice(*overrides, recipe=TINY_VOICE):
    gan = load_recipe(recipe, overrides).build_step(CPU, VOCABULARY)
    with torch.no_grad():
        for weight in gan.task.parameters():  # a layer that starts at zero would hide those before it
            weight += 0.1 * torch.randn(weight.shape) * (not weight.any())
    return gan


def speech(frames=(60, 45, 31, 10), tokens=(21, 9, 25, 5), hop=HOP, segment=16):
    frames, tokens, rows = torch.tensor(frames), torch.tensor(tokens), torch.arange(len(frames))
    samples = hop * (max(frames) + 2)  # so that every clip ends in zeros, whatever it is batched with
    audio = crops(len(rows), 2000).repeat(1, samples // 2000 + 1)[:, :samples] * (
        torch.arange(samples) < hop * frames[:, None]
    )
    ids = (7 * torch.arange(max(tokens)) + rows[:, None]) % 20
    return TTSBatch(audio, ids, frames, tokens, rows % 3, rows % 2, (frames - segment).clamp(min=0) // 2)


def gradients_of(gan, batch, step=0):
    """What each optimiser was given, flattened: the discriminators' first."""
    seen = []
    for optimizer in (gan.discriminator_optimizer, gan.generator_optimizer):
        optimizer.adamw.register_step_pre_hook(
            lambda adamw, *_: seen.append(flat_gradient(adamw.param_groups[0]["params"]))
        )
    gan(batch, step, 1e-3)
    return seen


def flat_gradient(weights):
    return torch.cat([weight.grad.flatten() for weight in weights])


def distance(first, second):
    return ((first - second).norm() / second.norm()).item()


def stored(path):
    return torch.load(path, weights_only=True)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def python(*arguments, **options):
    """Run a fresh interpreter to its end and return what it printed."""
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def whether_a_name_is_interned(number):
    """Runs in a loader worker, which cannot import the test modules."""
    return Batch(Path(f"{number}.wav").name is Path(f"{number}.wav").name, [], {})
