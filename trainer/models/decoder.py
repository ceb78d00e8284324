"""The layers that the GPT-2 and Llama styles of decoder share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.schema.model import DecoderConfig
from trainer.data.batching.boundaries import Boundaries
from trainer.models.attention import causal, within_documents
from trainer.models.experts import Experts
from trainer.models.plan import SplitPlan
from trainer.models.spec import ModelSpec, declare


def dropout(probability: float) -> nn.Module:
    """A dropout layer, or the identity if `probability` is 0."""
    return nn.Dropout(probability) if probability else nn.Identity()


class Attention(nn.Module):
    """Causal attention. `qkv` holds, for each key/value head, its queries, its key and its value.

    That order makes one matmul of three, and any run of its rows is a set of whole heads.
    """

    def __init__(
        self,
        config: DecoderConfig,
        kv_heads: int,
        rotary: nn.Module | None,
        head_norm: Callable[[], nn.Module] | None = None,
    ) -> None:
        """`head_norm` makes the norms of each head's queries and keys."""
        super().__init__()
        self.head_size = config.head_dim
        self.group = config.heads // kv_heads
        self.dropout = config.dropout
        self.qkv = nn.Linear(
            config.width, (config.heads + 2 * kv_heads) * self.head_size, config.bias
        )
        self.out = nn.Linear(config.heads * self.head_size, config.width, config.bias)
        self.q_norm: Any = head_norm and head_norm()
        self.k_norm: Any = head_norm and head_norm()
        self.rotary = rotary

    def forward(self, x: Tensor, boundaries: Boundaries | None = None) -> Tensor:
        """Applies causal self-attention to `x`, which is `[batch, time, width]`."""
        size = self.head_size
        groups = self.qkv(x).unflatten(-1, (-1, (self.group + 2) * size))
        q, k, v = groups.split([self.group * size, size, size], dim=-1)
        if self.group > 1:
            q = q.reshape(*q.shape[:2], -1, size)
        if self.q_norm is not None:  # Under autocast, the norms' weights have more bits.
            q = self.q_norm(q.type_as(self.q_norm.weight)).type_as(v)
            k = self.k_norm(k.type_as(self.k_norm.weight)).type_as(v)
        if self.rotary is not None:
            q = self.rotary(q, boundaries)
            k = self.rotary(k, boundaries)
        dropout = self.dropout if self.training else 0.0
        if boundaries is not None:
            return self.out(within_documents(q, k, v, boundaries, dropout).flatten(2))
        return self.out(causal(q, k, v, dropout).flatten(2))


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(
        self, attention: Attention, mlp: nn.Module, norm: Callable[[], nn.Module], drop: float
    ) -> None:
        super().__init__()
        self.attention_norm = norm()
        self.attention = attention
        self.mlp_norm = norm()
        self.mlp = mlp
        self.dropout = dropout(drop)

    def forward(self, x: Tensor, boundaries: Boundaries | None = None) -> Tensor:
        """Adds the attention's output to the residual stream, and then the MLP's."""
        x = x + self.dropout(self.attention(self.attention_norm(x), boundaries))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Embedding(nn.Module):
    """The token embedding, with learned positions if the model has them."""

    def __init__(self, config: DecoderConfig, vocab_size: int, learned_positions: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, config.width)
        self.positions = nn.Embedding(config.context, config.width) if learned_positions else None
        self.dropout = dropout(config.dropout)

    def forward(self, tokens: Tensor, boundaries: Boundaries | None = None) -> Tensor:
        """Maps tokens `[batch, time]` to vectors `[batch, time, width]`."""
        x = self.tokens(tokens)
        if self.positions is not None and boundaries is not None:
            x = x + self.positions(boundaries.positions)
        elif self.positions is not None:
            x = x + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.dropout(x)


class Decoder(nn.Module):
    """A decoder-only transformer, which declares its `ModelSpec`."""

    def __init__(
        self, config: DecoderConfig, embed: Embedding, blocks: list[Block], norm: nn.Module
    ) -> None:
        super().__init__()
        self.config = config
        self.embed = embed
        self.blocks = nn.ModuleList(blocks)
        self.norm = norm
        self.head = nn.Linear(config.width, embed.tokens.num_embeddings, bias=False)
        if config.tie:
            self.head.weight = embed.tokens.weight
        plan = SplitPlan(
            before=["embed"],
            blocks="blocks",
            after=["norm", "head"],
            columns=[
                "attention.qkv",
                *(f"mlp.{n}" for n in ("gate", "up") if hasattr(blocks[0].mlp, n)),
            ],
            rows=["attention.out", *(["mlp.down"] if hasattr(blocks[0].mlp, "down") else [])],
            per_head=["attention.q_norm", "attention.k_norm"] if blocks[0].attention.q_norm else [],
            heads=config.heads // blocks[0].attention.group,
            embedding="embed.tokens",
            head="head",
            sequence_parallel=True,
        )
        spec = ModelSpec(
            plan=plan,
            head="head",
            returns_head=True,
            shape=(config.layers, config.width),
            boundary_takers=["", "embed", *(f"blocks.{n}" for n in range(config.layers))],
            heads=config.heads,
            attention_dropout=bool(config.dropout),
            head_size=config.head_dim,
            causal=True,
            experts=[name for name, one in self.named_modules() if isinstance(one, Experts)],
            initial_values=self.initial_values,
        )
        spec.active_experts = getattr(config, "experts_per_token", 0) if spec.experts else 0
        declare(self, spec)

    def forward(self, tokens: Tensor, boundaries: Boundaries | None = None) -> Tensor:
        """Maps tokens `[batch, time]` to logits `[batch, time, vocabulary]`."""
        x = self.embed(tokens, boundaries)
        for block in self.blocks:
            x = block(x, boundaries)
        return self.head(self.norm(x))

    def initial_values(self, name: str, block: Tensor, generator: torch.Generator) -> None:
        """Fills `block`, a flat slice of the parameter `name`, with its initial values.

        It is GPT-2's scheme, except that in the transformer blocks the standard deviation scales
        with the width. GPT-2's 0.02 suits a width of 1,000.
        """
        if name.endswith("bias"):
            block.zero_()
        elif name.endswith("norm.weight"):
            block.fill_(1)
        else:
            # Capped, or narrow blocks drown the embedding, and rounding errors grow fast.
            scaled = min(0.04, math.sqrt(0.4 / self.config.width))
            std = scaled if name.startswith("blocks.") else 0.02
            # These add up in the residual stream.
            if name.endswith(("out.weight", "down.weight", "down_proj")):
                std /= math.sqrt(2 * self.config.layers)
            block.normal_(0, std, generator=generator)
