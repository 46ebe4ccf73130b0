"""What a long job shows while it works."""

import pytest

from tenuto.runtime import messages


@pytest.mark.parametrize(("kind", "ending"), [(list, ", about 2.7 min left"), (iter, "")])
def test_a_slow_count_shows_the_time_left_if_it_can_know_it(monkeypatch, capsys, kind, ending):
    monkeypatch.setattr(messages.time, "monotonic", lambda: now)
    now = 0
    for _ in messages.counted(kind("abcde"), "Reading"):
        now += 40
    assert capsys.readouterr().err.splitlines()[0] == f"Reading: 1 in 40.0 s{ending}"
