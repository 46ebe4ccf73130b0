"""Turning Ctrl-C and SIGTERM into a request that the loop answers between steps."""

import signal
import threading
import time
from typing import Any, Self


class StopRequest:
    """On leaving the block, a signal that came takes its usual effect. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._since = 0.0
        self._previous: dict[int, Any] = {}

    def __call__(self) -> bool:
        return self.signal is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self.request) for number in (signal.SIGINT, signal.SIGTERM)}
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
