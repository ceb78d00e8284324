"""Rewires a Llama-family model as a chain of one-tensor modules, so that it can be split.

The library's own layers still do the arithmetic.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.schema.model import HFModelConfig
from trainer.data.batching.boundaries import Boundaries
from trainer.models.architectures import known
from trainer.models.hf.attention import uses_sdpa
from trainer.models.spec import ModelSpec


class _RotaryTables(nn.Module):
    """The rotary cosines and sines, as tables.

    DeepSpeed rounds buffers to 16 bits, which the frequencies would not survive.
    """

    def __init__(self, rotary: nn.Module, context: int) -> None:
        super().__init__()
        cos, sin = rotary(torch.zeros(1), torch.arange(context)[None])
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)


class _Attention:
    """A mixin that lets the library's attention take and return one tensor."""

    angles: Any

    def forward(self, x: Any = None, boundaries: Boundaries | None = None, **others: Any) -> Any:
        """Calls the library's attention with the rotary tables and no mask."""
        if others:
            return super().forward(**others)  # type: ignore[misc]
        tables = (self.angles.cos, self.angles.sin)
        if boundaries is None:
            angles = [table[:, : x.shape[1]].to(x.dtype) for table in tables]
        else:
            angles = [table[0][boundaries.positions].to(x.dtype) for table in tables]
        return super().forward(x, angles, None, boundaries=boundaries)[0]  # type: ignore[misc]


class _Layer:
    """A mixin that lets the library's decoder layer take and return one tensor."""

    def forward(self: Any, x: Tensor, boundaries: Boundaries | None = None, **others: Any) -> Any:
        """Adds the attention's output to the residual stream, and then the MLP's."""
        if others:
            return super().forward(x, **others)  # type: ignore[misc]
        x = x + self.self_attn(self.input_layernorm(x), boundaries)
        return x + self.mlp(self.post_attention_layernorm(x))


class _Model:
    """A mixin that makes the model's forward pass a plain chain of its modules."""

    def forward(
        self: Any, input_ids: Any = None, *, boundaries: Boundaries | None = None, **others: Any
    ) -> Tensor:
        """Maps tokens `[batch, time]` to logits `[batch, time, vocabulary]`.

        With `others`, such as an attention mask, it runs the library's own forward pass.
        """
        if others:
            return super().forward(input_ids, **others).logits  # type: ignore[misc]
        x = self.model.embed_tokens(input_ids)
        for layer in self.model.layers:
            x = layer(x, boundaries)
        return self.lm_head(self.model.norm(x))


def make_splittable(model: Any, config: HFModelConfig, spec: ModelSpec) -> bool:
    """Rewires `model` and completes the plan of its blocks, or returns False if it cannot."""
    settings = model.config
    blocks = spec.block_plan
    # Only the fused kernel is causal without a mask, and it knows no window.
    if (
        not known(settings).chain
        or not blocks
        or not uses_sdpa(settings)
        or (getattr(settings, "sliding_window", None) or config.context) < config.context
    ):
        return False
    layers = model.model.layers
    embedding = model.model.embed_tokens
    angles = _RotaryTables(model.model.rotary_emb, config.context)
    for layer in layers:
        layer.self_attn.angles = angles
    _mix_in(_Attention, [layer.self_attn for layer in layers])
    _mix_in(_Layer, list(layers))
    _mix_in(_Model, [model])
    # DTensor would take the padding row's number for that of a row of its own shard.
    keep_unsharded = embedding.padding_idx is not None
    if spec.takes_boundaries:
        spec.boundary_takers += [f"{blocks.blocks}.{number}" for number in range(len(layers))]
    spec.plan = replace(
        blocks,
        before=["model.embed_tokens"],
        after=["model.norm", "lm_head"],
        embedding=None if keep_unsharded else "model.embed_tokens",
        head=None if keep_unsharded and model.lm_head.weight is embedding.weight else "lm_head",
        # It gives each rank its own dropout, and all have to draw the same for a column's adapter.
        sequence_parallel=not (config.lora_rank and config.lora_dropout),
    )
    return True


def _mix_in(mixin: type, modules: list[nn.Module]) -> None:
    kind = type(type(modules[0]).__name__, (mixin, type(modules[0])), {})
    for module in modules:
        module.__class__ = kind
