"""From tokens to a Gaussian prior for each: a transformer with relative positions."""

import math
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from tenuto.models.base import CheckpointedBlock
from tenuto.models.vits.layers import ChannelNorm

RELATIVE_WINDOW = 4  # tokens further apart than this have no position signal at all


class Encoded(NamedTuple):
    state: Tensor  # (B, C, L)
    mean: Tensor  # (B, latent, L)
    log_scale: Tensor


class Attention(nn.Module):
    def __init__(self, channels: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, width = heads, channels // heads
        self.query, self.key, self.value, self.output = (nn.Conv1d(channels, channels, 1) for _ in range(4))
        for conv in (self.query, self.key, self.value):
            nn.init.xavier_uniform_(conv.weight)
        self.relative_keys = nn.Parameter(torch.randn(1, 2 * RELATIVE_WINDOW + 1, width) / math.sqrt(width))
        self.relative_values = nn.Parameter(torch.randn(1, 2 * RELATIVE_WINDOW + 1, width) / math.sqrt(width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = (
            rearrange(conv(x), "b (h c) l -> b h l c", h=self.heads) for conv in (self.query, self.key, self.value)
        )
        query = query / math.sqrt(query.shape[-1])
        # Positions touch only a band around the diagonal, so they cost (L, 9) and not a second (L, L).
        length = x.shape[-1]
        wanted = torch.arange(length, device=x.device)[:, None] + torch.arange(
            -RELATIVE_WINDOW, RELATIVE_WINDOW + 1, device=x.device
        )
        band = wanted.clamp(0, length - 1).expand(x.shape[0], self.heads, -1, -1)
        inside = (wanted >= 0) & (wanted < length)

        by_position = (query @ self.relative_keys.transpose(1, 2)) * inside
        scores = (query @ key.transpose(2, 3)).scatter_add_(-1, band, by_position)
        weights = self.dropout(scores.masked_fill_(mask[:, None] == 0, -1e4).softmax(-1, dtype=torch.float32))
        mixed = weights @ value + (weights.gather(-1, band) * inside) @ self.relative_values
        output: Tensor = self.output(rearrange(mixed, "b h l c -> b (h c) l"))
        return output


class EncoderLayer(CheckpointedBlock):
    def __init__(self, channels: int, hidden_channels: int, heads: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(channels, heads, dropout)
        self.attention_norm = ChannelNorm(channels)
        self.expand = nn.Conv1d(channels, hidden_channels, kernel, padding=kernel // 2)
        self.project = nn.Conv1d(hidden_channels, channels, kernel, padding=kernel // 2)
        self.output_norm = ChannelNorm(channels)
        self.dropout = nn.Dropout(dropout)

    def _forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.attention(x, mask))) * mask
        hidden = self.dropout(self.expand(x).relu()) * mask
        output: Tensor = self.output_norm(x + self.dropout(self.project(hidden))) * mask
        return output


class TextEncoder(nn.Module):
    """As in Coqui's VITS, the language's embedding is joined to every token's, which widens the layers."""

    def __init__(self, symbols: int, channels: int, layers: list[EncoderLayer], width: int, latent: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, channels)
        nn.init.normal_(self.embedding.weight, std=channels**-0.5)
        self.layers = nn.ModuleList(layers)
        self.output = nn.Conv1d(width, 2 * latent, 1)

    def forward(self, ids: Tensor, mask: Tensor, language: Tensor | None) -> Encoded:
        x = self.embedding(ids).transpose(1, 2) * math.sqrt(self.embedding.embedding_dim)
        if language is not None:
            x = torch.cat([x, language.expand(-1, -1, x.shape[-1])], 1)
        x = x * mask
        for layer in self.layers:
            x = layer(x, mask)
        return Encoded(x, *(self.output(x).float() * mask).chunk(2, 1))
