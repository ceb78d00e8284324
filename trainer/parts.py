"""Builds one rank's data, model, task and strategy from the config. It writes nothing."""

import contextlib
import importlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer import hardware
from trainer.checkpoint.format import Progress, Saved, model_state
from trainer.checkpoint.resume import check_data
from trainer.config import Config, Custom, DecoderConfig, FSDPConfig, ModelConfig
from trainer.data import Data, DataInfo, Source, datasets
from trainer.data.loader import Loader, sample_shapes
from trainer.data.order import SampleOrder
from trainer.errors import InputError
from trainer.layout import check_ranks, data_ranks
from trainer.models import cost
from trainer.models.initial import empty_parameters
from trainer.seeds import derive, seed_all
from trainer.settings import deepspeed_json
from trainer.strategies import Setup, Strategy
from trainer.strategies.update import LossScale
from trainer.targets import instantiate, locate
from trainer.tasks import Task, custom
from trainer.tasks.cross_entropy import CrossEntropy
from trainer.world import World

# Weight, gradient and two moments, in fp32.
_STATE_BYTES = 16


@dataclass(frozen=True)
class Given:
    """Objects from the Python API, which stand in for their sections of the config."""

    model: Any = None
    data: Any = None
    task: Any = None


@dataclass(frozen=True)
class Parts:
    config: Config
    world: World
    info: DataInfo
    model: nn.Module
    task: Task
    strategy: Strategy
    train_loader: Loader
    val_loader: Loader | None
    progress: Progress
    loss_scale: LossScale
    dtype: torch.dtype
    parameters: int
    flops_per_sample: float | None


def build(
    config: Config, world: World, given: Given, saved: Saved | None, resuming: bool = True
) -> Parts:
    """Loads `saved`, if any: all of it when `resuming`, else its weights, for any data."""
    check_ranks(config, world.size, world.local_size)
    replicas = data_ranks(config, world.size)
    engine_settings = deepspeed_json.tuning(config, replicas)
    hardware.tune(config.train, world)
    dtype = hardware.compute_dtype(config.train, world.device)
    data = _shared_data(config, world, given.data)
    with world.together():
        if saved:
            check_data(saved.manifest, data.info, same_samples=resuming)
        task = _task(config, given.task, world.device)
        model = build_model(config.model, data.info, config.train.seed, given.model)
        if saved:
            saved.check_fits(model)
        _check_length(config.model, data.info)
        inputs, targets = data.train.batch(np.zeros(2, dtype=np.int64), config.train.seed, 0)
        task.count(targets)
    if isinstance(given.model, nn.Module):
        _copy_from_rank_0(model, world)
    parameters = sum(p.numel() for p in model.parameters())
    sample = cost.estimate(model, inputs) if world.rank == 0 else None
    micro_batch = config.train.micro_batch or _micro_batch(config, sample, parameters, dtype, world)
    micro_batch, sample = world.broadcast((micro_batch, sample))

    progress = saved.manifest.progress if saved else Progress()
    loss_scale = LossScale(dtype, world.device, progress.loss_scale)
    setup = Setup(
        model=model,
        task=task,
        optimizer=config.optimizer,
        train=config.train,
        world=world,
        dtype=dtype,
        micro_batch=micro_batch,
        loss_scale=loss_scale,
        example=inputs,
        resuming=saved is not None,
        engine_settings=engine_settings,
    )
    engine = importlib.import_module(f"trainer.strategies.{config.strategy.name}")
    strategy: Strategy = engine.build(config.strategy, setup)
    if saved:
        strategy.load(saved if resuming else saved.weights_only())

    def loader(source: Source, training: bool) -> Loader:
        seed = derive(config.train.seed, "train" if training else "val")
        order = SampleOrder(len(source), seed) if training else None
        fixed = data.targets_per_sample if training and isinstance(task, CrossEntropy) else None
        workers = _workers(config, world)
        return Loader(
            source,
            order,
            strategy.slicing,
            task.count,
            seed,
            world.device,
            workers,
            fixed,
            sample_shapes(inputs),
        )

    return Parts(
        config=config,
        world=world,
        info=data.info,
        model=model,
        task=task,
        strategy=strategy,
        train_loader=loader(data.train, training=True),
        val_loader=loader(data.val, training=False) if data.val else None,
        progress=progress,
        loss_scale=loss_scale,
        dtype=dtype,
        parameters=parameters,
        flops_per_sample=sample.flops if sample else None,
    )


def build_model(config: ModelConfig, info: DataInfo, seed: int, given: Any = None) -> nn.Module:
    seed_all(derive(seed, "model"))
    if isinstance(given, nn.Module):
        model = given
    elif given is not None:
        with _without_weights_if_it_can(given):
            model = given()
    elif isinstance(config, Custom):
        facts = {"vocab_size": info.vocab_size, "num_classes": info.classes}
        with _without_weights_if_it_can(locate("model", config.target)):
            model = instantiate("model", config, facts)
    else:
        model = importlib.import_module(f"trainer.models.{config.name}").build(config, info)
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}; it must be a torch.nn.Module")
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise InputError("the model has lazy layers; run it once when you build it")
    if any(p.is_meta for p in model.parameters()) and not hasattr(model, "initial_values"):
        raise InputError("the model has parameters on the meta device, and no values for them")
    # Pretrained models often arrive in evaluation mode, and in 16 bits.
    if not model.training:
        model.train()
    for parameter in model.parameters():
        if parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.float()
    try:
        json.dumps([v for v in model_state(model).values() if not isinstance(v, Tensor)])
    except TypeError as error:
        raise InputError(f"the model's extra state must be a tensor or JSON: {error}") from None
    return model


def _check_length(model: ModelConfig, info: DataInfo) -> None:
    if isinstance(model, DecoderConfig) and info.shape and info.shape[0] > model.context:
        raise InputError(
            f"a sample has {info.shape[0]} tokens, more than model.context={model.context}"
        )


def _without_weights_if_it_can(factory: Any) -> contextlib.AbstractContextManager[None]:
    return empty_parameters() if hasattr(factory, "initial_values") else contextlib.nullcontext()


def _shared_data(config: Config, world: World, given: Any) -> Data:
    def load() -> Data:
        seed_all(derive(config.train.seed, "data"))
        if given is not None:
            return datasets.adapt(given)
        if isinstance(config.data, Custom):
            return datasets.adapt(instantiate("data", config.data))
        reader = importlib.import_module(f"trainer.data.{config.data.name}")
        return reader.load(config.data, config.context)

    # Rank 0 goes first where loading may download or unpack.
    may_write = isinstance(config.data, Custom) or getattr(config.data, "download", False)
    with world.together():
        data = load() if world.rank == 0 or not may_write else None
    with world.together():
        data = data or load()
    fingerprints = world.gather(data.info.fingerprint)
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint != fingerprints[0]:
            raise InputError(f"rank {rank} sees other data than rank 0; each must see all of it")
    return data


def _task(config: Config, given: Any, device: torch.device) -> Task:
    if given is None and isinstance(config.task, Custom):
        given = custom.from_config(config.task)
    return CrossEntropy() if given is None else custom.adapt(given, device)


def _copy_from_rank_0(model: nn.Module, world: World) -> None:
    """A script may have built its model without a seed."""
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if world.size > 1 and not tensor.is_meta:
                tensor.copy_(world.broadcast(tensor.detach().cpu()))


def _micro_batch(
    config: Config, sample: cost.Cost | None, parameters: int, dtype: torch.dtype, world: World
) -> int:
    """Activations may take half of the memory that the state leaves.

    Total memory decides, not free memory, so that a restart splits its batches the same way.
    """
    strategy, replicas = config.strategy, data_ranks(config, world.size)
    pp, tp = getattr(strategy, "pp", 1), getattr(strategy, "tp", 1)
    # With four micro-batches a stage, a pipeline idles for less than a fifth of the time.
    most = -(-config.train.global_batch // (replicas * (4 * pp if pp > 1 else 1)))
    if not sample or not sample.activations:
        return most
    sharded = isinstance(strategy, FSDPConfig) or getattr(strategy, "zero", 0) == 3
    holders = world.size // getattr(strategy, "replicas", 1) if sharded else pp * tp
    memory = hardware.total_memory(world) - _STATE_BYTES * parameters / holders
    return max(1, min(most, int(memory / 2 / (sample.activations * dtype.itemsize / tp))))


def _workers(config: Config, world: World) -> int:
    if config.loader.workers is not None:
        return config.loader.workers
    spare_cores = hardware.cores() // world.local_size - 1
    return max(1, min(8, spare_cores)) if world.device.type == "cuda" else 0
