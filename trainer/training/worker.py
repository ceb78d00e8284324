"""Runs one rank, from a checked config to the last checkpoint."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from trainer.checkpoint.compatibility import looking_for_base
from trainer.checkpoint.store import open_store
from trainer.config.arguments import HUB_COMMIT, launched
from trainer.config.schema import Config
from trainer.config.schema.model import HFModelConfig
from trainer.config.schema.placement import RunConfig
from trainer.config.schema.training import EvalConfig
from trainer.data import Data, DataInfo, hub
from trainer.distributed import devices
from trainer.distributed.allocated_gpus import missing_gpus
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.world import World, init_world
from trainer.health.heartbeat import Heartbeat, each_tick, ending_on_a_hang
from trainer.run import user_code
from trainer.run.directory import RunDir, new_name
from trainer.run.lease import Lease
from trainer.telemetry import trackers
from trainer.training.attempt import PreparedAttempt
from trainer.training.callbacks.early_stopping import EarlyStopping
from trainer.training.callbacks.user import build_callbacks
from trainer.training.generation import TextGenerator
from trainer.training.recovery.compile_caches import CompileCaches
from trainer.training.recovery.out_of_memory import MemoryFit
from trainer.training.recovery.resume import ResumePoint
from trainer.training.recovery.salvage import Salvage, noting_failures
from trainer.training.result import Result, template_of, with_model
from trainer.training.setup import preflight
from trainer.training.setup.agreement import require_same_code
from trainer.training.setup.callback_state import EARLY_STOPPING
from trainer.training.setup.components import Components, UserObjects, build_components, build_model
from trainer.training.setup.epochs import with_steps
from trainer.training.setup.train_state import TrainState, build_train_state
from trainer.training.supervision import Supervision, as_an_outage
from trainer.utils.errors import InputError, either
from trainer.utils.signals import StopFlag

_RUNS_IN_THIS_PROCESS = itertools.count()


def run(
    config: Config,
    given: UserObjects | None = None,
    supervision: Supervision | None = None,
    launched_at: float | None = None,
    stop: StopFlag | None = None,
) -> Result | None:
    """Trains or resumes the run as one of its ranks. All ranks call it together.

    It returns None if a signal has ended training, with the state saved.
    """
    given = given or UserObjects()
    if message := missing_gpus(config.train.device):
        raise InputError(message)
    world = init_world(config.train.device, config.run.dir)
    if supervision and (uuid := devices.gpu_uuid(world.device)):
        supervision.tell("gpu", uuid)
    run_dir = RunDir(config.run.dir or _default_run_dir(world))
    config = replace(config, run=RunConfig(str(run_dir.path)))
    if checkpoint_dir := config.checkpoint.folder:
        # It is stored, and must mean the same from any working folder.
        checkpoint_dir = str(Path(checkpoint_dir).expanduser().absolute())
        config = replace(config, checkpoint=replace(config.checkpoint, dir=checkpoint_dir))
    with world.sync_errors(), as_an_outage(supervision):
        store = open_store(config.checkpoint, run_dir)
    with contextlib.ExitStack() as stack:
        if supervision:
            stack.enter_context(noting_failures(supervision, world.rank))
        else:
            supervision = _supervise_itself(config, run_dir, world, stop or StopFlag(), stack)
            supervision.launched_at = launched_at or supervision.launched_at
        # A new launch writes nothing until every check has passed on every rank.
        tracker_names = trackers.enabled_trackers(config.log, config.wandb)
        with as_an_outage(supervision), supervision.heartbeat.unhurried():
            start = ResumePoint(config, run_dir, store, supervision, world)
        return _attempt(start, given, tracker_names)


def _supervise_itself(
    config: Config, run_dir: RunDir, world: World, stop: StopFlag, stack: contextlib.ExitStack
) -> Supervision:
    """Takes the run's lease and handles signals and hangs, until `stack` is closed."""
    fence: Any = None
    with world.sync_errors():
        if world.rank == 0:
            lease = Lease.take(run_dir.path, config.launch.node_timeout)
            stack.callback(lease.release)
            fence = lease.fence
    heartbeat = Heartbeat(config.launch.fixed_hang_timeout)
    supervision = Supervision(world.broadcast_object(fence), heartbeat, stop)
    stack.enter_context(stop.raised_by_signals(impatient=not launched()))
    if launched():
        stack.enter_context(ending_on_a_hang(heartbeat, run_dir.stacks(world.rank)))
    else:
        stack.enter_context(each_tick(heartbeat.running))
    return supervision


def _attempt(start: ResumePoint, given: UserObjects, tracker_names: list[str]) -> Result | None:
    """Builds everything, loads the newest state, and trains until the end or a stop."""
    world = start.world
    supervision = start.supervision
    salvage = Salvage(start)
    salvage.save_if_wanted()
    with salvage.saving_before_a_refusal():
        with looking_for_base(start.saved):
            hub_commits = _pin_hub_model(start.config, start.run_dir, world)
        start.require_base_files()
        components = build_components(
            start.config,
            world,
            given,
            supervision.scratch,
            supervision.heartbeat.beat_if_starting,
            start.history,
            supervision.has_trained,
        )
        start.check(components)
    data = components.data
    config = with_steps(start.config, data, start.parent)
    fit = MemoryFit(config, world, supervision)
    config = fit.choose_layout(config, components)
    callbacks, text_generator = _checked_extras(config, given, components, world)
    build = _model_builder(config, given, data.info)
    state = _build_state(config, components, callbacks, fit, start)
    config = replace(config, train=state.train)
    code = user_code.digests(user_code.loaded())
    require_same_code(code, world, supervision.has_trained)
    with salvage.saving_before_a_refusal():
        with supervision.heartbeat.unhurried():
            start.load(state)
        state.callback_state.collect()  # A state that cannot be stored is refused before training.
    salvage.prepare(config, state)
    metrics: dict[str, Any] | None = {}
    if _has_work_left(config.train.last_step, start):
        planned = fit.choice.overrides
        metrics = PreparedAttempt(
            config, start, state, tracker_names, planned, text_generator, hub_commits, code
        ).train()
    elif world.rank == 0:
        print(f"{start.run_dir.path} is already at step {state.progress.step}; nothing to train")
    if metrics is None:
        return None
    return with_model(Result(start.run_dir.path, state.progress.step, metrics), build, start.store)


def _checked_extras(
    config: Config, given: UserObjects, components: Components, world: World
) -> tuple[dict[str, Any], TextGenerator | None]:
    """Checks the batch and the evaluation, and builds the callbacks and what samples text."""
    dims = ParallelDims.of(config.strategy, world.size)
    preflight.require_room_for_batch(config.train.largest_batch, components.inputs, dims, world)
    with world.sync_errors():
        callbacks = _callbacks(config, given)
        text_generator = _text_generator(config.eval, components.data.info)
        _check_best_set(config, components.data)
    return callbacks, text_generator


def _model_builder(config: Config, given: UserObjects, info: DataInfo) -> Callable[[], nn.Module]:
    """What builds the result's model. A user's own is copied before a strategy has split it."""
    template = template_of(given.model) if isinstance(given.model, nn.Module) else None
    seed = config.train.seed
    return template or functools.partial(build_model, config.model, info, seed, given.model)


def _build_state(
    config: Config,
    components: Components,
    callbacks: dict[str, Any],
    fit: MemoryFit,
    start: ResumePoint,
) -> TrainState:
    CompileCaches(start.supervision, start.world).fetch()
    state = build_train_state(
        config,
        start.world,
        components,
        will_load=start.saved is not None,
        skip_preflight=start.supervision.proven,
        callbacks=callbacks,
        continues=start.continues,
        planned_micro_batch=fit.is_open,
        largest_micro_batch=fit.largest,
    )
    fit.report(state)
    return state


def _has_work_left(last_step: int, start: ResumePoint) -> bool:
    """The last step is saved before it is evaluated, so an attempt may have ended in between."""
    if start.saved_age.step != last_step:
        return start.saved_age.step < last_step
    return start.world.broadcast_object(start.world.rank == 0 and start.run_dir.has_not_finished())


def _pin_hub_model(config: Config, run_dir: RunDir, world: World) -> dict[str, str]:
    """Makes all ranks use one commit of a model on the hub: the run's, the job's, or the newest."""
    commits: dict[str, str] = {}
    hub.pin(commits)
    if isinstance(model := config.model, HFModelConfig):
        with world.sync_errors():
            if world.rank == 0:
                known = os.environ.get(HUB_COMMIT)
                commits = run_dir.hub_commits() or hub.commits(model.path, model.revision, known)
        commits = world.broadcast_object(commits)
        hub.pin(commits, shared=run_dir.hub if world.size > world.local_size else None)
    return commits


def _callbacks(config: Config, given: UserObjects) -> dict[str, Any]:
    """The user's callbacks by name, and after them early stopping."""
    callbacks = build_callbacks(config.callbacks, given.callbacks, config.train.seed)
    if config.eval.patience:
        best = config.checkpoint
        callbacks[EARLY_STOPPING] = EarlyStopping(
            best.best_metric, best.best_sign, config.eval.patience, config.eval.min_improvement
        )
    return callbacks


def _text_generator(config: EvalConfig, info: DataInfo) -> TextGenerator | None:
    if not config.prompts:
        return None
    if not info.tokenizer:
        raise InputError("eval.prompts needs a language model's data, with a tokenizer")
    generator = TextGenerator(info, "this run")
    if not all(map(generator.encode, config.prompts)):
        raise InputError("eval.prompts has an empty text")
    return generator


def _check_best_set(config: Config, data: Data) -> None:
    """Refuses a `checkpoint.best_metric` that the validation sets cannot give."""
    metric = config.checkpoint.best_metric
    if config.eval.patience and not data.val_sets:
        raise InputError("eval.patience needs a validation set, and the data has none")
    used = config.checkpoint.keep_best or config.eval.patience
    ours = used and metric.startswith("val_") and not config.callbacks.entries
    base, _, name = metric.partition("/")
    if ours and data.val_sets and name not in data.val_sets:
        choices = either([f"{base}/{one}" if one else base for one in data.val_sets])
        raise InputError(f"checkpoint.best_metric={metric} names no validation set; use {choices}")


def _default_run_dir(world: World) -> str:
    """A new run directory's name, the same on all ranks and after a restart by torchrun."""
    if world.size > world.local_size:
        raise InputError("run.dir is not set; several nodes need a folder that all of them see")
    name = new_name()
    # torchrun's log folder is new for each launch, and outlives the restarts of its workers.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if world.rank == 0 and error_file and len(Path(error_file).parents) > 3:
        name_file = Path(error_file).parents[2] / f"pitstop_run_{next(_RUNS_IN_THIS_PROCESS)}"
        if not name_file.exists():
            name_file.write_text(name)
        name = name_file.read_text()
    return world.broadcast_object(name)
