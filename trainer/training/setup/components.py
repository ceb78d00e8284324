"""Builds the data, model and task as a single process would, before any parallelism."""

import contextlib
import functools
import importlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.checkpoint.compatibility import changed_files
from trainer.checkpoint.format import model_state
from trainer.config import support
from trainer.config.schema import Config
from trainer.config.schema.custom import Custom
from trainer.config.schema.model import DecoderConfig, HFModelConfig, ModelConfig
from trainer.config.targets import describe_user_error, instantiate, locate
from trainer.data import Data, DataInfo, History, Source, files, iterables
from trainer.data.batching.collate import PROBE_BATCH_SIZE
from trainer.data.broken import first_few
from trainer.data.formats import registry
from trainer.distributed import devices
from trainer.distributed.rank_counts import check_ranks
from trainer.distributed.world import World
from trainer.models.hf.settings import problem_type
from trainer.models.initial import empty_parameters
from trainer.models.spec import declare, spec_of
from trainer.models.splits import splits_of
from trainer.optim.groups import freeze
from trainer.strategies.blocks import name_blocks
from trainer.tasks import custom
from trainer.tasks.task import Task
from trainer.training.setup import default_loss
from trainer.training.setup.agreement import require_same_data
from trainer.training.setup.scratch import Scratch
from trainer.utils.errors import InputError, Unavailable
from trainer.utils.seeds import derive_seed, seed_all


@dataclass(frozen=True)
class UserObjects:
    """Objects from the Python API, which stand in for their sections of the config."""

    model: Any = None
    data: Any = None
    task: Any = None
    callbacks: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Components:
    """The data, the unsharded model and the task of a run."""

    data: Data
    model: nn.Module
    task: Task
    # A batch of inputs, and its targets.
    inputs: Any
    targets: Any

    @property
    def example(self) -> Any:
        """What `trainer.models.call` takes to run the model on that batch, as the task would."""
        return self.task.model_inputs(self.inputs, self.targets)

    def samples(self, first: int, count: int) -> tuple[Any, Any]:
        """A batch of `count` training samples, for a trial."""
        source = self.data.train
        indices = np.arange(first, first + count)
        return source.batch(indices % len(source) if len(source) else indices, 0, first)


def build_components(
    config: Config,
    world: World,
    given: UserObjects | None = None,
    scratch: int | None = None,
    beat: Callable[[], None] = lambda: None,
    history: History | None = None,
    has_trained: bool = False,
) -> Components:
    """Loads the data, builds the model and the task, and checks that they fit together.

    All ranks call it together. `scratch` is a file descriptor in which the loaded data is cached,
    so that a restart finds it ready. `beat` is called to show that loading makes progress.
    If the nodes' data differ, that of a node that `has_trained` counts.
    """
    given = given or UserObjects()
    check_ranks(config, world.size, world.local_size)
    devices.tune(config.train, world)
    is_split = any((getattr(config.strategy, key, None) or 1) > 1 for key in support.DEGREES)
    if is_split and isinstance(config.model, HFModelConfig) and not has_trained:
        with world.sync_errors():  # Before any weights are read, or any data is tokenised.
            _require_layout(config, empty_model(config.model, DataInfo("")))
    read = functools.partial(registry.load, config, given.data, beat, history)
    data = _load_data(config, world, read, Scratch(scratch))
    require_same_data(data.info, world, has_trained)
    with world.sync_errors(), _telling_outages("the files of the model or the task"):
        seed_all(derive_seed(config.train.seed, "task"))  # It may build a model of its own.
        task = build_task(config, given.task, world.device)
        model = build_model(config.model, data.info, config.train.seed, given.model)
        configure_model(model, config)
        if is_split:
            _require_layout(config, model)
        _check_length(config.model, data.info)
        if isinstance(config.model, HFModelConfig) and (new := spec_of(model).new_weights):
            note = f"{config.model.path} has no weights for {first_few(new)}; they are new"
            data = replace(data, notes=[*data.notes, note])
        task = default_loss.fit(task, model, data, config.train.global_batch)
        inputs, targets = data.train.batch(
            np.zeros(PROBE_BATCH_SIZE, dtype=np.int64), config.train.seed, 0
        )
        task.count(targets)
        if isinstance(config.model, HFModelConfig) and data.info.classes:
            loss = None if task.is_built_in else task.name
            data.info.problem_type = problem_type(model.config, loss, targets)
        for source in data.val_sets.values():  # A fault would otherwise wait for an evaluation.
            _check_validation_batch(source, task)
    if isinstance(given.model, nn.Module):
        _copy_from_rank_0(model, world)
    return Components(data, model, task, inputs, targets)


def _require_layout(config: Config, model: nn.Module) -> None:
    support.require_layout(config, splits_of(model, config.context))


def empty_model(config: ModelConfig, info: DataInfo) -> nn.Module:
    """The model with its parameters on the meta device. No pretrained weights are read."""
    if isinstance(config, HFModelConfig):
        config = replace(config, pretrained=False, quantize=None)
    with empty_parameters():
        return instantiate_model(config, info).train()


def configure_model(model: nn.Module, config: Config) -> None:
    """Applies what other sections say about the model: frozen parameters, and its blocks."""
    freeze(model, config.param_groups)
    name_blocks(model, config.train.blocks)


def instantiate_model(config: ModelConfig, info: DataInfo, given: Any = None) -> nn.Module:
    """Instantiates the model from `given` or the config, without seeding or checking its state."""
    if isinstance(given, nn.Module):
        model = given
    elif given is not None:
        with _meta_init_if_supported(given):
            model = given()
    elif isinstance(config, Custom):
        facts = {"vocab_size": info.vocab_size, "num_classes": info.classes}
        with _meta_init_if_supported(locate("model", config.target)):
            model = instantiate("model", config, facts)
    else:
        model = importlib.import_module(f"trainer.models.{config.name}").build(config, info)
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}; it must be a torch.nn.Module")
    spec = spec_of(model)
    # It may be a subclass of a built-in model, or an earlier run may have named its blocks.
    if (given is not None or isinstance(config, Custom)) and (spec.blocks or not spec.users_code):
        declare(model, replace(spec, users_code=True, blocks=[]))
    return model


def build_model(config: ModelConfig, info: DataInfo, seed: int, given: Any = None) -> nn.Module:
    """Builds the model under `seed`, in training mode and with 16-bit weights cast to fp32.

    It refuses a model that could not be initialised or saved.
    """
    seed_all(derive_seed(seed, "model"))
    try:
        model = instantiate_model(config, info, given)
    except RuntimeError as error:
        if not isinstance(config, DecoderConfig) or "allocate memory" not in str(error):
            raise
        sizes = ("width", "hidden", "context", "vocab_size")
        keys = " ".join(f"model.{key}={vars(config)[key]}" for key in sizes if vars(config)[key])
        raise InputError(f"{keys} give one matrix that is larger than all memory") from None
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise InputError("the model has lazy layers; run it once when you build it")
    if any(p.is_meta for p in model.parameters()) and not spec_of(model).initial_values:
        raise InputError("the model has parameters on the meta device, and no values for them")
    # Pretrained models often arrive in evaluation mode, and in 16 bits.
    if not model.training:
        model.train()
    for parameter in model.parameters():
        if parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.float()
    _require_storable(model)
    return model


def _require_storable(model: nn.Module) -> None:
    """Refuses a model whose checkpoints could not be loaded."""
    keys = model.state_dict().keys()
    modules = dict(model.named_modules(remove_duplicate=False))
    odd = [key for key in keys if key.rpartition(".")[0] not in modules]
    if odd := odd + [name for name, _ in model.named_parameters() if name not in keys]:
        raise InputError(
            f"the model's state_dict and its modules disagree about {odd[0]}, so its checkpoints "
            "could not be loaded. If it is quantised, load it without that; if a wrapper renames "
            "its weights, leave that out"
        )
    try:
        extra_state = [v for v in model_state(model).values() if not isinstance(v, Tensor)]
        round_tripped = json.loads(json.dumps(extra_state))
    except TypeError as error:
        raise InputError(f"the model's extra state must be a tensor or JSON: {error}") from None
    if round_tripped != extra_state and "nan" not in repr(extra_state):
        raise InputError("the model's extra state is stored as JSON: use lists, and text as keys")


def _check_validation_batch(source: Source, task: Task) -> None:
    try:
        task.count(source.batch(np.zeros(PROBE_BATCH_SIZE, dtype=np.int64), 0, 0)[1])
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"the validation data gives no batch: {describe_user_error(error)}"
        ) from error


def _check_length(model: ModelConfig, info: DataInfo) -> None:
    if (
        isinstance(model, DecoderConfig | HFModelConfig)
        and info.shape
        and len(info.shape) == 1
        and info.shape[0] > model.context
    ):
        raise InputError(
            f"a sample has {info.shape[0]} tokens, more than model.context={model.context}"
        )


def _meta_init_if_supported(factory: Any) -> contextlib.AbstractContextManager[None]:
    """A context that makes parameters on the meta device, if `factory` can fill them later."""
    return empty_parameters() if hasattr(factory, "initial_values") else contextlib.nullcontext()


def _load_data(config: Config, world: World, read: Callable[[], Data], scratch: Scratch) -> Data:
    """Loads the data on every rank. A restart takes what was loaded before, if not stale."""
    users_code = registry.is_users_code(config.data)
    is_stale = bool(scratch) and world.any_rank(scratch.has("data_is_stale"))
    earlier = None if users_code else scratch.read("data")

    def load() -> Data:
        if earlier and not is_stale:
            return earlier
        with _telling_outages("the data"):
            data = read()
        if earlier:
            _require_unchanged(earlier, data)
        return data

    # Rank 0 goes first where loading may download or unpack.
    may_write = users_code or getattr(config.data, "download", False)
    with world.sync_errors():
        data = load() if world.rank == 0 or not may_write else None
    with world.sync_errors():
        data = data or load()
    if not world.local_rank:
        if data is not earlier and not users_code:
            scratch.write("data", data)
        scratch.mark("data_is_stale", False)
    return iterables.open_all(data, world, config.train.seed)


def _require_unchanged(earlier: Data, data: Data) -> None:
    for name, version in earlier.versions.items():
        now = data.versions.get(name, "")
        if now != version:
            only_time = now and now.partition("@")[0] == version.partition("@")[0]
            advice = "if only its time has changed," if only_time else "restore it, and"
            raise InputError(f"{files.changed(name)}; {advice} launch the run again")
    if data.info.fingerprint != earlier.info.fingerprint:
        what = f"the data ({changed_files(earlier.info.files, data.info.files)})"
        raise InputError(f"{what} is not as this launch found it; restore it, and launch again")


@contextlib.contextmanager
def _telling_outages(what: str) -> Iterator[None]:
    """Raises as `Unavailable` the bad input that is due to a file which could not be read."""
    try:
        with files.reaching(what):
            yield
    except InputError as error:
        cause = error.__cause__ or error.__context__
        if isinstance(error, Unavailable) or not isinstance(cause, OSError):
            raise
        raise Unavailable(str(error)) from error.__cause__


def build_task(config: Config, given: Any, device: torch.device) -> Task:
    """The task for the user's loss, from `given` or the config; by default, cross-entropy."""
    classes_last = isinstance(config.model, DecoderConfig | HFModelConfig)
    if given is not None:
        settings = config.task.arguments if isinstance(config.task, Custom) else {}
        return custom.adapt(given, device, classes_last, **custom.declarations(settings))
    if isinstance(config.task, Custom):
        return custom.from_config(config.task, device, classes_last)
    return Task.default()


def _copy_from_rank_0(model: nn.Module, world: World) -> None:
    """Broadcasts rank 0's weights, since a script may have built its model without a seed."""
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if world.size > 1 and not tensor.is_meta:
                tensor.copy_(world.broadcast_object(tensor.detach().cpu()))
