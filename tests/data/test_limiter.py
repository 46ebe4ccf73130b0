import numpy as np
import pytest

from tenuto.data.limiter import Limiter


@pytest.mark.parametrize("pieces", [1, 7, 3000])
def test_a_loud_tone_is_turned_down_without_distortion_and_the_rest_is_untouched(pieces):
    tone = np.sin(2 * np.pi * np.arange(8000) / 20).astype(np.float32)
    wave = tone * np.repeat(np.float32([0.5, 2, 2, 0.9]), 2000)
    limiter = Limiter(8000)
    limited = np.concatenate(list(limiter(np.array_split(wave, pieces))))
    assert (len(limited), limiter.peak, np.abs(limited).max()) == (8000, 2, pytest.approx(1))
    np.testing.assert_allclose(limited[2100:5900], tone[2100:5900], atol=1e-5)
    assert np.array_equal(limited[:1900], wave[:1900])
    assert np.array_equal(limited[6100:], wave[6100:])
