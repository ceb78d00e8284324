"""Puts the components under a strategy, and gives them their loaders. It writes no files."""

import importlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from trainer.checkpoint.format import Progress, aliases
from trainer.checkpoint.saved import SavedState
from trainer.config import deepspeed_json
from trainer.config.schema import Config
from trainer.config.schema.training import OptimizerConfig
from trainer.config.support import uses_muon
from trainer.data import Data
from trainer.data.batching.loader import Loader
from trainer.data.batching.unpadded import BalancedLoader
from trainer.data.iterables import IterableLoader, require_one_stream
from trainer.data.iterables.stream import Stream
from trainer.distributed import devices
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.world import World
from trainer.models import nf4
from trainer.models.attention.kernel import AttentionKernel
from trainer.models.spec import spec_of
from trainer.optim.checks import require_resumable, trainable_shapes
from trainer.optim.groups import with_groups
from trainer.optim.muon import with_muon
from trainer.optim.schedule import build_schedule
from trainer.optim.update import LossScale
from trainer.planning.sizing import Sizing, size_run
from trainer.strategies import StrategyInputs, float8
from trainer.strategies.base import Strategy
from trainer.strategies.muon_exchange import block_matrices
from trainer.training.setup import loaders, norm_batch, preflight
from trainer.training.setup.callback_state import CallbackState
from trainer.training.setup.components import Components
from trainer.training.setup.loss_check import check_loss
from trainer.training.setup.stream_state import StreamState
from trainer.utils.errors import InputError
from trainer.utils.pass_counter import PassCounter
from trainer.utils.step_timer import StepTimer

_MEASURED_SAMPLES = 32
_TRAIN = "train"


@dataclass
class TrainState:
    """All that one rank needs to take a step."""

    strategy: Strategy
    data: Data
    learning_rate: Callable[[int], float]
    train_loader: Loader
    # By the name of the set, which is empty if there is just one.
    val_loaders: dict[str, Loader]
    callback_state: CallbackState
    stream_state: StreamState
    # The shape and dtype of each parameter of the plain model, by its name.
    weight_specs: dict[str, tuple[torch.Size, torch.dtype]]
    flops_per_sample: float | None
    aliases: dict[str, str]

    def __post_init__(self) -> None:
        setup = self.strategy.setup
        self.train = setup.train
        self.stages = setup.train.by_stage
        self.world = setup.world
        self.dims = setup.dims
        self.model = setup.model
        self.task = setup.task
        self.loss_scale = setup.loss_scale
        self.step_timer = setup.step_timer
        self.dtype = setup.dtype
        self.notices = setup.notices
        self.info = self.data.info
        self.epoch_size = self.data.epoch_size
        self.progress = Progress()

    @property
    def stream(self) -> Stream | None:
        """The training data, if that is a user's iterable data set."""
        return self.train_loader.stream if isinstance(self.train_loader, IterableLoader) else None

    def collect(self) -> dict[str, Any]:
        """This rank's part of what a checkpoint holds, by key. All ranks call it together."""
        return self.strategy.state() | self.callback_state.collect() | self.stream_state.collect()

    def distance(self, after: int, last: int) -> int:
        """How far the data advances between the ends of the steps `after` and `last`."""
        return self.stages.samples(after, last) + self.progress.jumped(after, last)

    def position(self, step: int) -> int:
        """The samples consumed by the end of `step`, which may be past or still to come."""
        now = self.progress.step
        return self.progress.samples + self.distance(now, step) - self.distance(step, now)

    def saved_progress(self) -> Progress:
        """The progress as a checkpoint has it, with the loss scale and `train.norm_batch`."""
        chosen = {"train": {"norm_batch": self.train.norm_batch}} if self.train.norm_batch else {}
        choices = self.progress.choices | chosen
        return replace(self.progress, loss_scale=self.loss_scale.state(), choices=choices)

    def load(self, saved: SavedState, fork: bool = False) -> None:
        """Restores all of it and the progress. With `fork`, `saved` is another run's."""
        self.stream_state.read(saved)
        self.strategy.load(saved)
        self.callback_state.restore(saved, fork)
        vars(self.progress).update(asdict(saved.progress))
        self.loss_scale.restore(saved.progress.loss_scale)
        self.open_stream()

    def open_stream(self) -> None:
        """Brings an iterable data set to its place in the state, or refuses to."""
        if not self.stream:
            return
        is_under_way = bool(self.progress.samples)
        if is_under_way and not self.stream_state.has(_TRAIN):
            self.notices.append(
                "an earlier release has saved this state, so nothing says whether the data set "
                "gives the same samples as then, on as many ranks"
            )
        self.stream_state.open(_TRAIN, self.stream, is_under_way)


def build_train_state(
    config: Config,
    world: World,
    components: Components,
    will_load: bool = False,
    skip_preflight: bool = False,
    sizing: Sizing | None = None,
    callbacks: dict[str, Any] | None = None,
    continues: bool = False,
    planned_micro_batch: bool = False,
    largest_micro_batch: int | None = None,
) -> TrainState:
    """Chooses the micro-batch, checks the user's code, and builds the strategy and the loaders.

    With `will_load`, a saved state is loaded next, so no initial weights are generated. With
    `skip_preflight`, the checks of the user's model, loss and optimizer have passed before. With
    `continues`, the model has been trained under this config. With `planned_micro_batch`,
    the planner has chosen `train.micro_batch`, and not the user.
    """
    data = components.data
    model = components.model
    task = components.task
    inputs = components.example
    dims = ParallelDims.of(config.strategy, world.size)
    engine_settings = deepspeed_json.tuning(config, dims.dp)
    dtype = devices.compute_dtype(config.train, world.device)
    tied = aliases(model)
    weight_specs = {name: (p.shape, p.dtype) for name, p in model.named_parameters()}
    if len(config.train.by_stage.batch_sizes) > 1:
        require_one_stream(data, "another global_batch in train.stages")
    learning_rate = build_schedule(config.schedule, config.optimizer.lr, config.train.steps)
    optimizer = with_groups(config.optimizer, config.param_groups, model)
    if uses_muon(config):
        optimizer = with_muon(optimizer, block_matrices(model))
    in_groups = norm_batch.takes_groups(config.train, components)
    loader_class = loaders.loader_class(components, dims, world.device, dtype, in_groups)
    unpadded = issubclass(loader_class, BalancedLoader)
    filled = (data.tokens_per_sample or 1) / (config.context or 1) if unpadded else 1
    sizing = sizing or size_run(config, world, model, inputs, filled, _attended_share(data))
    if largest_micro_batch and sizing.micro_batch > largest_micro_batch:
        sizing = replace(sizing, micro_batch=largest_micro_batch)
    weight_use = world.broadcast_object(preflight.observe_weights(config, components, dims))
    train = config.train
    notices = []
    groups = None
    unsplit = dims.dp == 1 and sizing.micro_batch >= train.largest_batch and not unpadded
    if in_groups:
        may_grow = continues or skip_preflight or planned_micro_batch or not train.micro_batch
        groups = norm_batch.choose(
            train, components, weight_use, dims, sizing.micro_batch, may_grow
        )
        unsplit = unsplit or (
            groups.team == 1
            and (bool(train.norm_batch) or norm_batch.couples_within_a_rank(components))
        )
        train = replace(train, norm_batch=train.norm_batch or groups.size)
    if skip_preflight:
        task.may_couple = True
    else:
        notices += _check_model(optimizer, components, continues)
        whole = unsplit and dims.pp == 1
        check_loss(config, world, components, whole, continues)

    if config.train.float8:
        float8.convert(model, world.device)
    varying_shapes = loader_class is not Loader
    fixed_inputs = None if varying_shapes else components.inputs
    setup = StrategyInputs(
        model=model,
        task=task,
        optimizer=optimizer,
        train=train,
        world=world,
        dims=dims,
        dtype=dtype,
        micro_batch=sizing.micro_batch,
        norm_groups=groups,
        loss_scale=LossScale(dtype, world.device),
        step_timer=StepTimer(world.device),
        pass_counter=PassCounter(world.device),
        attention=AttentionKernel(spec_of(model), world.device, dtype, fixed_inputs),
        example=inputs,
        resuming=will_load and not spec_of(model).base,  # No saved state holds a LoRA model's base.
        engine_settings=engine_settings,
        weight_use=weight_use,
        notices=notices,
        varying_shapes=varying_shapes,
        proven=skip_preflight,
    )
    if spec_of(model).quantised:
        nf4.pack(model)
    strategy_module = importlib.import_module(f"trainer.strategies.{config.strategy.name}")
    strategy: Strategy = strategy_module.build(config.strategy, setup)
    if config.train.ema:
        strategy.start_average(config.train.ema)
    weights = sum(shape.numel() for shape, _ in weight_specs.values())
    limits = loaders.pass_limits(config, strategy.batch_split, world, weights, planned_micro_batch)
    train_loader, val_loaders = loaders.build_loaders(
        config, world, components, loader_class, strategy.batch_split, limits
    )
    return TrainState(
        strategy=strategy,
        data=data,
        learning_rate=learning_rate,
        train_loader=train_loader,
        val_loaders=val_loaders,
        callback_state=CallbackState(callbacks or {}, world, notices),
        stream_state=StreamState(world, config.checkpoint.check_samples),
        weight_specs=weight_specs,
        flops_per_sample=sizing.flops_per_sample,
        aliases=tied,
    )


def _check_model(optimizer: OptimizerConfig, components: Components, continues: bool) -> list[str]:
    """Refuses a model or an optimizer that cannot train as it is meant to.

    A run that `continues` can change neither, so it gets a notice instead.
    """
    try:
        require_resumable(optimizer, trainable_shapes(components.model))
        if refusal := spec_of(components.model).refusal:
            raise InputError(refusal)
    except InputError as error:
        if not continues:
            raise
        return [f"a new run would be refused: {error}"]
    return []


def _attended_share(data: Data) -> float | None:
    """The length of a token's document over that of a sample, on average over a few samples."""
    if not (data.has_documents and data.is_text):
        return None
    source: Any = data.train
    count = len(source) or _MEASURED_SAMPLES
    indices = np.unique(np.linspace(0, count - 1, _MEASURED_SAMPLES).astype(np.int64))
    starts = source.document_starts(indices, 0)
    lengths = np.diff(np.flatnonzero(starts), append=starts.size)
    return float(np.square(lengths, dtype=float).sum() / starts.size / starts.shape[1])
