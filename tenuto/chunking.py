"""Chunked inference: the same result as on the whole sequence, in bounded memory and with few tensor shapes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tenuto.runtime.devices import tf32

WINDOW = 256  # frames that the function sees at once, context included


def apply_in_chunks(
    function: Callable[[Tensor], Tensor],
    pieces: Iterable[Tensor],
    context: int,
    takes: int = 1,
    gives: int = 1,
    window: int = WINDOW,
) -> Iterator[Tensor]:
    """Yield `function(cat(pieces))` in chunks along the last axis, without gradients.

    One frame is `takes` input positions and `gives` output positions. `context` is the function's one-sided receptive
    field in frames. A partial last frame is zero-padded. Whole frames are never added, because a network does not map
    zeros to zeros. Instead the last window is moved back to overlap the one before, so all windows have one shape.
    """
    min_window = 5 * context // 2 + 1  # a smaller window would spend nearly all its work on context
    while window < min_window:
        window *= 2
    buffer: Tensor | None = None
    done = 0  # frames of `buffer` whose output has been yielded
    for piece in chain(pieces, [None]):
        if piece is not None:
            buffer = piece if buffer is None else torch.cat([buffer, piece], -1)
        elif buffer is not None:
            buffer = pad(buffer, (0, -buffer.shape[-1] % takes))
        if buffer is None:
            return
        frames = buffer.shape[-1] // takes
        if piece is None:  # halve the window for a short clip, so that it needs no new shape
            while frames < window and window // 2 >= min_window:
                window //= 2
            window = min(window, frames)

        while done < frames and (piece is None or max(done - context, 0) + window < frames):
            start = min(max(done - context, 0), frames - window)
            last = start + window == frames
            with torch.no_grad(), tf32(False):
                output = function(buffer[..., start * takes : (start + window) * takes])
            yield output[..., (done - start) * gives : None if last else (window - context) * gives]
            done = frames if last else start + window - context
        unneeded = max(done - window, 0)
        buffer, done = buffer[..., unneeded * takes :], done - unneeded


def keeping_length(
    transform: Callable[[Iterator[Tensor]], Iterator[NDArray[np.float32]]], pieces: Iterable[Tensor]
) -> Iterator[NDArray[np.float32]]:
    """Yield `transform(pieces)`, trimmed to the number of input samples."""
    remaining = 0

    def counted() -> Iterator[Tensor]:
        nonlocal remaining
        for piece in pieces:
            remaining += len(piece)
            yield piece

    for chunk in transform(counted()):
        chunk = chunk[:remaining]
        remaining -= len(chunk)
        yield chunk
