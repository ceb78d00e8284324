"""Counts what rank 0 of a job of any size asks of its GPU, in the emulator's dry mode.

The strategy, the compiler and `ProcessGroupNCCL` are the real ones. The other ranks do not exist.
"""

import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from testbed import emulated_gpu
from testbed.helpers import ROOT, command
from trainer.training.components import build_components
from trainer.training.train_state import build_train_state

GPUS_PER_NODE = 8
# The recipes, with the numbers of GPUs that the docs plan them for.
RECIPES = {"llama_1b": 1, "llama_8b": 8, "gpt3_175b": 512}
LATER_RECIPES = {"llama_8b_128k": 64, "moe_30b_a3b": 64}


def measure(ranks, *overrides, steps=3, data=None):
    """What `_run` finds, in a process of its own. Without `data` it reads a file of tokens."""
    with tempfile.TemporaryDirectory() as folder, emulated_gpu.variables(dry=True) as emulated:
        np.save(f"{folder}/tokens.npy", np.zeros(1 << 20, dtype="i4"))
        data = data or ("data=tokens", "data.path=tokens.npy", "data.vocab_size=256")
        line = (sys.executable, "-m", __name__, ranks, steps, *data, "eval.every=0", *overrides)
        done = command(*line, cwd=folder, env=emulated)
        return json.loads(Path(folder, "counts.json").read_text()) | {"stderr": done.stderr}


def planned_gib(ranks, *overrides):
    """The peak that `pitstop plan` gives for its first layout."""
    line = (sys.executable, "-m", "launch", "plan", "--json", "cluster=h100")
    done = command(*line, f"cluster.gpus={ranks}", *overrides, cwd=ROOT)
    return json.loads(done.stdout)["layouts"][0]["memory_gib"]


def _run(ranks, steps, overrides):
    import torch
    import torch.distributed as dist

    from launch.planner.rehearsal import SingleRankWorld
    from trainer.config.compose import compose
    from trainer.distributed.world import choose_device
    from trainer.models import experts
    from trainer.planning import auto
    from trainer.strategies.blocks import find_blocks
    from trainer.training import loop

    split_sizes = experts.split_sizes

    def wait_and_split_evenly(*arguments):
        split_sizes(*arguments)  # The counts are garbage, but the host has to wait for them.
        return experts.even_split_sizes(*arguments)

    experts.split_sizes = wait_and_split_evenly
    # Otherwise torch waits for an NCCL id from every 128th rank.
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(ranks)
    device = choose_device("cuda", 0)
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=ranks, device_id=device
    )
    world = SingleRankWorld(0, ranks, 0, min(ranks, GPUS_PER_NODE), device)
    config = compose(overrides)
    unsplit = build_components(config, world)
    config, layout = auto.resolve(config, world, unsplit.model, unsplit.example)
    built = build_train_state(config, world, unsplit, will_load=True)
    blocks = find_blocks(built.model)
    watch = _BlockWatch(blocks)
    found = {
        "layout": layout,
        "splits": emulated_gpu.counters()["splits"],
        "notices": built.notices,
        "blocks": len(blocks),
        "passes": len(built.strategy.batch_split.ranges(config.train.global_batch)),
        "steps": [],
    }
    stream = loop.steps(built, config.train.steps, config.log.every)
    for _ in range(steps):
        torch.cuda.reset_peak_memory_stats()
        before = _totals(watch)
        next(stream)
        used = {name: total - before[name] for name, total in _totals(watch).items()}
        peaks = {
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        }
        found["steps"].append(used | peaks)
    return found


def _totals(watch):
    import torch
    from torch._dynamo.utils import counters

    return emulated_gpu.counters() | {
        "graphs": counters["stats"]["unique_graphs"],
        "compiled_block_calls": watch.calls["compiled"],
        "eager_block_calls": watch.calls["eager"],
        "allocator_retries": torch.cuda.memory_stats()["num_alloc_retries"],
        "host_seconds": time.process_time(),
    }


class _BlockWatch:
    """Tells from autograd's graph whether each call of a block ran as one compiled function."""

    def __init__(self, blocks):
        import torch

        self.calls = Counter()
        for block in blocks:
            block.register_forward_hook(torch.compiler.disable(self._look), prepend=True)

    def _look(self, block, inputs, output):
        node = output.grad_fn
        entry = inputs[0].grad_fn
        whole = "CompiledFunction" in node.name() and entry in dict(node.next_functions)
        self.calls["compiled" if whole else "eager"] += 1


if __name__ == "__main__":
    counts = _run(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    Path("counts.json").write_text(json.dumps(counts))
    os._exit(0)  # An orderly end would wait for the other ranks.
