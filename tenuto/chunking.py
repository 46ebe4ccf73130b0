"""Applying a local function to a sequence of any length, exactly, in bounded memory and few shapes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

WINDOW = 256  # frames that the function sees at once, context included


def apply_in_chunks(
    function: Callable[[Tensor], Tensor],
    pieces: Iterable[Tensor],
    context: int,
    takes: int = 1,
    gives: int = 1,
    window: int = WINDOW,
) -> Iterator[Tensor]:
    """Yield `function(cat(pieces))` along the last axis, in parts and without gradients.

    A frame is `takes` input positions and `gives` output positions, and depends on `context` frames to each side.
    Zeros complete the last frame. Whole frames are never padded on, since a network does not map zeros to zeros:
    the last window slides back instead, and so has the shape of all the others.
    """
    smallest = 5 * context // 2 + 1  # any less, and a window would be almost all context
    while window < smallest:
        window *= 2
    held: Tensor | None = None
    done = 0  # frames of `held` whose output has been yielded
    for piece in chain(pieces, [None]):
        if piece is not None:
            held = piece if held is None else torch.cat([held, piece], -1)
        elif held is not None:
            held = pad(held, (0, -held.shape[-1] % takes))
        if held is None:
            return
        frames = held.shape[-1] // takes
        if piece is None:  # a short clip takes half or quarter windows, rather than a shape of its own
            while frames < window and window // 2 >= smallest:
                window //= 2
            window = min(window, frames)

        while done < frames and (piece is None or max(done - context, 0) + window < frames):
            start = min(max(done - context, 0), frames - window)
            last = start + window == frames
            with torch.no_grad():
                output = function(held[..., start * takes : (start + window) * takes])
            yield output[..., (done - start) * gives : None if last else (window - context) * gives]
            done = frames if last else start + window - context
        spent = max(done - window, 0)
        held, done = held[..., spent * takes :], done - spent


def keeping_length(
    transform: Callable[[Iterator[Tensor]], Iterator[NDArray[np.float32]]], pieces: Iterable[Tensor]
) -> Iterator[NDArray[np.float32]]:
    """Yield `transform(pieces)`, less what it gives beyond the samples that went in."""
    owed = 0

    def counted() -> Iterator[Tensor]:
        nonlocal owed
        for piece in pieces:
            owed += len(piece)
            yield piece

    for chunk in transform(counted()):
        chunk = chunk[:owed]
        owed -= len(chunk)
        yield chunk
