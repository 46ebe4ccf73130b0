"""Ctrl-C, SIGTERM and a closed terminal (SIGHUP) set a flag, so that the trainer can finish its step and save."""

import signal
import threading
import time
from typing import Any, Self


class StopRequest:
    """A signal takes its usual effect only at the end of the `with` block. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._since = 0.0
        self._previous: dict[int, Any] = {}

    def __call__(self) -> bool:
        return self.signal is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self.request) for number in numbers}
        return self

    def request(self, number: int, _: object = None) -> None:
        # Launchers forward the terminal's signal, so one key press can arrive twice in quick succession.
        if number == self.signal == signal.SIGINT and time.monotonic() > self._since + 1:
            raise KeyboardInterrupt
        self.signal, self._since = number, time.monotonic()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.signal and not failure:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)
