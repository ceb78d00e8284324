"""Checks which numbers of ranks and nodes fit a layout. It imports no torch."""

import itertools
import math
from dataclasses import replace

from trainer.config import deepspeed_json
from trainer.config.schema import Config
from trainer.config.schema.strategy import DeepSpeedConfig, FSDPConfig
from trainer.config.support import splits_by_config, why_not
from trainer.distributed.parallel_dims import ParallelDims
from trainer.utils.errors import InputError, either, nearest

_KEYS = ("tp", "pp", "replicas")


def check_ranks(config: Config, ranks: int, ranks_per_node: int) -> None:
    """Refuses degrees of parallelism that do not fit the ranks, and suggests some that do."""
    dims = ParallelDims.of(config.strategy, ranks)
    wanted = (dims.tp, dims.pp, dims.replicas)
    if ranks % (needed := math.prod(wanted)):
        more = (ranks // needed + 1) * needed
        problem = f"needs a multiple of {needed} ranks, not {ranks}; start {more}, or"
    elif ranks_per_node % dims.tp:
        problem = f"would stretch a tensor-parallel group over nodes of {ranks_per_node} ranks;"
    else:
        _check_inner_degrees(config, dims)
        return
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    fitting = [
        (tp, pp, replicas)
        for tp, pp, replicas in itertools.product(*(divisors if n > 1 else [1] for n in wanted))
        if ranks % (tp * pp * replicas) == 0
        and ranks_per_node % tp == 0
        and _can_split(config, tp, pp)
    ]
    # The nearest to the wanted degrees come first.
    fitting.sort(key=lambda degrees: sum(abs(a - b) for a, b in zip(degrees, wanted, strict=True)))
    used = [index for index, degree in enumerate(wanted) if degree > 1]

    def as_overrides(degrees: tuple[int, int, int]) -> str:
        return " ".join(f"strategy.{_KEYS[index]}={degrees[index]}" for index in used)

    suggestions = [as_overrides(degrees) for degrees in fitting[:3]]
    raise InputError(f"{as_overrides(wanted)} {problem} use {either(suggestions)}")


def _can_split(config: Config, tp: int, pp: int) -> bool:
    if not isinstance(config.strategy, FSDPConfig | DeepSpeedConfig):
        return True
    try:
        return not why_not(config, replace(config.strategy, tp=tp, pp=pp), splits_by_config(config))
    except InputError:
        return False


def _check_inner_degrees(config: Config, dims: ParallelDims) -> None:
    """Refuses a `cp` or an `ep` that does not divide the ranks over which FSDP shards."""
    model = vars(config.model)
    # What else each degree has to divide, or 0 if that is not known yet.
    sizes = {"cp": model.get("heads", 0) // dims.tp, "ep": model.get("experts") or 0}
    for key, size in sizes.items():
        if dims.shards % (degree := getattr(dims, key)):
            common = math.gcd(dims.shards, size)
            fitting = [n for n in range(1, common + 1) if common % n == 0]
            others = dims.world_size // dims.shards
            left = " that tp, pp and replicas leave" if others > 1 else ""
            raise InputError(
                f"strategy.{key}={degree} does not divide the {dims.shards} rank(s){left}; "
                f"use {nearest(degree, fitting)}, or a multiple of {degree * others} ranks"
            )


def node_counts(config: Config, ranks: int) -> list[int]:
    """Returns the allowed numbers of nodes, of `ranks` ranks each, that fit the layout.

    It refuses a layout that does not fit `launch.nodes`.
    """
    launch = config.launch
    counts = []
    for nodes in range(launch.fewest_nodes, launch.nodes + 1):
        try:
            check_ranks(config, nodes * ranks, ranks)
            deepspeed_json.tuning(config, ParallelDims.of(config.strategy, nodes * ranks).dp)
            counts.append(nodes)
        except InputError:
            if nodes == launch.nodes:
                raise
    return counts
