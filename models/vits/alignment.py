"""Monotonic alignment search (Kim et al., 2020; arXiv 2005.11129), on the device that holds the scores.

As in arXiv 2409.07704, it is parallel along one axis. Here that is time: the loop is over tokens, which are fewer,
and each turn is a running maximum. So it needs neither a compiler nor a kernel of its own.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenuto.runtime.custom_ops import as_operator


@torch.no_grad()
def log_densities(frames: Tensor, mean: Tensor, log_scale: Tensor) -> Tensor:
    """Frames (B, C, F) under each token's Gaussian (B, C, L) -> (B, F, L), less a constant."""
    precision = (-2 * log_scale).exp()
    scores = torch.cat([frames.square(), frames], 1).mT @ torch.cat([-precision / 2, mean * precision], 1)
    return scores.sub_((log_scale + mean.square() * precision / 2).sum(1, keepdim=True))


def best_paths(scores: Tensor, frames: Tensor, tokens: Tensor) -> Tensor:
    """The token of each frame (B, F) on the best path that gives every token a frame. No row may have too few."""
    if scores.is_mps:  # which has no doubles
        return best_paths(scores.cpu(), frames.cpu(), tokens.cpu()).to(scores.device)
    rows, length, count = scores.shape
    places = torch.arange(length + 1, device=scores.device)
    # gains[j, :, f]: what the first f frames gain by going to token j and not to the next.
    gains = pad(scores.permute(2, 0, 1).diff(dim=0).neg_(), (1, 0)).cumsum(2, dtype=torch.float64)
    gains[:, :, 0] = -torch.inf
    choices = gains.view(torch.int64)  # each token's gains give way to its best end before each place
    best = gains.new_zeros(rows, length)
    for token in range(count - 1):
        gains[token, :, 1:] += best
        best, choices[token, :, 1:] = gains[token, :, :-1].cummax(1)
    choices[:, :, 0] = 0
    present = torch.arange(1, count, device=scores.device)[:, None] < tokens
    torch.where(present[..., None], choices, places, out=choices)  # padding takes no frames

    ends = [frames[:, None]]
    for token in reversed(range(count - 1)):
        ends.append(choices[token].gather(1, ends[-1]))
    moves = torch.cat(ends, 1)
    steps = moves.new_zeros(rows, length + 1).scatter_add_(1, moves, (moves < frames[:, None]).long())
    return steps[:, :-1].cumsum(1)


search = as_operator("search", best_paths, lambda scores, frames, tokens: frames.new_empty(scores.shape[:2]))
