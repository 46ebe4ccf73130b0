"""Monotonic alignment search (Kim et al., 2020; arXiv 2005.11129), in plain PyTorch on the device.

It assigns each frame to a token, in order and with at least one frame per token, so that the sum of the frames' log
likelihoods is the highest. As in arXiv 2409.07704, the dynamic programme is vectorised along one axis. Here the loop
runs over the tokens, which are fewer than the frames, and each iteration is a cumulative maximum over the frames.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenuto.runtime.custom_ops import as_operator

WORKSPACE = 3  # the memory that the search allocates, as a multiple of that of its scores


@torch.no_grad()
def log_densities(frames: Tensor, mean: Tensor, log_scale: Tensor) -> Tensor:
    """The log likelihood (B, F, L) of each frame (B, C, F) under each token's Gaussian (B, C, L), up to a constant."""
    precision = (-2 * log_scale).exp()
    scores = torch.cat([frames.square(), frames], 1).mT @ torch.cat([-precision / 2, mean * precision], 1)
    return scores.sub_((log_scale + mean.square() * precision / 2).sum(1, keepdim=True))


def best_paths(scores: Tensor, frames: Tensor, tokens: Tensor) -> Tensor:
    """The token of each frame (B, F) on the best path. `frames` and `tokens` (B,) are the lengths without padding."""
    if scores.is_mps:  # Apple's GPUs have no float64
        return best_paths(scores.cpu(), frames.cpu(), tokens.cpu()).to(scores.device)
    batch_size, length, token_count = scores.shape
    # A path is a list of boundaries between tokens, and its score is a sum of one term per boundary, up to a constant.
    # gains[j, :, f] is the term for token j ending before frame f: the first f frames' score under j less under j + 1.
    gains = pad(scores.permute(2, 0, 1).diff(dim=0).neg_(), (1, 0)).double().cumsum_(2)
    gains[:, :, 0] = -torch.inf
    # best_end[j, :, f] is the best end of token j, if token j + 1 ends at f. It overwrites gains[j] to save memory.
    best_end = gains.view(torch.int64)
    best = gains.new_zeros(batch_size, length)
    for token in range(token_count - 1):
        gains[token, :, 1:] += best
        best, best_end[token, :, 1:] = gains[token, :, :-1].cummax(1)
    best_end[:, :, 0] = 0
    is_token = torch.arange(1, token_count, device=scores.device)[:, None] < tokens
    positions = torch.arange(length + 1, device=scores.device)
    torch.where(is_token[..., None], best_end, positions, out=best_end)  # a padding token gets no frames

    # Follow the boundaries back from the last frame. A frame's token is the number of boundaries up to it.
    ends = [frames[:, None]]
    for token in reversed(range(token_count - 1)):
        ends.append(best_end[token].gather(1, ends[-1]))
    boundaries = torch.cat(ends, 1)
    is_inside = (boundaries < frames[:, None]).long()
    return boundaries.new_zeros(batch_size, length + 1).scatter_add_(1, boundaries, is_inside)[:, :-1].cumsum(1)


search = as_operator("search", best_paths, lambda scores, frames, tokens: frames.new_empty(scores.shape[:2]))
