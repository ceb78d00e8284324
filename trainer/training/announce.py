"""The events and messages that rank 0 writes at the start of an attempt."""

import math
import socket
from typing import Any

import torch

from trainer.checkpoint.format import Progress
from trainer.config import upgrade
from trainer.config.schema import Config
from trainer.config.schema.training import ScheduleConfig
from trainer.config.secrets import public_tree, redact_config
from trainer.config.tree import Tree, flatten, section_from, with_defaults
from trainer.data import Data, classes
from trainer.data.batching.loader import Loader
from trainer.data.batching.unpadded import BalancedLoader
from trainer.distributed import devices, transport
from trainer.distributed.world import World
from trainer.optim.combined import parts_of
from trainer.optim.schedule import LearningRate
from trainer.run import environment, user_code
from trainer.run.directory import RunDir
from trainer.telemetry.reporter import Reporter
from trainer.training.recovery.resume import ResumePoint
from trainer.training.setup.train_state import TrainState

_MAIN_SETTINGS = ("lr", "weight_decay", "betas", "momentum")


def describe_environment(
    state: TrainState, workers: list[dict[str, Any]], run: RunDir
) -> dict[str, Any]:
    """The record of this attempt's hardware and software.

    The peak FLOPs are measured only once on the same hardware, so that the MFU of all attempts can
    be compared.
    """
    world = state.world
    hardware = {
        "device": devices.describe(world.device),
        "cuda": torch.version.cuda if world.device.type == "cuda" else None,
        "memory_per_rank_gib": round(devices.total_memory(world) / 2**30, 1),
        "threads_per_rank": torch.get_num_threads(),
        "world_size": world.size,
        "hosts": sorted({worker["host"] for worker in workers}),
        "dtype": str(state.dtype).removeprefix("torch."),
    }
    previous = run.environment().get("hardware", {})
    peak = previous.pop("peak_flops_per_rank", None)
    if previous != hardware or not peak:
        peak = devices.peak_flops(world, state.dtype)
    return environment.describe(hardware | {"peak_flops_per_rank": peak})


def announce(
    config: Config, state: TrainState, reporter: Reporter, workers: list[dict[str, Any]]
) -> None:
    """Reports the workers, the model, the layout and how the weights are updated."""
    world = state.world
    for worker in workers:
        reporter.event("worker_start", **worker)
    reporter.say(f"run directory: {config.run.dir}")
    parameters = sum(shape.numel() for shape, _ in state.weight_specs.values())
    trainable = sum(shape.numel() for shape in state.strategy.trainable_shapes.values())
    sizes = state.stages.batch_sizes
    batch = f"{min(sizes)} to {max(sizes)}" if len(sizes) > 1 else min(sizes)
    reporter.say(
        f"{parameters:,} parameters ({trainable:,} trainable), "
        f"{config.strategy.name} on {world.size} x "
        f"{devices.describe(world.device)}, {str(state.dtype).removeprefix('torch.')}, "
        f"batch {batch}, {_describe_micro_batch(state.train_loader)}"
    )
    reporter.say(_describe_update(config, state.strategy.mapper.optimizer))
    if world.device.type == "cuda":
        reporter.say(str(state.strategy.setup.attention))


def announce_start(
    config: Config, state: TrainState, start: ResumePoint, reporter: Reporter, reached: int
) -> None:
    """Reports the state that training starts from. The run has `reached` that step before."""
    step = state.progress.step
    start.announce_damage(reporter)
    repeated = max(0, reached - step)
    if start.is_new_fork and start.parent:
        reporter.event("fork", **start.parent)
        again = f"; {repeated} step(s) are repeated" if repeated else ""
        reporter.say(f"forking from step {step} of {config.train.fork_from}{again}")
    elif step or repeated:
        start.announce(reporter, step, reached)
    elif config.train.init_from:
        reporter.say(f"starting from the weights of {config.train.init_from}")
    start.announce_stream(state, reporter)
    if isinstance(config.schedule, ScheduleConfig) and config.schedule.warmup > config.train.steps:
        reporter.say("schedule.warmup is past train.steps, so the rate never reaches optimizer.lr")


def _describe_update(config: Config, optimizer: torch.optim.Optimizer) -> str:
    """Names the optimizer with the settings that it has in fact, the schedule and the clipping."""
    optimizers = []
    for part in parts_of(optimizer):
        values = {key: part.defaults.get(key) for key in _MAIN_SETTINGS}
        settings = [
            f"{key} {list(value) if isinstance(value, tuple) else value!s}"
            for key, value in values.items()
            if value is not None
        ]
        optimizers.append(f"{type(part).__name__} ({', '.join(settings)})")
    clip = config.train.clip
    clipping = f"gradient norm clipped to {clip:g}" if clip else "no gradient clipping"
    return f"{' and '.join(optimizers)}; {_describe_schedule(config)}; {clipping}"


def _describe_schedule(config: Config) -> str:
    schedule = config.schedule
    if not isinstance(schedule, ScheduleConfig):
        return f"schedule {schedule.target}"
    warmup = f"warm-up to step {schedule.warmup:,}" if schedule.warmup else "no warm-up"
    if schedule.decay == "constant":
        return f"{warmup}, constant rate"
    span = f" over the last {schedule.decay_steps:,} steps" if schedule.decay_steps else ""
    return (
        f"{warmup}, {schedule.decay} decay to {config.optimizer.lr * schedule.final_ratio:g}{span}"
    )


def _describe_micro_batch(loader: Loader) -> str:
    if not isinstance(loader, BalancedLoader):
        return f"micro-batch {loader.batch_split.micro_batch}"
    if samples := loader.limits.samples:
        return f"micro-batch {samples}"
    return f"micro-batches of up to {loader.limits.tokens:,} tokens"


def announce_transport(world: World, reporter: Reporter) -> None:
    """Says which network NCCL has chosen between several nodes. All ranks call it together."""
    if world.device.type != "cuda" or world.size == world.local_size:
        return
    found = transport.describe()
    nodes = [one for one in world.all_gather_object((socket.gethostname(), found)) if one[1]]
    if not nodes:
        reporter.say("NCCL's transport is not known; with NCCL_DEBUG=INFO, see 'Using network'")
        return
    names = sorted({str(node["transport"]) for _, node in nodes})
    unused = [host for host, node in nodes if node["rdma_unused"]]
    reporter.event("transport", names=names, rdma_unused=unused)
    reporter.say(f"NCCL uses {' and '.join(names)} between nodes")
    if unused:
        reporter.say(
            f"warning: {unused[0]} has RDMA hardware, and NCCL sends over TCP, which is far "
            "slower; run pitstop doctor there, and set launch.network to make this an error"
        )


def announce_changes(before: Tree, config: Config, progress: Progress, reporter: Reporter) -> None:
    """Records how `config` differs from the last attempt's, and says if the rate jumps."""
    if not before:
        return
    step = progress.step
    before = with_defaults(before)
    for name, choices in progress.choices.items():  # What the run has chosen is no change.
        before[name] = before[name] | upgrade.with_choices(before[name], choices)
    old = flatten(redact_config(before))
    new = flatten(public_tree(config))
    changes = {
        key: [old.get(key), new.get(key)]
        for key in old | new
        if old.get(key) != new.get(key) and key != "run.dir"
    }
    if not changes:
        return
    reporter.event("config_changed", step=step, changes=changes)
    descriptions = [f"{key} from {was} to {now}" for key, (was, now) in changes.items()]
    reporter.say(f"changed since the last start: {', '.join(descriptions)}")
    schedule = section_from("schedule", before.get("schedule") or {})
    # The stored config may name any function, so a user's earlier schedule is not called.
    if (
        step
        and isinstance(schedule, ScheduleConfig)
        and isinstance(config.schedule, ScheduleConfig)
    ):
        was = LearningRate(schedule, old["optimizer.lr"], old["train.steps"])(step)
        now = LearningRate(config.schedule, config.optimizer.lr, config.train.steps)(step)
        if not math.isclose(was, now, rel_tol=0.01):
            reporter.say(f"this moves the learning rate from {was:.3g} to {now:.3g} at once")


def announce_code_changes(
    before: dict[str, str], now: dict[str, str], step: int, reporter: Reporter
) -> None:
    """Records which of the user's Python files differ from the last attempt's."""
    if files := user_code.differing(now, before):
        reporter.event("code_changed", step=step, files=files)
        reporter.say(f"edited since the last start: {', '.join(files)}")


def announce_data(data: Data, start: ResumePoint, config: Config, reporter: Reporter) -> None:
    """Reports what the user should know about the data, such as skipped records."""
    reporter.say(_describe_size(data, config))
    for note in (*classes.describe(data), *data.notes, *start.notes):
        reporter.say(note)
    if data.skipped:
        reporter.event("records_skipped", count=data.skipped)
    if config.eval.every and not data.val_sets:
        reporter.say("the data has no validation split, so nothing will be evaluated")
    eval_samples = 0 if config.eval.samples else sum(map(len, data.val_sets.values()))
    if config.eval.every and eval_samples > max(
        100_000, config.eval.every * config.train.global_batch
    ):
        reporter.say(
            f"each evaluation scores {eval_samples:,} samples; eval.samples would limit that"
        )


def _describe_size(data: Data, config: Config) -> str:
    train = config.train
    parts = [f"{len(data.train):,} training samples" if len(data.train) else "a training stream"]
    for name, source in data.val_sets.items():
        size = f"{len(source):,}" if len(source) else "a stream"
        parts.append(f"{size} for validation{f' ({name})' if name else ''}")
    if not data.epoch_size:
        return ", ".join(parts)
    epochs = train.by_stage.samples(0, train.steps) / data.epoch_size
    return f"{', '.join(parts)}; {train.steps:,} steps are {epochs:.3g} epochs"
