"""A few steps of a config, kept in memory, to compare with the same steps of another layout."""

import statistics
import time
from dataclasses import dataclass, replace

from torch import nn

from trainer.config.schema import Config
from trainer.config.schema.model import DecoderConfig, HFModelConfig
from trainer.distributed import devices
from trainer.distributed.world import init_world
from trainer.health.heartbeat import Heartbeat, ending_on_a_hang
from trainer.planning import auto
from trainer.training import loop
from trainer.training.setup.components import build_components
from trainer.training.setup.epochs import with_steps
from trainer.training.setup.train_state import build_train_state


@dataclass(frozen=True)
class Trial:
    """The loss and gradient norm of each step, with the median step time and the peak memory."""

    loss: list[float]
    grad_norm: list[float]
    step_ms: float
    peak_gib: float
    norm_batch: int | None


def run(config: Config, steps: int) -> Trial:
    """Trains for `steps` steps without dropout, and saves nothing. All ranks call it together."""
    heartbeat = Heartbeat(config.launch.fixed_hang_timeout)
    with ending_on_a_hang(heartbeat):
        return _run(config, steps, heartbeat)


def _run(config: Config, steps: int, heartbeat: Heartbeat) -> Trial:
    if isinstance(config.model, DecoderConfig | HFModelConfig):
        config = replace(config, model=replace(config.model, dropout=0.0))
    if isinstance(config.model, HFModelConfig):  # LayerDrop and stochastic depth, too.
        config = replace(config, model=replace(config.model, dropout_keys=".*drop.*"))
    world = init_world(config.train.device)
    components = build_components(config, world, beat=heartbeat.beat_if_starting)
    config = with_steps(config, components.data)
    config, _ = auto.resolve(config, world, components.model, components.example)
    state = build_train_state(config, world, components)
    # Dropout is turned off, because its masks depend on how a batch is split.
    for module in state.model.modules():
        if (
            isinstance(module, nn.modules.dropout._DropoutNd)
            or type(module).__name__ == "StochasticDepth"
        ):
            vars(module)["p"] = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
    losses = []
    norms = []
    seconds = []
    step_start = time.perf_counter()
    heartbeat.beat("step")
    for result in loop.steps(state, min(steps, config.train.steps)):
        heartbeat.step += 1
        heartbeat.beat("step")
        losses.append(result.loss.item())
        norms.append(result.grad_norm.item())
        seconds.append(time.perf_counter() - step_start)
        step_start += seconds[-1]
    peak = max(world.all_gather_object(devices.peak_memory(world.device)))
    step_ms = 1e3 * statistics.median(seconds)
    return Trial(losses, norms, step_ms, peak / 2**30, state.train.norm_batch)
