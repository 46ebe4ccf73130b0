"""The text encoder (VITS, section 2.5.2): a transformer that gives each token a Gaussian prior."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn

from tenuto.models.base import CheckpointedBlock
from tenuto.models.vits.layers import ChannelNorm

RELATIVE_WINDOW = 4  # tokens further apart than this get no relative position embedding


class Attention(nn.Module):
    """Self-attention with relative position representations (Shaw et al., 2018; arXiv 1803.02155)."""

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
        # Relative positions affect only a band around the diagonal. Indexing that band takes (L, 9), not (L, L).
        length = x.shape[-1]
        offsets = torch.arange(-RELATIVE_WINDOW, RELATIVE_WINDOW + 1, device=x.device)
        neighbours = torch.arange(length, device=x.device)[:, None] + offsets
        clamped = neighbours.clamp(0, length - 1)
        band, inside = clamped.expand(x.shape[0], self.heads, -1, -1), clamped == neighbours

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
    """As in YourTTS (Casanova et al., 2021; arXiv 2112.02418), a language embedding is concatenated to each token."""

    def __init__(self, symbols: int, channels: int, layers: list[EncoderLayer]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, channels)
        nn.init.normal_(self.embedding.weight, std=channels**-0.5)
        self.layers = nn.ModuleList(layers)

    def forward(self, ids: Tensor, mask: Tensor, language: Tensor | None) -> Tensor:
        """Token ids (B, L) -> the last hidden state (B, C, L)."""
        x: Tensor = self.embedding(ids).transpose(1, 2) * math.sqrt(self.embedding.embedding_dim)
        if language is not None:
            x = torch.cat([x, language.expand(-1, -1, x.shape[-1])], 1)
        x = x * mask
        for layer in self.layers:
            x = layer(x, mask)
        return x


class PriorEncoder(TextEncoder):
    def __init__(self, symbols: int, channels: int, layers: list[EncoderLayer], width: int, latent: int) -> None:
        super().__init__(symbols, channels, layers)
        self.output = nn.Conv1d(width, 2 * latent, 1)

    def project(self, state: Tensor, mask: Tensor) -> Tensor:
        """The mean and the log standard deviation of each token's prior, (B, 2 x latent, L)."""
        prior: Tensor = self.output(state).float() * mask
        return prior
