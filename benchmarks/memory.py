"""What a rank holds of a 100M-parameter Llama, under FSDP and ZeRO-3 on 1, 2 and 4 ranks."""

import gc
import os

import psutil
import torch
from race import peak_resident_bytes
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from launch.supervisor import fork_server
from launch.supervisor.ranks import run_ranks
from trainer.config.compose import compose
from trainer.distributed import world
from trainer.health.failures import Failure
from trainer.training import loop
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state

RECIPE = [
    *("experiment=demo", "model=llama", "model.layers=15", "model.width=768", "model.heads=12"),
    *("model.context=8", "train.global_batch=4", "train.device=cpu", "data.pattern=abc.py"),
]
ENGINES = {"FSDP": ["strategy=fsdp"], "ZeRO-3": ["strategy=deepspeed", "strategy.zero=3"]}
# A weight, its gradient and AdamW's two moments, in fp32.
STATE_BYTES = 16


def live_tensor_bytes() -> int:
    """Every tensor that Python can reach, so an engine's buffers and spare copies count too."""
    storages = {}
    for found in gc.get_objects():
        if issubclass(type(found), torch.Tensor):
            for tensor in (found, found.grad if found.is_leaf else None):
                local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
                if type(local) in (torch.Tensor, torch.nn.Parameter) and not local.is_meta:
                    storages[local.untyped_storage().data_ptr()] = local.untyped_storage().nbytes()
    return sum(storages.values())


def measure(overrides: list[str]) -> tuple[int, int, int]:
    here = world.init_world("cpu")
    before = psutil.Process().memory_info().rss
    config = compose(overrides)
    built = build_train_state(config, here, build_components(config, here))
    start_up = peak_resident_bytes(os.getpid()) - before
    steps = loop.steps(built, 2)
    held = []
    next(steps)

    # As the second update begins, weights, gradients and moments all exist.
    def look(*_):
        held.append(held or live_tensor_bytes())

    register_optimizer_step_pre_hook(look)
    next(steps)
    return sum(shape.numel() for shape, _ in built.weight_specs.values()), held[0], start_up


def main() -> None:
    fork_server.start("fsdp", "deepspeed")
    print("| Engine | Ranks | State a rank (MiB) | Over total/N | Start-up peak (MiB) |")
    print("|---|---|---|---|---|")
    for name, engine in ENGINES.items():
        for ranks in (1, 2, 4):
            results = run_ranks(ranks, measure, [*RECIPE, *engine])
            assert not isinstance(results, Failure), results.traceback
            parameters, state, start_up = map(max, zip(*results, strict=True))
            ratio = state / (STATE_BYTES * parameters / ranks)
            cells = f"{state / 2**20:.0f} | {ratio:.2f} | {start_up / 2**20:.0f}"
            print(f"| {name} | {ranks} | {cells} |", flush=True)
    print(f"\n{parameters:,} parameters")


if __name__ == "__main__":
    main()
