"""Estimates the bytes of tensors that a rank holds.

What compiling saves is known for the built-in decoders only.
"""

from trainer.config.schema.custom import Custom
from trainer.config.schema.model import HFModelConfig
from trainer.planning.layouts import Layout, Stage

# What the allocator reserves beyond the tensors, in the gaps between them.
_GAPS = 0.025
# The bytes of a weight in NF4, with its share of a scale.
_NF4_SIZE = 36 / 64


def reserved(layout: Layout, stage: Stage) -> float:
    """Returns the bytes that the rank takes from its device at the fullest moment of a step."""
    if not layout.job.machine.is_gpu:
        return peak(layout, stage)
    # All-gathers have a stream of their own, whose two buffers no other stream can reuse.
    block = (layout.block_weights - layout.remote_experts) * layout.profile.weight_skew
    largest = max([block, *(part.weights / layout.tp_at_end(part) for part in stage.ends)])
    gathers = layout.shards > 1 and (layout.fsdp or layout.zero == 3)
    widened = 4 if layout.zero == 3 and layout.weight_size < 4 else 0  # To be reduced in fp32.
    buffers = (2 * layout.weight_size + widened) * largest * gathers
    return (1 + _GAPS) * peak(layout, stage) + buffers


def state(layout: Layout, stage: Stage) -> float:
    """Returns the bytes of weights, gradients and optimizer state, as the update begins."""
    gradients = _gradients(layout, stage)
    if layout.zero in (1, 2) and _accumulated_size(layout) > layout.weight_size:
        gradients /= 2  # What was accumulated in fp32 has been freed, and its flat copy is left.
    return _persistent(layout, stage) + gradients


def weights(layout: Layout, stage: Stage) -> float:
    """Returns the bytes of the weights that the model computes with, and of ZeRO's fp32 masters."""
    count = layout.weights(stage)
    size = layout.weight_size
    if not layout.zero:
        frozen = _base_share(layout)
        base_size: float = layout.job.size
        if getattr(layout.job.config.model, "quantize", None):  # Only the blocks are packed.
            packed = stage.blocks * layout.block_weights / count
            base_size += packed * (_NF4_SIZE - base_size)
        return (4 * (1 - frozen) + base_size * frozen) * count / layout.shards * layout.on_device
    has_masters = layout.on_device and (layout.zero < 3 or size < 4 or layout.offload)
    masters = 4 * _trained(layout, stage) if has_masters else 0
    return size * count / (layout.shards if layout.zero == 3 else 1) + masters


def saved(layout: Layout, stage: Stage) -> float:
    """Returns the bytes of this rank's shards in a checkpoint or a snapshot."""
    share = layout.profile.trainable_share if _has_base(layout) else 1
    stored = share * layout.weights(stage) / layout.shards
    return 4 * (stored + _kept_per_weight(layout, stage) * _trained(layout, stage))


def _has_base(layout: Layout) -> bool:
    model = layout.job.config.model
    return isinstance(model, HFModelConfig) and bool(model.lora_rank and model.pretrained)


def _base_share(layout: Layout) -> float:
    """The share of the weights that lie frozen under LoRA, and so need no copy in fp32."""
    profile = layout.profile
    return 1 - profile.trainable_share if _has_base(layout) and profile.castable else 0


def _trained(layout: Layout, stage: Stage) -> float:
    """How many weights this rank's optimizer updates."""
    return layout.weights(stage) * layout.profile.trainable_share / layout.shards


def _persistent(layout: Layout, stage: Stage) -> float:
    """Returns the bytes of the weights and the optimizer's state, which stay between steps."""
    kept = _kept_per_weight(layout, stage)
    return weights(layout, stage) + 4 * kept * _trained(layout, stage) * layout.on_device


def _kept_per_weight(layout: Layout, stage: Stage) -> float:
    """How many numbers the optimizer and the weight average keep for each trained weight."""
    copies = layout.job.moments + (1 if layout.job.config.train.ema else 0)
    if layout.muon:  # It keeps one moment for the blocks' matrices, where AdamW has two.
        copies -= stage.blocks * layout.block_weights / layout.weights(stage)
    return copies


def _accumulated_size(layout: Layout) -> int:
    """The bytes of a number in ZeRO's gradients, which add up several passes in fp32."""
    return 4 if layout.passes > 1 else layout.weight_size


def _gradients(layout: Layout, stage: Stage) -> float:
    # ZeRO-1 and 2 keep the reduced gradient beside its flat copy in fp32.
    reduced = _accumulated_size(layout) if layout.zero else 0
    fp32 = 4 if layout.zero < 3 else 0
    return (reduced + fp32) * _trained(layout, stage) * layout.on_device


def peak(layout: Layout, stage: Stage) -> float:
    """Returns the bytes at the fullest moment of a step.

    That is the loss, the last block's backward pass, or the update.
    """
    profile = layout.profile
    size = layout.weight_size
    samples = layout.samples
    trainable = profile.trainable_share
    tp = layout.tp
    last = stage.rank == layout.pp - 1
    count = layout.gathered_weights(stage)
    ends = layout.end_weights(stage)
    block = (layout.block_weights - layout.remote_experts) * profile.weight_skew
    base = _persistent(layout, stage)
    gradients = _gradients(layout, stage)
    stream = profile.stream / (tp if layout.sequence_parallel else 1)

    # Bytes beside the state: `held` through all passes, `working` and `reducing` in a block's
    # backward pass, and `closing` at the end of the step.
    held = 0.0
    reducing = 0.0
    working = size * trainable * block
    closing = size * trainable * ends
    if layout.fsdp and layout.pp > 1:
        held = (size + 4 * trainable) * count
        closing = 4 * trainable * max(block, ends)
    elif layout.fsdp or layout.zero == 3:
        held = size * ends
        if layout.passes > 1 or layout.zero == 3:
            held += gradients
        working = (2 + trainable) * size * block
        if layout.keeps_gathered:
            held += size * (count - ends)
            working = trainable * size * block
        reducing = 4 * trainable * block
        closing = (size + 4) * trainable * ends + 4 * trainable * block
    elif layout.zero:
        unsharded = layout.zero == 1 or layout.pp > 1
        held = _accumulated_size(layout) * trainable * count / (1 if unsharded else layout.shards)
    elif layout.passes > 1 or layout.dp > 1:
        held = gradients
    # Autocast's copies of the weights.
    casts = layout.job.size * count * (1 - _base_share(layout)) if size != layout.job.size else 0
    # A pipeline has a buffer for each micro-batch that it receives, forwards and backwards.
    if layout.pp > 1:
        buffers = layout.passes if layout.fsdp else 2
        inputs = 2 * layout.stages_per_rank
        if layout.pp <= 2:  # Each rank has an end of the model, which receives one way only.
            inputs -= 1
        held += samples * stream * buffers * inputs

    fused = profile.block.fused_kept if layout.compiled else None
    full = (fused or profile.block.kept).on_rank(tp, layout.sequence_parallel)
    if layout.cp > 1:  # Attention's output is kept both before and after its all-to-all.
        full += profile.stream * layout.job.size / size / tp
    selected = stream + _selected(layout)
    per_block = {False: full, "selective": selected, True: stream}[layout.recompute]
    outside = sum(part.kept.on_rank(tp, False) for part in stage.ends)
    kept = samples * (stage.blocks * per_block * _in_flight(layout, stage) + outside)
    recomputed = full * profile.kept_skew - per_block if layout.recompute else 0
    backward = samples * (recomputed + profile.scratch / tp + 2 * profile.stream) + working
    backward += max(0, reducing - samples * per_block)  # The block before has freed what it kept.
    loss = 0.0
    head = 0.0
    if last:
        loss = _loss(layout)
        head = size * trainable * profile.after.weights / layout.tp_at_end(profile.after)

    at_loss = held + casts + kept + loss
    in_backward = held + (0 if layout.recompute else casts) + kept + backward + head
    at_update = max(held, gradients + (size * ends if layout.fsdp else 0)) + closing
    if layout.muon:  # The updates, the whole matrices that this rank owns, and a transfer's buffer.
        at_update += 3 * layout.job.size * _trained(layout, stage)
    return base + max(at_loss, in_backward, at_update)


def _selected(layout: Layout) -> float:
    """The bytes of a sample that selective recomputation keeps in a block, beside its input."""
    profile = layout.profile
    fused = profile.block.fused_selected if layout.compiled else None
    kept = (fused or profile.block.selected).on_rank(layout.tp, layout.sequence_parallel)
    # The results of its collectives, in streams. A compiled graph drops those it has no use for.
    streams = 2.0 * profile.active_experts * (layout.ep > 1)
    if layout.tp > 1 and layout.fsdp:
        streams += (1 if layout.compiled else 2) * (1 if layout.sequence_parallel else layout.tp)
    if layout.cp > 1:
        streams += 1 if layout.compiled else 2.5
    return kept + streams * profile.stream * layout.job.size / layout.weight_size / layout.tp


def _in_flight(layout: Layout, stage: Stage) -> float:
    """How many micro-batches' activations the rank holds at once."""
    behind = layout.pp - stage.rank
    if layout.stages_per_rank > 1:
        return min(layout.passes, (2 * behind - 1 + layout.pp) / 2)
    return layout.passes if layout.schedule == "gpipe" else min(layout.passes, behind)


def _loss(layout: Layout) -> float:
    """Returns the bytes that computing the loss of one micro-batch takes."""
    profile = layout.profile
    size = layout.job.size
    tp = layout.tp_at_end(layout.profile.after)
    logits = layout.samples * profile.outputs / tp
    tokens = profile.vocabulary and layout.job.config.train.tokens_at_once(profile.vocabulary)
    tokens = None if isinstance(layout.job.config.task, Custom) else tokens
    if tokens and profile.vocabulary and tp == 1 and tokens * profile.vocabulary < logits:
        count = profile.after.weights * profile.trainable_share
        if layout.compiled:  # One kernel turns the logits into their gradient.
            return size * tokens * profile.vocabulary * 2 + 4 * count
        return (size + 9) * tokens * profile.vocabulary + 4 * count
    # The log-probabilities, their gradient and that of the logits, all in fp32. TP adds a copy.
    return (12 if tp == 1 else 16) * logits + size * profile.after.weights / tp
