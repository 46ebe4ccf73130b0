"""Monotonic alignment search (Kim et al., 2020; arXiv 2005.11129). Numba builds it on first use, with no compiler."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@torch.no_grad()
def log_densities(frames: Tensor, mean: Tensor, log_scale: Tensor) -> Tensor:
    """Frames (B, C, F) under each token's Gaussian (B, C, L) -> (B, F, L), less a constant."""
    precision = (-2 * log_scale).exp()
    scores = torch.cat([frames.square(), frames], 1).mT @ torch.cat([-precision / 2, mean * precision], 1)
    return scores.sub_((log_scale + mean.square() * precision / 2).sum(1, keepdim=True))


def search(scores: Tensor, frames: Tensor, tokens: Tensor) -> Tensor:
    """The token of each frame (B, F) on the best path that gives every token a frame. It overwrites `scores`.

    It runs on the host, and is the one place where a voice's step waits for the device.
    """
    frame_counts, token_counts = torch.stack([frames, tokens]).cpu().numpy()
    fits = (token_counts > 0) & (token_counts <= frame_counts) & (frame_counts <= scores.shape[1])
    if not fits.all() or token_counts.max() > scores.shape[2]:
        raise ValueError(f"{token_counts} tokens cannot be aligned with {frame_counts} frames in {scores.shape}")
    return torch.from_numpy(_best_paths(scores.cpu().numpy(), frame_counts, token_counts)).to(scores.device)


@numba.njit(nogil=True)
def _best_paths(scores: NDArray[np.float32], frames: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    paths = np.zeros(scores.shape[:2], np.int64)
    for row in range(len(scores)):
        total, spare = scores[row], frames[row] - tokens[row]
        for frame in range(1, frames[row]):
            for token in range(max(0, frame - spare), min(tokens[row], frame + 1)):
                if token == 0:
                    total[frame, token] += total[frame - 1, token]
                elif token == frame:
                    total[frame, token] += total[frame - 1, token - 1]
                else:
                    total[frame, token] += max(total[frame - 1, token], total[frame - 1, token - 1])
        token = tokens[row] - 1
        for frame in range(frames[row] - 1, 0, -1):
            paths[row, frame] = token
            if token and (token == frame or total[frame - 1, token] < total[frame - 1, token - 1]):
                token -= 1
    return paths
