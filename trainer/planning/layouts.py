"""Defines a job to plan, and enumerates the layouts in which it can run."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trainer.config import deepspeed_json
from trainer.config.schema import Config
from trainer.config.schema.custom import Custom
from trainer.config.schema.strategy import DDPConfig, DeepSpeedConfig, FSDPConfig, StrategyConfig
from trainer.config.support import Splits, uses_muon, why_not
from trainer.distributed.parallel_dims import ParallelDims
from trainer.planning.machines import Machine
from trainer.planning.profile import Part, Profile, Profiler
from trainer.utils.errors import InputError

_RECOMPUTE = "train.activation_checkpointing"
_STRATEGY_CONFIGS: dict[str, Any] = {c.name: c for c in (DDPConfig, FSDPConfig, DeepSpeedConfig)}
# Context parallelism is tried from this length on, or if a batch has too few samples for the ranks.
_LONG_CONTEXT = 16_384
# The keys that the planner sets, unless the user has.
KEYS = (
    *(
        f"strategy.{key}"
        for key in ("name", "tp", "pp", "cp", "ep", "replicas", "schedule", "zero")
    ),
    "strategy.keep_gathered",
    "train.micro_batch",
    _RECOMPUTE,
)


@dataclass(frozen=True)
class Job:
    """What is to be planned: a config and its model, on some ranks of one kind of machine."""

    config: Config
    machine: Machine
    ranks: int
    per_node: int
    profile: Profiler
    # The optimizer's numbers for each weight, and whether it can work on parts of one.
    moments: float
    elementwise: bool
    # Those of `KEYS` that the user has set, with their values.
    fixed: dict[str, Any]
    splits: Splits = field(default_factory=Splits)

    @property
    def size(self) -> int:
        """The bytes of a number in a matmul: 4 in fp32, else 2."""
        precision = self.config.train.precision
        return 4 if precision == "fp32" or (precision == "auto" and not self.machine.is_gpu) else 2

    @property
    def base_profile(self) -> Profile:
        """The model's profile with weights and residual stream in fp32, as under DDP."""
        return self.profile(self.size, 4)


class Stage(NamedTuple):
    """What one rank of a pipeline runs."""

    rank: int
    blocks: int
    # What it runs before the first block or after the last, such as the embedding or the head.
    ends: list[Part]


class Layout:
    """One way to run a job: a strategy, a micro-batch and a mode of activation checkpointing."""

    def __init__(
        self, job: Job, strategy: StrategyConfig, micro_batch: int, recompute: bool | str
    ) -> None:
        self.job = job
        self.strategy = strategy
        self.recompute = recompute
        dims = ParallelDims.of(strategy, job.ranks)
        self.tp = dims.tp
        self.pp = dims.pp
        self.replicas = dims.replicas
        self.cp = dims.cp
        self.ep = dims.ep
        self.muon = uses_muon(job.config)
        self.fsdp = isinstance(strategy, FSDPConfig)
        self.zero = getattr(strategy, "zero", 0)
        self.offload = getattr(strategy, "offload", False)
        # Whether the optimizer's state is on the device. On a CPU, offload moves nothing.
        self.on_device = not (self.offload and job.machine.is_gpu)
        # Whether FSDP keeps all weights gathered through a step, as it does in any pipeline.
        self.keeps_gathered = self.fsdp and (self.pp > 1 or vars(strategy)["keep_gathered"])
        self.schedule = getattr(strategy, "schedule", "1f1b") if self.pp > 1 else None
        self.stages_per_rank = getattr(strategy, "stages", 1) // self.pp
        self.dp = dims.dp
        self.shards = dims.shards if self.fsdp or self.zero else 1
        train = job.config.train
        plain = job.base_profile
        self.micro_batch, self.passes = dims.equal_micro_batches(train.largest_batch, micro_batch)
        casts = self.fsdp or (
            self.zero and plain.trainable_share == 1 and train.precision != "fp16"
        )
        # Bytes of a weight, as the model computes with it.
        self.weight_size = job.size if casts and plain.castable else 4
        self.profile = job.profile(job.size, self.weight_size)
        # Whether sequence parallelism applies.
        self.sequence_parallel = self.fsdp and self.profile.sequence_parallel
        wanted = train.compile
        if wanted == "auto":
            wanted = job.machine.is_gpu and self.zero < 3
        self.compiled = wanted and self.schedule != "zero_bubble"

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The pipeline's first and last rank. No other holds or does more than both."""
        profile = self.profile
        count = self.pp * self.stages_per_rank
        each, extra = divmod(profile.blocks, count)
        owners = ((0, profile.before), (self.pp - 1, profile.after))
        stages = []
        for rank in sorted({0, self.pp - 1}):
            # The first `extra` stages have one block more.
            blocks = sum(each + (stage < extra) for stage in range(rank, count, self.pp))
            ends = [part for owner, part in owners if owner == rank]
            stages.append(Stage(rank, blocks, ends))
        return stages

    def largest(self, amount: Callable[["Layout", Stage], float]) -> float:
        """Returns the `amount`, such as `memory.peak`, of the rank that has the most of it."""
        return max(amount(self, stage) for stage in self.stages)

    def tp_at_end(self, part: Part) -> int:
        """Returns over how many tensor-parallel ranks the embedding or the head is split.

        DeepSpeed leaves both whole.
        """
        return self.tp if self.fsdp and part.tp_weights else 1

    @property
    def block_weights(self) -> float:
        """How many weights of one block a tensor-parallel rank has."""
        return _weights_on_rank(self.profile.block, self.tp)

    @property
    def samples(self) -> float:
        """The samples of a pass, less what the other ranks of a context-parallel group compute."""
        return self.micro_batch / self.cp

    @property
    def remote_experts(self) -> float:
        """How many of a block's weights this rank never gathers, as other ranks run them."""
        return self.profile.block.expert_weights * (1 - 1 / self.ep)

    def gathered_weights(self, stage: Stage) -> float:
        """Returns how many weights a rank of `stage` computes with."""
        return self.weights(stage) - stage.blocks * self.remote_experts

    def end_weights(self, stage: Stage) -> float:
        """Returns how many weights outside the blocks a tensor-parallel rank of `stage` has."""
        held = sum(_weights_on_rank(part, self.tp_at_end(part)) for part in stage.ends)
        if self.pp == 1:  # Both ends count a tied weight, and one rank holds it only once.
            held -= self.profile.tied / self.tp_at_end(stage.ends[0])
        return held

    def weights(self, stage: Stage) -> float:
        """Returns how many weights a rank of `stage` has, before FSDP or ZeRO shards them."""
        return stage.blocks * self.block_weights + self.end_weights(stage)

    def applied(self) -> Config:
        """Returns the job's config with this layout filled in."""
        config = self.job.config
        changes: Any = {"micro_batch": self.micro_batch, "activation_checkpointing": self.recompute}
        return replace(config, strategy=self.strategy, train=replace(config.train, **changes))

    def overrides(self) -> list[str]:
        """Returns the command-line overrides that select this layout."""
        defaults = vars(type(self.strategy)())
        fixed = self.job.fixed
        values = {
            f"strategy.{key}": value
            for key, value in vars(self.strategy).items()
            if value != defaults[key] or key == "zero"
        }
        values["train.micro_batch"] = fixed.get("train.micro_batch", self.micro_batch)
        values[_RECOMPUTE] = self.recompute
        shown = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in values.items()]
        return [f"strategy={self.strategy.name}", *shown]


def _weights_on_rank(part: Part, tp: int) -> float:
    return part.weights - part.tp_weights * (1 - 1 / tp)


def strategies(job: Job) -> Iterator[StrategyConfig]:
    """Yields each strategy that is valid for `job`, the simplest first."""
    given = job.config.strategy

    def choices(key: str, default: Any) -> Any:
        return [job.fixed[f"strategy.{key}"]] if f"strategy.{key}" in job.fixed else default

    names = choices("name", ["ddp", "fsdp", "deepspeed"] if job.ranks > 1 else ["ddp"])
    degrees = (choices("tp", _divisors(job.per_node)), choices("pp", _divisors(job.ranks)))
    needs_fsdp = any(job.fixed.get(f"strategy.{key}", 1) > 1 for key in ("cp", "ep"))
    for name, tp, pp in itertools.product(names, *degrees):
        dp, rest = divmod(job.ranks, tp * pp)
        if rest or job.per_node % tp or (needs_fsdp and name != "fsdp"):
            continue
        options: list[dict[str, Any]] = [{}] if name == "ddp" and tp * pp == 1 else []
        if name == "fsdp" and job.elementwise:
            schedules = ["1f1b", "interleaved", "zero_bubble", "gpipe"] if pp > 1 else ["1f1b"]
            options = [
                {"tp": tp, "pp": pp, "replicas": replicas, "cp": cp, "ep": ep, "schedule": schedule}
                for replicas in choices("replicas", _divisors(dp)[:-1] or [1])
                for cp in choices(
                    "cp", _divisors(dp) if _context_is_worth_splitting(job, dp) else [1]
                )
                for ep in choices("ep", _divisors(dp) if job.splits.experts else [1])
                for schedule in choices("schedule", schedules)
                if not dp % (replicas * math.lcm(cp, ep))
            ]
        elif name == "deepspeed" and job.elementwise:
            options = [{"tp": tp, "pp": pp, "zero": zero} for zero in choices("zero", (1, 2, 3))]
        settings = vars(given) if given.name == name else {}
        for option in options:
            try:
                strategy = _STRATEGY_CONFIGS[name](**settings | option)
            except InputError:
                continue
            if not why_not(job.config, strategy, job.splits):
                yield strategy


def _context_is_worth_splitting(job: Job, data_ranks: int) -> bool:
    is_long = (job.base_profile.tokens or 0) >= _LONG_CONTEXT
    # A task of the user's own would get all logits on every rank.
    is_default = not isinstance(job.config.task, Custom)
    return is_default and (is_long or job.config.train.largest_batch < data_ranks)


def variants(job: Job, strategy: StrategyConfig) -> Iterator[list[Layout]]:
    """Yields the layouts for each way to trade memory for speed, smallest micro-batch first."""
    dims = ParallelDims.of(strategy, job.ranks)
    fixed = job.fixed
    largest = -(-job.config.train.largest_batch // (dims.dp * dims.pp))
    if "train.micro_batch" in fixed:
        sizes = [fixed["train.micro_batch"]]
    else:  # The powers of two, three times those, and the largest that the batch allows.
        candidates = (factor * 2**power for factor in (1, 3) for power in range(20))
        sizes = sorted({largest, *(size for size in candidates if size < largest)})
    # Zero bubble splits the backward pass, and each half would recompute a whole block.
    splits_backward = getattr(strategy, "schedule", None) == "zero_bubble" and dims.pp > 1
    can_recompute = job.base_profile.blocks and not splits_backward
    modes: list[bool | str] = [False, "selective", True] if can_recompute else [False]
    if getattr(strategy, "zero", 0) == 3:
        modes = [mode for mode in modes if mode != "selective"]
    if _RECOMPUTE in fixed:
        modes = [fixed[_RECOMPUTE]]
    kinds = [strategy]
    if isinstance(strategy, FSDPConfig) and "strategy.keep_gathered" not in fixed:
        has_gathers = dims.pp == 1 and dims.shards > 1
        kinds += [replace(strategy, keep_gathered=True)] if has_gathers else []
    for kind, recompute in itertools.product(kinds, modes):
        layouts = [Layout(job, kind, size, recompute) for size in sizes]
        if getattr(strategy, "config", None):
            layouts = list(filter(_agrees_with_json, layouts))
        if layouts and (job.base_profile.blocks or not recompute):
            yield layouts


def _agrees_with_json(layout: Layout) -> bool:
    try:
        deepspeed_json.tuning(layout.applied(), layout.dp)
    except InputError:
        return False
    return True


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if not number % n]
