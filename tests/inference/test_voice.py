"""A loaded voice: `say`, the stream and conversion."""

import io
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch

import tenuto
from tenuto.cli import main
from tenuto.data.synthetic import babble
from tenuto.memory.usage import LiveTensors
from tenuto.models.vits.latents import Flow
from tenuto.runtime.messages import TenutoError

TEXT = "The quick brown fox jumps over a lazy dog."


@pytest.fixture
def voice(voice_run):
    voice = tenuto.load(voice_run, "cpu")
    torch.manual_seed(0)
    for weight in voice.network.parameters():  # six steps leave the flows near the identity
        weight += 0.1 * torch.randn_like(weight)
    return voice


def differ(first, second):
    return len(first) != len(second) or not np.allclose(first, second, atol=1e-6)


@pytest.mark.parametrize(
    "option", [{"speaker": "ben"}, {"language": "fa"}, {"noise": 0.1}, {"duration_noise": 0}, {"seed": 1}], ids=str
)
def test_synthesis_is_repeatable_and_each_option_changes_it(voice, option):
    plain = voice.say(TEXT, speaker="anna")
    assert np.array_equal(plain, np.concatenate(list(voice.stream(TEXT, speaker="anna"))))
    assert differ(plain, voice.say(TEXT, **{"speaker": "anna", **option}))


def test_speed_silence_and_pauses(voice):
    def say(text=TEXT, **options):
        return voice.say(text, speaker="anna", noise=0, duration_noise=0, **options)

    assert np.array_equal(say(seed=1), say(seed=2))
    assert len(say(speed=0.1)) == pytest.approx(2 * len(say(speed=0.2)), rel=0.1)
    assert np.array_equal(say(f"{TEXT} {TEXT}", pause=0.5), np.concatenate([say(), np.zeros(4000), say()]))


def test_chunked_synthesis_equals_the_whole_sentence(voice):
    model, ids = voice.network, torch.tensor([voice._vocabulary.ids(TEXT.lower())])
    embeddings = model.embed(torch.tensor([1]), torch.tensor([0]))
    vectors, frames = model.predict(ids, torch.ones(1, 1, ids.shape[1]), embeddings, torch.zeros(1, 2, ids.shape[1]))
    prior = vectors.chunk(2, 1)[0].repeat_interleave((frames[0, 0] / 0.125).ceil().long(), -1)
    whole = model.decode(
        model.flow.inverse(prior, torch.ones_like(prior[:, :1]), embeddings.speaker), embeddings.speaker
    )[0]
    assert prior.shape[-1] > 512
    np.testing.assert_allclose(voice.say(TEXT, speaker="ben", speed=0.125, noise=0, duration_noise=0), whole, atol=1e-5)


def test_conversion_equals_the_whole_clip_and_keeps_its_length(voice):
    model, wave = voice.network, babble(0, 4, 8000)
    anna, ben = (model.embed(torch.tensor([row]), torch.tensor([0])).speaker for row in (0, 1))
    mask = torch.ones(1, 1, 1000)
    latent = model.posterior(voice._synthesizer.stft.magnitude(torch.from_numpy(wave)[None]), mask, anna)[0]
    whole = model.decode(model.flow.inverse(model.flow(latent, mask, anna), mask, ben), ben)[0]
    np.testing.assert_allclose(voice.convert(wave, "anna", "ben"), whole, atol=1e-5)
    assert differ(voice.convert(wave, "anna"), whole)
    assert [len(voice.convert(wave[:length], "anna", "ben")) for length in (1, 777)] == [1, 777]


def test_shapes_are_few_and_memory_does_not_grow_with_the_text(voice, monkeypatch):
    shapes, inverse = set(), Flow.inverse
    monkeypatch.setattr(Flow, "inverse", lambda flow, x, *a, **k: shapes.add(x.shape) or inverse(flow, x, *a, **k))
    voice.network.text_encoder.register_forward_pre_hook(lambda _, given: shapes.add(given[0].shape))
    for words in range(1, 60, 3):
        voice.say("dog " * words, speaker="anna")
    assert len(shapes) <= 6
    peaks = []
    for words in (130, 600):
        with LiveTensors() as tensors:
            assert sum(map(len, voice.stream("dog " * words, speaker="anna")))
        peaks.append(tensors.peak)
    assert peaks[1] <= 1.05 * peaks[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"speaker": "ana"}, "Did you mean anna"), ({"language": "de"}, "It has: en-us, fa"), ({"speed": 0}, "from 0.1")],
)
def test_bad_options_are_refused_before_the_first_chunk(voice, options, message):
    with pytest.raises(TenutoError, match=message):
        voice.stream(TEXT, **options)


def test_say_and_vocode_match_the_python_api(voice_run, tmp_path):
    voice, said, text = tenuto.load(voice_run, "cpu"), tmp_path / "said.wav", tmp_path / "text.txt"
    text.write_text("سلام دنیا.\r\n\r\nصبح بخیر", encoding="utf-16")
    options = {"speaker": "cyrus", "speed": 0.5, "noise": 0.3, "duration_noise": 0.2, "pause": 0.1, "seed": 4}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["say", str(voice_run), "-f", str(text), "-o", str(said), "--device=cpu", *flags]) == 0
    np.testing.assert_allclose(soundfile.read(said)[0], voice.say("سلام دنیا. صبح بخیر", **options), atol=1e-4)

    flags = ["--source-speaker=cyrus", "--speaker=ben", "--device=cpu"]
    assert main(["vocode", str(voice_run), str(said), "-o", str(tmp_path / "ben.wav"), *flags]) == 0
    expected = voice.convert(soundfile.read(said)[0], "cyrus", "ben")
    np.testing.assert_allclose(soundfile.read(tmp_path / "ben.wav")[0], expected, atol=1e-4)


def test_the_commands_refuse_the_wrong_model_and_missing_text(voice_run, model, tmp_path, capsys):
    output = str(tmp_path / "out.wav")
    for arguments, message in (([model, "Hello."], "is a vocoder"), ([voice_run], "Give either the text")):
        assert main(["say", *map(str, arguments), "-o", output]) == 2
        assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_phonemes_shows_what_the_voice_is_given(voice_run, capsys):
    assert main(["say", str(voice_run), "Hello THERE. A dog€?", "--speaker=ben", "--phonemes"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "hello there.\na dog?\n"
    assert "U+20AC" in printed.err


def test_standard_output_holds_only_the_wav_stream(voice_run, capsysbinary):
    assert main(["say", str(voice_run), TEXT, "--speaker=ben", "--phonemes", "--device=cpu", "-o", "-"]) == 0
    printed = capsysbinary.readouterr()
    samples, sample_rate = soundfile.read(io.BytesIO(printed.out))
    np.testing.assert_allclose(samples, tenuto.load(voice_run, "cpu").say(TEXT, speaker="ben"), atol=1e-4)
    assert (sample_rate, printed.err.splitlines()[1:]) == (8000, [TEXT.lower().encode()])


def test_a_player_that_quits_ends_the_stream_quietly(voice_run):
    command = [sys.executable, "-m", "tenuto", "say", voice_run, f"{TEXT} " * 500, "--speaker=ben", "-o", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(100).startswith(b"RIFF")
        process.stdout.close()
        assert (process.stderr.read().splitlines()[1:], process.wait()) == ([], 0)
