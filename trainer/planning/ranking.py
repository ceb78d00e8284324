"""Ranks a job's layouts, and estimates what the whole run would take with each."""

import itertools
import math
from dataclasses import dataclass, replace

from trainer.checkpoint.cadence import save_interval
from trainer.planning import host, memory, speed
from trainer.planning.layouts import Job, Layout, strategies, variants
from trainer.utils.errors import InputError

# The assumed time to notice a lost node, and to start CUDA, NCCL and the compiled blocks again.
_RESTART_SECONDS = 180.0
MOST_RANKS = 1 << 16


@dataclass(frozen=True)
class Estimate:
    """The memory, speed and cost of a run with one layout.

    None is what the cluster's description, or the kind of data, leaves open.
    """

    memory_gib: float
    state_gib: float
    # A node's shards, and the host memory that it needs to keep all the snapshots that it should.
    snapshot_gib: float
    host_gib: float
    # Whether the run goes on from memory once a node is lost. None also if it has only one node.
    survives_lost_node: bool | None
    step_seconds: float
    samples_per_s_per_gpu: float
    tokens_per_s_per_gpu: float | None
    mfu: float
    checkpoint_seconds: float
    goodput: float
    days: float
    kwh: float | None
    cost: float | None


def peak_gib(layout: Layout) -> float:
    """Returns the memory that the layout's fullest rank reserves, in GiB."""
    return layout.largest(memory.reserved) / 2**30


def ranked(job: Job, limit_gib: float | None = None) -> list[Layout]:
    """Returns the best layout of each strategy that fits in memory, the fastest first."""
    limit = min(job.machine.usable_gib, limit_gib or math.inf)
    best = []
    for strategy in strategies(job):
        fitting = [
            layout
            for sizes in variants(job, strategy)
            for layout in itertools.takewhile(lambda layout: peak_gib(layout) <= limit, sizes)
        ]
        if fitting:
            best.append(min(fitting, key=speed.step_seconds))
    return sorted(best, key=speed.step_seconds)


def leanest(job: Job) -> Layout | None:
    """Returns the layout that needs the least memory, or None if the job has no valid layout."""
    layouts = (sizes[0] for strategy in strategies(job) for sizes in variants(job, strategy))
    return min(layouts, key=peak_gib, default=None)


def ranks_needed(job: Job, per_node: int) -> int | None:
    """Doubles the job's ranks until a layout fits, and returns that number, or None."""
    ranks = job.ranks
    while (ranks := 2 * ranks) <= MOST_RANKS:
        if ranks > per_node:  # Round up to whole nodes.
            ranks = per_node * -(-ranks // per_node)
        layout = leanest(replace(job, ranks=ranks, per_node=min(ranks, per_node)))
        if layout and peak_gib(layout) <= job.machine.usable_gib:
            return ranks
    return None


def nothing_fits(job: Job, needed: int | None) -> InputError:
    """Returns the error for a job that no layout fits, with advice from `ranks_needed`."""
    machine = job.machine
    fixed = [f"{key}={value}".lower() for key, value in job.fixed.items()]
    given = f" with {' '.join(fixed)}" if fixed else ""
    if layout := leanest(job):
        problem = (
            f"nothing fits {job.ranks} x {machine.gpu}{given}: the leanest layout needs about "
            f"{peak_gib(layout):,.1f} GiB of each, which has {machine.usable_gib:,.1f} to give"
        )
    else:
        problem = f"no layout of this model{given} goes with {job.ranks} rank(s)"
    unit = "GPUs" if machine.is_gpu else "such ranks"
    if needed:
        advice = f"{needed} {unit} would fit"
    else:
        advice = f"no number of {unit} would; shrink the model or its context, or free a key"
    return InputError(f"{problem}; {advice}")


def estimate_run(layout: Layout) -> Estimate:
    """Estimates the whole run with `layout`, including the time lost to saves and failures."""
    job = layout.job
    profile = layout.profile
    step = speed.step_seconds(layout)
    machine = job.machine
    train = job.config.train
    rate = train.largest_batch / step / job.ranks
    checkpoint_bytes = 4 * profile.parameters * (1 + job.moments * profile.trainable_share)
    stall = checkpoint_bytes / job.ranks / speed.HOST_LINK
    writing = checkpoint_bytes / (machine.storage_speed * 1e9 * job.ranks / job.per_node)
    between_failures = machine.hours_to_failure and machine.hours_to_failure * 3600 / job.ranks
    interval = max(step, save_interval(stall, writing, between_failures))
    # A failure loses the work since the last save began, and then that save has to be read.
    lost = 0.0
    if between_failures:
        lost = (interval / 2 + 2 * writing + _RESTART_SECONDS) / between_failures
    goodput = 1 / (1 + stall / interval + lost)
    hours = train.by_stage.samples(0, train.steps) / train.largest_batch * step / goodput / 3600
    watts_saved = max(0, (machine.rated_watts or 0) - (machine.power_limit or float("inf")))
    kwh = machine.watts and (machine.watts - watts_saved) * job.ranks * hours / 1e3
    costs = [(machine.price, job.ranks * hours), (machine.energy_price, kwh)]
    paid = [price * amount for price, amount in costs if price is not None and amount]
    node = host.HostMemory.of(layout)
    survives = None
    if machine.host_memory_gib and (job.ranks > job.per_node or job.config.launch.spares):
        usable = host.USABLE * machine.host_memory_gib
        survives = node.copies_kept(usable, job.config.launch.snapshot_gib) == node.copies_wanted
    return Estimate(
        memory_gib=peak_gib(layout),
        state_gib=layout.largest(memory.state) / 2**30,
        snapshot_gib=node.shards / 2**30,
        host_gib=node.gib_for(node.copies_wanted),
        survives_lost_node=survives,
        step_seconds=step,
        samples_per_s_per_gpu=rate,
        tokens_per_s_per_gpu=profile.tokens and rate * profile.tokens,
        mfu=rate * profile.flops / (machine.tflops * 1e12),
        checkpoint_seconds=interval,
        goodput=goodput,
        days=hours / 24,
        kwh=kwh,
        cost=sum(paid) if paid else None,
    )
