"""Estimates a step's time from arithmetic, memory traffic, messages and a pipeline's idle time."""

from trainer.planning.layouts import Layout, Stage
from trainer.planning.profile import Part

# What kernels reach of the memory's speed, and collectives of a link's.
_BANDWIDTH_SHARE = 0.8
# Seconds for one hop of a ring, within a node and between nodes; and for any message of gloo.
_HOP = 2e-6
_FABRIC_HOP = 6e-6
_GLOO = 3e-4
# What a collective that runs beside the kernels still takes from them.
_INTERFERENCE = 0.1
# An assumption: what a GPU loses under DeepSpeed, whose host waits for it and so lets its queue
# run empty. Where the engines would otherwise tie, it decides for the one that never waits.
_HOST_WAITS = 0.02
# Bytes a second between a GPU and its host, and through the host's memory for one rank.
HOST_LINK = 25e9
_HOST_MEMORY = 20e9
# Seconds that Python takes to issue both passes of a block, and what a layout adds to that.
_ISSUE = {"eager": 1e-3, "compiled": 4e-4, "gathered": 1e-3, "hooked": 5e-4, "tp": 2e-3}
# Idle passes, for each stage beyond the first.
_BUBBLE = {None: 0, "gpipe": 1, "1f1b": 1, "interleaved": 1 / 2, "zero_bubble": 1 / 4}


def step_seconds(layout: Layout) -> float:
    """Returns the estimated seconds of one optimizer step."""
    passes = layout.passes + (layout.pp - 1) * _BUBBLE[layout.schedule]
    one_pass = layout.largest(_pass)
    closing = max(_closing(layout, stage, one_pass) for stage in layout.stages)
    waits = _HOST_WAITS if layout.zero and layout.job.machine.is_gpu else 0
    return (passes * one_pass + closing) * (1 + waits)


def _pass(layout: Layout, stage: Stage) -> float:
    """Returns the seconds of one micro-batch's forward and backward pass."""
    profile = layout.profile
    tp = layout.tp
    machine = layout.job.machine
    weights = layout.gathered_weights(stage)
    size = layout.weight_size
    trainable = profile.trainable_share
    work = stage.blocks * _kernels(layout, profile.block, tp, layout.recompute)
    work += sum(_kernels(layout, part, layout.tp_at_end(part), False) for part in stage.ends)
    # Three matmuls read each weight; autocast converts it and its gradient, which is then added up.
    casts = 12 if size != layout.job.size else 0
    moved = 3 * layout.job.size + casts + (size + 8) * trainable
    work += _through_memory(layout, moved * weights)
    if tp > 1:  # Each block waits for four all-reduces, and for some again when it recomputes.
        reductions = (
            4 + {False: 0, "selective": 1 if layout.fsdp else 1.5, True: 1.5}[layout.recompute]
        )
        stream = layout.samples * profile.stream * layout.job.size / size
        work += stage.blocks * reductions * 2 * _ring(layout, stream, tp, 1)
    work += stage.blocks * _all_to_alls(layout)
    gathers = layout.zero == 3 or (layout.fsdp and layout.pp == 1)
    issuing = stage.blocks * _issue_seconds(layout, gathers)
    work = max(work, issuing) if machine.is_gpu else work + issuing
    if layout.pp > 1:
        sent = layout.samples * profile.stream / (tp if layout.sequence_parallel else 1)
        stride = layout.job.ranks // layout.pp
        work += layout.stages_per_rank * 2 * _ring(layout, 2 * sent, 2, stride)
    reduced = 4 * trainable
    if gathers:
        sent = reduced + size * (1 / layout.passes if layout.keeps_gathered else 2)
    elif layout.zero == 2:
        sent = 2 * reduced
    else:
        sent = 0
    if gathers and layout.offload:
        work += (8 + 4 * trainable) * weights / layout.shards / HOST_LINK
    messages = 3 * (stage.blocks + 1)
    # A rank's own experts are gathered from only the ranks that run the same.
    own = stage.blocks * profile.block.expert_weights / layout.ep if layout.ep > 1 else 0
    gathering = _ring(layout, sent * (weights - own), layout.shards, tp, messages)
    gathering += _ring(layout, sent * own, layout.shards // layout.ep, tp * layout.ep, messages)
    return _overlapped(layout, work, gathering)


def _all_to_alls(layout: Layout) -> float:
    """Returns the seconds for which a block waits while its tokens travel, in both passes."""
    profile = layout.profile
    tokens = layout.samples * profile.stream * layout.job.size / layout.weight_size / layout.tp
    # Queries and outputs, and keys and values that are taken to be half as large.
    seconds = _all_to_all(layout, 3 * tokens, layout.cp)
    seconds += _all_to_all(layout, 2 * profile.active_experts * tokens, layout.ep)
    return seconds * (3 if layout.recompute is True else 2)


def _all_to_all(layout: Layout, amount: float, ranks: int) -> float:
    """Returns the seconds in which each of `ranks` deals `amount` bytes out to all of them."""
    machine = layout.job.machine
    on_node = min(ranks, max(1, layout.job.per_node // layout.tp))
    # Unlike a ring, it sends each rank's bytes for other nodes through that rank's own adapter.
    crossing = amount * (1 - on_node / ranks) / (machine.fabric_speed * 1e9 * _BANDWIDTH_SHARE)
    return max(crossing, _ring(layout, amount * on_node / ranks, on_node, layout.tp))


def _issue_seconds(layout: Layout, gathers: bool) -> float:
    """Returns how long Python takes to issue both passes of one block."""
    costs = [_ISSUE["compiled" if layout.compiled else "eager"]]
    if gathers:
        costs.append(_ISSUE["gathered"])
    # FSDP's hooks count once, and ZeRO's once for each of its stages.
    hooks = 1 if layout.fsdp else layout.zero
    costs.extend(_ISSUE["hooked"] for _ in range(hooks))
    if layout.tp > 1 and not layout.compiled:
        costs.append(_ISSUE["tp"])
    if layout.recompute:
        costs.append(_ISSUE["hooked"])
    return sum(costs)


def _kernels(layout: Layout, part: Part, tp: int, recompute: bool | str) -> float:
    """Returns the seconds that the kernels of `part` take in both passes of one micro-batch."""
    machine = layout.job.machine
    train = layout.job.config.train
    peak = _peak_flops(layout)
    recomputed = {False: 0, "selective": part.redone, True: part.matmul}[recompute]
    matmul = (2 + layout.profile.trainable_share) * part.matmul + recomputed
    if train.float8 and machine.is_gpu and part is layout.profile.block:
        matmul /= 1.5  # Twice the peak, less the conversions.
    # Fused attention recomputes its scores: 5 matmuls backwards for 2 forwards.
    attention = part.attention * (4.5 if recompute is True else 3.5)
    traffic = (part.fused_traffic if layout.compiled else part.traffic) * (1.4 if recompute else 1)
    # Without sequence parallelism, about half of it is repeated on each rank.
    traffic *= 1 if layout.sequence_parallel else (1 + tp) / 2
    seconds = (matmul / machine.matmul_share + attention / machine.attention_share) / peak
    return layout.samples * (seconds + _through_memory(layout, traffic)) / tp


def _closing(layout: Layout, stage: Stage, one_pass: float) -> float:
    """Returns the seconds of what a step does only once.

    That is the last reductions, the update, and gathering the new weights.
    """
    weights = layout.weights(stage)
    size = layout.weight_size
    tp = layout.tp
    trained = weights * layout.profile.trainable_share
    messages = stage.blocks + 1
    # Seconds of communication that can overlap the last backward pass, and that cannot.
    overlapping = 0.0
    exposed = 0.0
    if layout.fsdp:
        replicas = 2 * _ring(
            layout, 4 * trained / layout.shards, layout.replicas, tp * layout.shards
        )
        if layout.pp > 1:
            exposed = _ring(layout, size * weights + 4 * trained, layout.shards, tp, 2 * messages)
            exposed += replicas
        else:
            overlapping = replicas
    elif layout.zero < 2:
        overlapping = 2 * _ring(layout, 4 * trained, layout.dp, tp, messages)
    if layout.zero in (1, 2):
        exposed = _ring(layout, size * trained, layout.shards, tp)
    if layout.zero == 1:  # It reduces only once the last pass has ended.
        exposed += overlapping
        overlapping = 0.0
    backward = 2 / 3 * one_pass
    moved = (16 + 8 * layout.job.moments + (16 if layout.zero else 0)) * trained / layout.shards
    update = moved / _HOST_MEMORY if layout.offload else _through_memory(layout, moved)
    if layout.muon:
        update += _orthogonalising(layout, stage)
    return _overlapped(layout, backward, overlapping) - backward + exposed + update


def _orthogonalising(layout: Layout, stage: Stage) -> float:
    """Returns the seconds that Muon adds to the update, with its matrices spread over a stage."""
    profile = layout.profile
    machine = layout.job.machine
    ranks = layout.job.ranks // layout.pp
    own = stage.blocks * profile.block.weights * profile.trainable_share / ranks
    width = profile.stream / layout.weight_size / (profile.tokens or 1)
    # Five iterations, each of about five operations for each weight and row of the shorter side.
    seconds = 25 * width * own / (_peak_flops(layout) * machine.matmul_share)
    held = stage.blocks * layout.block_weights * profile.trainable_share / layout.shards
    return seconds + _all_to_all(layout, layout.job.size * (own + held), ranks)


def _peak_flops(layout: Layout) -> float:
    machine = layout.job.machine
    peak = machine.tflops * 1e12 * machine.clock
    return peak / 15 if machine.is_gpu and layout.job.size == 4 else peak  # Without tensor cores.


def _overlapped(layout: Layout, work: float, communication: float) -> float:
    """Returns the seconds of work and communication that run at once. On a CPU they share cores."""
    share = _INTERFERENCE if layout.job.machine.is_gpu else 1
    return max(work, communication) + share * min(work, communication)


def _through_memory(layout: Layout, amount: float) -> float:
    return amount / (layout.job.machine.memory_speed * 1e9 * _BANDWIDTH_SHARE)


def _ring(layout: Layout, amount: float, ranks: int, stride: int, messages: int = 1) -> float:
    """Returns the seconds to gather or scatter `amount` bytes among `ranks`, `stride` apart."""
    if ranks == 1 or not amount:
        return 0
    machine = layout.job.machine
    per_node = layout.job.per_node
    speed = machine.link_speed
    hop = _HOP
    if ranks * stride > per_node:  # The group's ranks on a node pool their adapters.
        speed = min(speed, machine.fabric_speed * max(1, per_node // stride))
        hop = _FABRIC_HOP
    latency = messages * (hop if machine.is_gpu else _GLOO)
    return (ranks - 1) * (amount / ranks / (speed * 1e9 * _BANDWIDTH_SHARE) + latency)
