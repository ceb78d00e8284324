"""The job that a config describes. It needs neither the cluster nor, where it can, the data."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainer.config.compose import training_config
from trainer.config.overrides import Override
from trainer.config.schema import Config
from trainer.config.schema.custom import Custom
from trainer.config.schema.data import MixtureConfig, PixelsConfig, SequenceConfig
from trainer.config.schema.model import DecoderConfig, HFModelConfig
from trainer.config.support import splits_by_config
from trainer.config.tree import Tree, declared, flatten, schema_of
from trainer.distributed.rank_counts import check_ranks
from trainer.planning import jobs, machines
from trainer.planning.layouts import Job
from trainer.planning.profile import Profiler, of_decoder
from trainer.utils.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from trainer.data import Data

_UNSET = "<unset>"


class PlanRequest:
    """A config to plan for, with the machine and the number of ranks that it describes."""

    def __init__(self, tree: Tree) -> None:
        self.given = flatten(tree)
        needs_path = "path" in declared(schema_of("data", tree.get("data") or {}))
        required = ["run.dir", "data.path"] if needs_path else ["run.dir"]
        for key in required:
            if not self.given.get(key):
                Override(key, _UNSET).apply(tree)
        config = training_config(tree)
        self.config = config
        self.machine, most = self._machine(config)
        if config.train.float8 and "A100" in self.machine.gpu.upper():
            raise InputError("train.float8 needs an H100, an L40 or a later GPU")
        self.most_per_node = config.launch.nproc or most
        self.ranks = config.cluster.gpus or config.launch.nodes * self.most_per_node
        self.per_node = min(self.ranks, self.most_per_node)
        nodes, rest = divmod(self.ranks, self.per_node)
        if rest:
            raise InputError(
                f"cluster.gpus={self.ranks} does not fill nodes of {self.per_node}; "
                f"use {self.ranks - rest} or {self.ranks - rest + self.per_node}"
            )
        if self.given.get("launch.nodes", nodes) != nodes:
            raise InputError(
                f"cluster.gpus={self.ranks} makes {nodes} nodes, and launch.nodes is "
                f"{config.launch.nodes}; set cluster.gpus={config.launch.nodes * self.per_node}"
            )
        check_ranks(config, self.ranks, self.per_node)

    @staticmethod
    def _machine(config: Config) -> tuple[machines.Machine, int]:
        """Returns the machine to plan for, and its number of ranks a node."""
        cluster = config.cluster
        if cluster.gpu not in (None, "CPU") or (cluster.gpu and cluster.memory_gib):
            return machines.describe(cluster), cluster.gpus_per_node
        import torch

        from trainer.distributed import devices, host_memory
        from trainer.distributed.world import World, choose_device
        from trainer.planning.auto import local_machine

        device = choose_device(config.train.device, 0)
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        ranks = config.launch.nproc or gpus or min(cluster.gpus or 1, cluster.gpus_per_node)
        memory = devices.total_memory(World(0, ranks, 0, ranks, device))
        host_gib = cluster.host_memory_gib or host_memory.total() / 2**30
        return replace(local_machine(cluster, device, memory), host_memory_gib=host_gib), ranks

    def job(self) -> Job:
        """Returns the planner's description of the job, with a profile of the model."""
        job = self.job_without_steps()
        if not self.config.train.epochs:
            return job
        from trainer.training.setup.epochs import with_steps

        data = self._load_data("train.epochs needs data.path, for its size")
        return replace(job, config=with_steps(self.config, data))

    def job_without_steps(self) -> Job:
        """The same without the number of steps that `train.epochs` comes to."""
        config = self.config
        model = self.config.model
        own_task = isinstance(config.task, Custom)
        if isinstance(model, DecoderConfig) and not own_task and (vocabulary := self._vocabulary()):
            tokens = config.context or model.context
            profile: Profiler = functools.partial(of_decoder, model, vocabulary, tokens)
            splits = splits_by_config(config)
        else:
            example = self._model_inputs()
            profile = jobs.model_profiler(model, self.model, example)
            splits = jobs.model_splits(self.model, example)
        ranks = (self.ranks, self.per_node)
        return jobs.job(config, self.machine, *ranks, profile, splits, self.given)

    def _model_inputs(self) -> Any:
        import torch

        from trainer.training.setup.components import build_task

        _, inputs, targets = self.sample
        return build_task(self.config, None, torch.device("cpu")).model_inputs(inputs, targets)

    def _load_data(self, why: str) -> "Data":
        from trainer.data.formats import registry

        data = self.config.data
        if not isinstance(data, Custom) and getattr(data, "path", None) == _UNSET:
            raise InputError(why)
        return registry.load(self.config)

    def _vocabulary(self) -> int | None:
        model = self.config.model
        data = self.config.data
        named = getattr(model, "vocab_size", None) or getattr(data, "vocab_size", None)
        return named or (256 if getattr(data, "tokenizer", None) == "byte" else None)

    @functools.cached_property
    def sample(self) -> tuple[Any, Any, Any]:
        """The data's `DataInfo`, and a batch of inputs and of targets."""
        import numpy as np
        import torch

        from trainer.data import DataInfo, History
        from trainer.data.formats.registry import head_facts

        config = self.config
        data = config.data
        model: Any = config.model
        vocabulary = self._vocabulary()
        classes = getattr(model, "classes", None)
        is_hf = isinstance(model, HFModelConfig)
        is_causal = not head_facts(model, History()) if is_hf else bool(vocabulary)
        if isinstance(data, SequenceConfig | MixtureConfig) and is_causal:
            tokens = torch.zeros(2, config.context or 1, dtype=torch.long)
            return DataInfo("", vocabulary, shape=[tokens.shape[1]]), tokens, tokens
        if isinstance(data, PixelsConfig) and data.image_size and classes:
            shape = [3, data.image_size, data.image_size]
            labels = torch.zeros(2, dtype=torch.long)
            return DataInfo("", classes=classes, shape=shape), torch.zeros(2, *shape), labels
        text = isinstance(data, SequenceConfig)
        keys = "model.vocab_size" if text else "data.image_size and model.classes"
        other = "" if is_hf else f", or {keys}"
        loaded = self._load_data(f"a plan needs to know the samples; set data.path{other}")
        return loaded.info, *loaded.train.batch(np.zeros(2, dtype=np.int64), config.train.seed, 0)

    @functools.cached_property
    def model(self) -> "nn.Module":
        """The model, built without weights unless its constructor reads them."""
        from trainer.training.setup import components

        config = self.config.model
        info, _, _ = self.sample
        try:
            model = components.empty_model(config, info)
        except (RuntimeError, NotImplementedError):
            model = self._model_with_weights(info)
        components.configure_model(model, self.config)
        return model

    def _model_with_weights(self, info: Any) -> "nn.Module":
        from trainer.training.setup import components

        return components.build_model(self.config.model, info, self.config.train.seed)
