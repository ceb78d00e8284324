"""Describes a model's costs to the planner. All amounts are for one sample of the whole model."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trainer.config.schema.model import DecoderConfig, LlamaConfig


@dataclass(frozen=True)
class Activations:
    """Bytes kept for the backward pass, by what tensor parallelism does to them."""

    # Split among the tensor-parallel ranks.
    tensor_parallel: float = 0
    # Split only under sequence parallelism.
    sequence_parallel: float = 0
    replicated: float = 0

    def on_rank(self, tp: int, sequence_parallel: bool) -> float:
        """Returns the bytes that one of `tp` tensor-parallel ranks keeps."""
        sp = tp if sequence_parallel else 1
        return self.tensor_parallel / tp + self.sequence_parallel / sp + self.replicated


@dataclass(frozen=True)
class Part:
    """The weights, work and activations of a block, or of what precedes or follows the blocks."""

    weights: float = 0
    # Those of them that tensor parallelism splits.
    tp_weights: float = 0
    # Those that expert parallelism deals out.
    expert_weights: float = 0
    # FLOPs of the forward pass, in which each token meets only its active experts.
    matmul: float = 0
    attention: float = 0
    # Bytes that the other kernels move in both passes, one by one and when compiled.
    traffic: float = 0
    fused_traffic: float = 0
    kept: Activations = field(default_factory=Activations)
    # Under selective checkpointing: what is kept beside the input, and the FLOPs done again.
    selected: Activations = field(default_factory=Activations)
    redone: float = 0
    # What is kept when compiled, where that is known.
    fused_kept: Activations | None = None
    fused_selected: Activations | None = None


@dataclass(frozen=True)
class Profile:
    """A model as the planner sees it: repeated blocks, and what comes before and after them."""

    before: Part
    # The mean of the blocks.
    block: Part
    blocks: int
    after: Part
    # Bytes of a block's input, and of the gradients that are under way within one.
    stream: float
    scratch: float
    # The largest block's activations, and its weights, as multiples of the mean block's.
    kept_skew: float = 1
    weight_skew: float = 1
    # Weights that `before` and `after` share, and both count.
    tied: float = 0
    trainable_share: float = 1
    # None unless a sample is text.
    tokens: int | None = None
    # How many numbers the model returns, such as logits.
    outputs: float = 0
    # Set if the loss can be made in chunks.
    vocabulary: int | None = None
    sequence_parallel: bool = False
    active_experts: int = 0
    # Whether FSDP and ZeRO can hold its weights in 16 bits.
    castable: bool = True

    @property
    def parameters(self) -> float:
        """The number of the model's weights, with tied ones counted once."""
        return (
            self.before.weights + self.blocks * self.block.weights + self.after.weights - self.tied
        )

    @property
    def flops(self) -> float:
        """The FLOPs of both passes as a run's MFU counts them: attention without causal saving."""
        return self.flops_of(1)

    def flops_of(self, share: float, attended: float | None = None) -> float:
        """As `flops`, for a sample that has only this `share` of the tokens.

        A token attends within a document that has the `attended` share, by default the same.
        """
        attended = attended or share
        parts = (self.before, *itertools.repeat(self.block, self.blocks), self.after)
        return share * sum(
            (2 + self.trainable_share) * part.matmul + 6 * attended * part.attention
            for part in parts
        )


# Gives a model's profile for the bytes of a number in a matmul, and in the residual stream.
Profiler = Callable[[int, int], Profile]


def of_decoder(
    model: DecoderConfig, vocabulary: int, tokens: int, size: int, stream_size: int
) -> Profile:
    """Computes the profile of a built-in GPT or Llama from its config.

    A number takes `size` bytes in a matmul, and `stream_size` in the residual stream.
    """
    llama = isinstance(model, LlamaConfig)
    mixture = model if isinstance(model, LlamaConfig) and model.experts else None
    width = model.width
    hidden = 0 if mixture else model.mlp_width
    kv_heads = getattr(model, "kv_heads", None) or model.heads
    queries = model.heads * model.head_dim
    keys = kv_heads * model.head_dim
    qkv = queries + 2 * keys
    rotated = queries + keys if llama else 0
    head_norms = 2 * model.head_dim * getattr(model, "qk_norm", False)
    up_projections = 2 if llama else 1
    matrices = width * (qkv + queries + (up_projections + 1) * hidden)
    biases = qkv + up_projections * hidden if model.bias else 0
    norm = width * (2 if model.bias and not llama else 1)
    # The bytes of one feature over all tokens of a sample.
    feature = size * tokens
    stream = stream_size * tokens * width
    embedding = vocabulary * width
    # Under autocast, the gate and the up projection each keep a 16-bit copy of their input.
    inputs = 3 if llama and stream_size != size else 2
    dropout_masks = 2 * width * tokens if model.dropout else 0
    kept = Activations(
        tensor_parallel=feature * (qkv + rotated + queries + 2 * up_projections * hidden),
        sequence_parallel=2 * stream + dropout_masks,
        replicated=feature * inputs * width,
    )
    block = Part(
        weights=matrices + biases + 2 * norm + head_norms + 2 * width * model.bias,
        tp_weights=matrices + biases,
        matmul=2 * matrices * tokens,
        attention=2 * queries * tokens**2,
        # Counted kernel by kernel: norms and sums, changes of layout, activation, rotation in fp32.
        traffic=24 * stream + feature * (6 * width + (14 if llama else 5) * hidden + 54 * rotated),
        fused_traffic=12 * stream
        + feature * (4 * width + (8 if llama else 5) * hidden + 4 * rotated),
        kept=kept,
        # The compiler computes SiLU again, and the gate and up projections share their input.
        fused_kept=replace(
            kept,
            tensor_parallel=kept.tensor_parallel - feature * hidden * llama,
            replicated=feature * 2 * width,
        ),
        selected=Activations(
            tensor_parallel=feature * (qkv + queries + hidden), replicated=feature * width * llama
        ),
        # The last matmul's result is of no use to the backward pass.
        fused_selected=Activations(tensor_parallel=feature * (qkv + queries + hidden)),
        redone=2 * tokens * width * (queries + hidden * llama),
    )
    position_table = 0 if llama else model.context * width
    logits = vocabulary * tokens
    profile = Profile(
        before=Part(weights=embedding + position_table, tp_weights=embedding),
        block=block,
        blocks=model.layers,
        after=Part(
            weights=embedding + norm,
            tp_weights=embedding,
            matmul=2 * embedding * tokens,
            traffic=logits * (3 * size + 32),
            fused_traffic=logits * 4 * size,
            kept=Activations(replicated=stream + feature * width),
        ),
        stream=stream,
        scratch=feature * up_projections * hidden,
        tied=embedding if model.tie else 0,
        tokens=tokens,
        outputs=logits,
        vocabulary=vocabulary,
        sequence_parallel=True,
    )
    return _with_experts(profile, mixture, feature, tokens) if mixture else profile


def _with_experts(profile: Profile, model: LlamaConfig, feature: int, tokens: int) -> Profile:
    """Adds a mixture of experts to blocks that have no MLP. It is never cut by `tp`."""
    experts = model.experts or 0
    active = model.experts_per_token
    width = model.width
    hidden = model.mlp_width
    router = experts * width
    work = 2 * tokens * (router + active * 3 * width * hidden)
    # Each copy of a token keeps its input and output, and four stages of the gated activation.
    # The router keeps its input and its scores in fp32.
    kept = feature * active * (2 * width + 4 * hidden) + 4 * tokens * (width + experts)
    traffic = feature * active * (18 * width + 14 * hidden)

    def more(before: Activations) -> Activations:
        # The dense MLP's input was counted as gathered for `tp`.
        replicated = feature * width
        return replace(
            before, sequence_parallel=before.sequence_parallel + kept, replicated=replicated
        )

    block = profile.block
    block = replace(
        block,
        weights=block.weights + router + experts * 3 * width * hidden,
        expert_weights=experts * 3 * width * hidden,
        matmul=block.matmul + work,
        traffic=block.traffic + traffic,
        fused_traffic=block.fused_traffic + feature * active * (10 * width + 8 * hidden),
        kept=more(block.kept),
        fused_kept=more(block.fused_kept or block.kept),
        redone=block.redone + work,
    )
    scratch = feature * active * 2 * max(width, 2 * hidden)
    return replace(profile, block=block, scratch=scratch, active_experts=active)
