"""Llama style: rotary positions, grouped-query attention, RMS norm and SwiGLU."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config.schema.model import LlamaConfig
from trainer.data import DataInfo
from trainer.data.batching.boundaries import Boundaries
from trainer.models import output_size
from trainer.models.decoder import Attention, Block, Decoder, Embedding
from trainer.models.experts import MixtureOfExperts
from trainer.models.initial import empty_parameters


class Rotary(nn.Module):
    """Rotary position embeddings, from tables of cosines and sines."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        size = config.head_dim
        frequencies = config.rope_theta ** (-torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(config.context), frequencies)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x: Tensor, boundaries: Boundaries | None = None) -> Tensor:
        """Rotates `x`, which is `[batch, time, heads, head size]`, by each position's angles."""
        positions = slice(x.shape[1]) if boundaries is None else boundaries.positions
        cos = self.cos[positions].unsqueeze(-2)
        sin = self.sin[positions].unsqueeze(-2)
        a, b = x.float().chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).type_as(x)


class SwiGLU(nn.Module):
    """Llama's gated feed-forward layer."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        hidden = config.mlp_width
        self.gate = nn.Linear(config.width, hidden, config.bias)
        self.up = nn.Linear(config.width, hidden, config.bias)
        self.down = nn.Linear(hidden, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Projects up, multiplies by the SiLU of the gate, and projects back down."""
        return self.down(F.silu(self.gate(x)) * self.up(x))


@empty_parameters()
def build(config: LlamaConfig, info: DataInfo) -> Decoder:
    """Builds a Llama style decoder, with its parameters on the meta device."""
    vocab_size = output_size("model.vocab_size", config.vocab_size, info.vocab_size)
    norm = functools.partial(nn.RMSNorm, config.width, eps=1e-5)
    head_norm = functools.partial(nn.RMSNorm, config.head_dim, eps=1e-5) if config.qk_norm else None
    rotary = Rotary(config)
    kv_heads = config.kv_heads or config.heads
    mlp = MixtureOfExperts if config.experts else SwiGLU
    blocks = [
        Block(Attention(config, kv_heads, rotary, head_norm), mlp(config), norm, config.dropout)
        for _ in range(config.layers)
    ]
    return Decoder(config, Embedding(config, vocab_size, learned_positions=False), blocks, norm())
