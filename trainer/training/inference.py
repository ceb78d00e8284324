"""Uses a checkpoint: scores it, or continues a text with it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.compatibility import (
    check_vocabulary,
    require_base_files,
    with_choices,
)
from trainer.checkpoint.export import kept
from trainer.checkpoint.format import BASE
from trainer.checkpoint.locate import Step, choose_step
from trainer.checkpoint.reading import Checkpoint
from trainer.checkpoint.saved import SavedState
from trainer.checkpoint.store import CheckpointStore
from trainer.config.overrides import parse
from trainer.config.schema import Config
from trainer.config.schema.model import HFModelConfig
from trainer.config.tree import Tree, from_tree
from trainer.data import History, hub
from trainer.distributed.world import choose_device, init_world
from trainer.health.heartbeat import Heartbeat, ending_on_a_hang
from trainer.models.initial import allocate, materialise
from trainer.models.spec import spec_of
from trainer.run.directory import RunDir
from trainer.run.stored_config import require_trusted
from trainer.strategies.state import StateMapper
from trainer.training import decoding
from trainer.training.evaluation import evaluate
from trainer.training.generation import Sampling, TextGenerator
from trainer.training.setup.components import build_components, build_model
from trainer.training.setup.train_state import build_train_state
from trainer.utils.errors import InputError


def score(run_dir: str, step: Step, overrides: list[str]) -> dict[str, Any] | None:
    """Evaluates a checkpoint, and returns the scores on rank 0. Overrides may name other data."""
    config, tree, store = _open_run(run_dir, overrides, needed=("model", "data", "task"))
    step = choose_step(RunDir(run_dir), store, step)
    heartbeat = Heartbeat(config.launch.fixed_hang_timeout)

    def should_continue() -> bool:
        heartbeat.beat("eval")
        return True

    with ending_on_a_hang(heartbeat):
        world = init_world(config.train.device, run_dir)
        saved = store.open(step, world)
        history = History(saved.manifest.data.labels, labels_are_fixed=True)
        with kept.in_use(RunDir(run_dir), saved.manifest, tree):
            config = _for_loading(config, saved, RunDir(run_dir))
            components = build_components(
                config, world, beat=heartbeat.beat_if_starting, history=history
            )
        check_vocabulary(saved.manifest, components.data.info)
        saved.check_fits(components.model)
        weights = _evaluation_weights(saved, config)
        config = replace(config, train=replace(config.train, ema=None))
        state = build_train_state(config, world, components, will_load=True, skip_preflight=True)
        state.strategy.load(weights)
        if not state.val_loaders:
            raise InputError("the data has no validation split")
        scores = {"step": saved.manifest.progress.step} | evaluate(
            state, config.eval.samples, should_continue
        )
    return scores if state.world.rank == 0 else None


@torch.no_grad()
def sample(
    run_dir: str,
    step: Step,
    overrides: list[str],
    *,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int,
    seed: int,
    chat: bool | None = None,
) -> str:
    """Continues or answers `prompt`. It needs the checkpoint, but none of the data."""
    if tokens < 0 or top_k < 0 or not 0 <= temperature < math.inf or not prompt:
        raise InputError(
            "--tokens, --top-k and --temperature must be 0 or more, --prompt not empty"
        )
    config, tree, store = _open_run(run_dir, overrides, needed=("model",))
    saved = store.open(choose_step(RunDir(run_dir), store, step))
    info = saved.manifest.data
    with kept.in_use(RunDir(run_dir), saved.manifest, tree):
        loading = _for_loading(config, saved, RunDir(run_dir))
        generator = TextGenerator(info if chat is None else replace(info, has_chats=chat), run_dir)
        generator.encode(prompt)
        device = choose_device(config.train.device, 0)
        model = build_model(loading.model, info, config.train.seed)
    load_whole(model, _evaluation_weights(saved, config), device)
    next_logits = (
        decoding.CachedDecoder(model, device)
        if decoding.has_cache(model)
        else decoding.uncached(lambda token_ids: model(token_ids.to(device)))
    )
    window = decoding.window(config.model, model, generator.context)
    sampling = Sampling(tokens, temperature, top_k, seed)
    return generator.generate(next_logits, window, prompt, sampling)


def load_whole(model: nn.Module, weights: SavedState, device: torch.device) -> None:
    """Gives a plain model saved weights, in this process alone, and puts it in evaluation mode."""
    weights.check_fits(model)
    if spec_of(model).base:  # It is read from the model's own files.
        materialise(model, 0, device)
    allocate(model, device)
    StateMapper.of_whole(model, None).restore(weights.weights_only())
    model.eval()


def _for_loading(config: Config, saved: Checkpoint, run: RunDir) -> Config:
    """The config that builds the checkpoint's model. Only LoRA cannot do without `model.path`."""
    require_base_files(saved, config.model)
    config = with_choices(config, saved.progress)
    model = config.model
    if not isinstance(model, HFModelConfig) or BASE in saved.values:
        return config
    # Pretrained weights are the quicker way, since they spare the random ones.
    if run.hub_commits() or Path(model.path).expanduser().exists():
        return config
    untied = {} if saved.manifest.aliases else {"tie_word_embeddings": False}
    return replace(config, model=replace(model, pretrained=False, options=model.options | untied))


def _evaluation_weights(saved: SavedState, config: Config) -> SavedState:
    """The averaged weights, unless the run has none or an override says `train.ema=null`."""
    return (saved.averaged() if config.train.ema else saved).weights_only()


def _open_run(
    run_dir: str, overrides: list[str], needed: tuple[str, ...]
) -> tuple[Config, Tree, CheckpointStore]:
    """The run's config with `overrides`, also as a tree, and its store.

    The `needed` sections must be trusted.
    """
    run = RunDir(run_dir)
    tree = run.config()
    if "model" not in tree:
        raise InputError(f"only its script can build the model of {run.path}; use pitstop export")
    hub.pin(run.hub_commits())
    # Only the weights matter here: any layout's checkpoint opens on whatever ranks there are.
    tree |= {
        name: {} for name in ("strategy", "optimizer", "param_groups", "schedule", "callbacks")
    }
    parsed = [parse(text) for text in overrides]
    for override in parsed:
        override.apply(tree)
    require_trusted(
        {name: tree.get(name) for name in needed}, [override.key for override in parsed]
    )
    config = from_tree(tree)
    return config, tree, CheckpointStore(run.checkpoints(config.checkpoint.dir))
