"""Profiles a model quickly enough for each start of a run. Any model gets a profile."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from trainer.config.schema.model import DecoderConfig, ModelConfig
from trainer.models.spec import experts_of, spec_of
from trainer.planning import jobs, traced
from trainer.planning.profile import Activations, Part, Profile, Profiler
from trainer.strategies.blocks import find_blocks

log = logging.getLogger(__name__)


def profiler(config: ModelConfig, model: nn.Module, example: Any, size: int) -> Profiler:
    """Returns a profiler that always gives the model's profile for numbers of `size` bytes.

    That profile has no FLOPs if the model cannot be traced.
    """
    if isinstance(config, DecoderConfig) and isinstance(example, Tensor):
        return jobs.model_profiler(config, model, example)
    stacks = set(nn.ModuleList(experts_of(model)).parameters())
    countable = all(parameter.ndim <= 2 or parameter in stacks for parameter in model.parameters())
    tokens = example.get("input_ids") if isinstance(example, dict) else example
    if spec_of(model).shape and countable and isinstance(tokens, Tensor):
        profile = _of_hugging_face_decoder(model, tokens.shape[1], size)
    else:
        try:
            profile = traced.profile_on_meta(model, example, size)
        except Exception as error:  # Users' models may do anything, and training needs no trace.
            log.info("no MFU: the model does not run on the meta device (%r)", error)
            profile = _of_weights(model)
    return lambda size, stream_size: profile


def _of_weights(model: nn.Module) -> Profile:
    """Returns a profile with only what the parameters tell: no FLOPs and no activations."""
    blocks = find_blocks(model)
    total = _count(model.parameters())
    in_blocks = _count(nn.ModuleList(blocks).parameters())
    per_block = in_blocks / max(1, len(blocks))
    return Profile(
        before=Part(total - in_blocks),
        block=Part(per_block, tp_weights=per_block if spec_of(model).plan else 0),
        blocks=len(blocks),
        after=Part(),
        stream=0,
        scratch=0,
        trainable_share=_count(p for p in model.parameters() if p.requires_grad) / max(1, total),
    )


def _of_hugging_face_decoder(model: Any, tokens: int, size: int) -> Profile:
    """Counts a Hugging Face decoder's matrices. Tracing it would add seconds to each restart."""
    layers, width = spec_of(model).shape or (0, 0)
    *inner, head = (
        weight
        for module in model.modules()
        for weight in module.parameters(recurse=False)
        if weight.ndim == 2 and not isinstance(module, nn.Embedding)
    )
    profile = _of_weights(model)
    blocks = max(1, profile.blocks)
    stacks = list(nn.ModuleList(experts_of(model)).parameters())
    # As far as work and activations go, a token's experts are so many more matrices.
    inner += [stack[0] for stack in stacks] * spec_of(model).active_experts
    block = replace(
        profile.block,
        expert_weights=_count(stacks) / blocks,
        matmul=2 * _count(inner) * tokens / blocks,
        attention=2 * layers * width * tokens**2 / blocks,
        kept=Activations(
            tensor_parallel=size * tokens * sum(sum(weight.shape) for weight in inner) / blocks
        ),
    )
    return replace(
        profile,
        block=block,
        blocks=blocks,
        after=Part(matmul=2 * head.numel() * tokens),
        stream=size * tokens * width,
        outputs=tokens * len(head),
        vocabulary=len(head) if spec_of(model).returns_head else None,
    )


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
