"""What a long job shows while it works."""

import io

import pytest
from rich.console import Console

from tenuto.runtime import progress_bar


@pytest.mark.parametrize(("kind", "ending"), [(list, ", about 2.7 min left"), (iter, "")])
def test_a_slow_count_shows_the_time_left_if_it_can_know_it(monkeypatch, capsys, kind, ending):
    monkeypatch.setattr(progress_bar.time, "monotonic", lambda: now)
    now = 0
    for _ in progress_bar.counted(kind("abcde"), "Reading"):
        now += 40
    assert capsys.readouterr().err.splitlines()[0] == f"Reading: 1 in 40.0 s{ending}"


def test_a_terminal_gets_a_bar_with_the_text_as_it_is(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        progress_bar, "stdout", Console(file=screen, force_terminal=True, force_interactive=True, width=99)
    )
    monkeypatch.setenv("TERM", "xterm")
    assert list(progress_bar.counted("abcd", "Reading [bold]\a")) == list("abcd")
    assert "75%" in screen.getvalue()
    assert "Reading [bold]\\x07: 3" in screen.getvalue()
