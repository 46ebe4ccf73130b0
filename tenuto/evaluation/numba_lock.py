"""Let one process at a time compile librosa's numba functions. Several at once can corrupt numba's cache."""

from contextlib import suppress

from filelock import FileLock
from numba.core import event

from tenuto.data.cache import Cache


class CompilerLock(event.Listener):  # numba holds its own compiler lock whenever it uses its cache
    file = FileLock(Cache("numba").path.with_suffix(".lock"))

    def on_start(self, _: event.Event) -> None:
        with suppress(OSError):  # a read-only home folder must not stop the work
            self.file.acquire()

    def on_end(self, _: event.Event) -> None:
        self.file.release()


event.register("numba:compiler_lock", CompilerLock())  # type: ignore[no-untyped-call]
