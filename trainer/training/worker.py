"""Runs one rank, from a checked config to the last checkpoint."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from trainer.checkpoint.compatibility import check_samples, looking_for_base
from trainer.checkpoint.store import CheckpointStore, open_store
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
from trainer.training.recovery.salvage import Salvage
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
    if supervision:
        with Salvage(run_dir, store, supervision, world).noting_failures():
            return _attempt(config, given, world, run_dir, store, supervision)
    with _unsupervised(config, run_dir, world, stop or StopFlag()) as own_supervision:
        own_supervision.launched_at = launched_at or own_supervision.launched_at
        return _attempt(config, given, world, run_dir, store, own_supervision)


@contextlib.contextmanager
def _unsupervised(
    config: Config, run_dir: RunDir, world: World, stop: StopFlag
) -> Iterator[Supervision]:
    """Takes the run's lease and handles signals and hangs, for a rank without a supervisor."""
    with contextlib.ExitStack() as stack:
        fence: Any = None
        with world.sync_errors():
            if world.rank == 0:
                lease = Lease.take(run_dir.path, config.launch.node_timeout)
                stack.callback(lease.release)
                fence = lease.fence
        supervision = Supervision(
            world.broadcast_object(fence), Heartbeat(config.launch.fixed_hang_timeout), stop
        )
        stack.enter_context(supervision.stop.raised_by_signals(impatient=not launched()))
        if launched():
            stack.enter_context(ending_on_a_hang(supervision.heartbeat, run_dir.stacks(world.rank)))
        else:
            stack.enter_context(each_tick(supervision.heartbeat.running))
        yield supervision


def _attempt(
    config: Config,
    given: UserObjects,
    world: World,
    run_dir: RunDir,
    store: CheckpointStore,
    supervision: Supervision,
) -> Result | None:
    """Builds everything, loads the newest state, and trains until the end or a stop."""
    # A new launch writes nothing until every check has passed on every rank.
    tracker_names = trackers.enabled_trackers(config.log, config.wandb)
    with as_an_outage(supervision), supervision.heartbeat.unhurried():
        start = ResumePoint(config, run_dir, store, supervision, world)
    salvage = Salvage(run_dir, store, supervision, world)
    salvage.save_if_wanted(start)
    with salvage.saving_before_a_refusal(start):
        hub_commits = _find_model(start, world, run_dir)
        components = _checked_components(start, given, world, supervision)
    data = components.data
    config = with_steps(start.config, data, start.parent)
    fit = MemoryFit(config, world, supervision)
    config = fit.choose_layout(config, components)
    callbacks, text_generator = _checked_extras(config, given, components, world)
    build = _model_builder(config, given, data.info)
    state = _build_state(config, components, callbacks, fit, start, supervision)
    config = replace(config, train=state.train)
    code = user_code.digests(user_code.loaded())
    require_same_code(code, world, supervision.has_trained)
    with salvage.saving_before_a_refusal(start):
        _load(start, state, supervision)
    salvage.prepare(config, state)
    metrics: dict[str, Any] | None = {}
    if _has_work_left(config, start, run_dir, world):
        metrics = PreparedAttempt(
            config,
            run_dir,
            store,
            supervision,
            start,
            state,
            data,
            tracker_names,
            fit.choice.overrides,
            text_generator,
            hub_commits,
            code,
        ).train()
    elif world.rank == 0:
        print(f"{run_dir.path} is already at step {state.progress.step}; nothing to train")
    if metrics is None:
        return None
    return with_model(Result(run_dir.path, state.progress.step, metrics), build, store)


def _find_model(start: ResumePoint, world: World, run_dir: RunDir) -> dict[str, str]:
    """Finds the pretrained model that goes with the state, and returns its commit on the hub."""
    with looking_for_base(start.saved):
        hub_commits = _pin_hub_model(start.config, run_dir, world)
    start.require_base_files()
    return hub_commits


def _checked_components(
    start: ResumePoint, given: UserObjects, world: World, supervision: Supervision
) -> Components:
    components = build_components(
        start.config,
        world,
        given,
        supervision.scratch,
        supervision.heartbeat.beat_if_starting,
        start.history,
        supervision.has_trained,
    )
    if snapshot := start.snapshot:
        with world.sync_errors():  # So that all ranks can save before they give up.
            check_samples(snapshot.progress.step, snapshot.note.fingerprint, components.data.info)
    start.check(components)
    return components


def _checked_extras(
    config: Config, given: UserObjects, components: Components, world: World
) -> tuple[dict[str, Any], TextGenerator | None]:
    """Checks the batch and the evaluation, and builds the callbacks and what samples text."""
    dims = ParallelDims.of(config.strategy, world.size)
    preflight.require_room_for_batch(config.train.largest_batch, components.inputs, dims, world)
    with world.sync_errors():
        callbacks = _callbacks(config, given)
        text_generator = _text_generator(config.eval, components.data.info, dims)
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
    supervision: Supervision,
) -> TrainState:
    world = start.finder.world
    if supervision.proven and not supervision.has_trained:
        CompileCaches(supervision.memory, world).fetch()
    state = build_train_state(
        config,
        world,
        components,
        start.has_state,
        supervision.proven,
        callbacks=callbacks,
        continues=start.continues,
        planned_micro_batch=fit.is_open,
        largest_micro_batch=fit.largest,
    )
    fit.report(state)
    return state


def _load(start: ResumePoint, state: TrainState, supervision: Supervision) -> None:
    with supervision.heartbeat.unhurried():
        start.load(state)
    state.callback_state.collect()  # A state that cannot be stored is refused before training.
    # A callback's stop holds for the launch in which it came, and a new one goes on.
    if (state.progress.stopped_at or 0) < state.world.broadcast_object(supervision.launched_at):
        state.progress.stopped_at = None


def _has_work_left(config: Config, start: ResumePoint, run_dir: RunDir, world: World) -> bool:
    """The last step is saved before it is evaluated, so an attempt may have ended in between."""
    if start.saved_age.step != config.train.last_step:
        return start.saved_age.step < config.train.last_step
    return world.broadcast_object(world.rank == 0 and run_dir.has_not_finished())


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


def _text_generator(config: EvalConfig, info: DataInfo, dims: ParallelDims) -> TextGenerator | None:
    if not config.prompts:
        return None
    if not info.tokenizer:
        raise InputError("eval.prompts needs a language model's data, with a tokenizer")
    generator = TextGenerator(info, "this run", dims.tp)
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
