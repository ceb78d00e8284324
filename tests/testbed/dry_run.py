"""Counts what rank 0 of a job of any size asks of its GPU, in the emulator's dry mode.

The strategy, the compiler and `ProcessGroupNCCL` are the real ones. The other ranks do not exist.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import multiprocessing
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from testbed import emulated_gpu
from testbed.helpers import ROOT, command, environment
from trainer.distributed.parallel_dims import ParallelDims
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state

GPUS_PER_NODE = 8
_PRELOADED = (
    *("trainer.training.worker", "trainer.strategies.fsdp", "launch.planner.rehearsal"),
    "launch.supervisor.preload_compiler",
)
# The recipes, with the numbers of GPUs that the docs plan them for.
RECIPES = [
    ("llama_1b", 1),
    ("llama_8b", 8),
    ("llama_70b", 64),
    ("llama_70b", 128),
    ("gpt3_175b", 512),
    ("llama_8b_128k", 64),
    ("moe_30b_a3b", 64),
    ("qwen3_30b_a3b", 64),
]


def measure(ranks, *overrides, steps=3, data=None, trace=False, most_passes=None):
    """What `_run` finds, in a process of its own. Without `data` it reads a file of tokens.

    With `trace`, each step also lists its collectives in their order. `most_passes` shortens the
    batch, once the layout and the micro-batch have been chosen for the whole one.
    """
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/tokens.npy", np.zeros(1 << 20, dtype="i4"))
        data = data or ("data=tokens", "data.path=tokens.npy", "data.vocab_size=256")
        request = [folder, trace, ranks, steps, most_passes, [*data, "eval.every=0", *overrides]]
        server = _server()
        print(json.dumps(request), file=server.stdin, flush=True)
        code = server.stdout.readline()
        output = Path(folder, "output").read_text()
        assert code == "0\n", output
        return json.loads(Path(folder, "counts.json").read_text()) | {"output": output}


@functools.cache
def _server():
    """A process on dry GPUs that has done the imports, and forks for each request."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    emulated = stack.enter_context(emulated_gpu.variables(dry=True))
    # A pool of compilers would import torch once more in each run.
    emulated |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    line = (sys.executable, "-m", __name__)
    return stack.enter_context(subprocess.Popen(line, env=environment(emulated), **pipes))


def _serve():
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=_answer, args=json.loads(line))
        child.start()
        child.join()
        print(child.exitcode, flush=True)


def _answer(folder, trace, *arguments):
    os.chdir(folder)
    with Path("output").open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    if trace:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"
    Path("counts.json").write_text(json.dumps(_run(*arguments)))
    os._exit(0)  # An orderly end would wait for the other ranks.


def planned_gib(ranks, *overrides):
    """The peak that `pitstop plan` gives for its first layout."""
    line = (sys.executable, "-m", "launch", "plan", "--json", "cluster=h100")
    done = command(*line, f"cluster.gpus={ranks}", *overrides, cwd=ROOT)
    return json.loads(done.stdout)["layouts"][0]["memory_gib"]


def _run(ranks, steps, most_passes, overrides):
    import torch
    import torch.distributed as dist

    from launch.planner.rehearsal import SingleRankWorld
    from trainer.config.compose import compose
    from trainer.distributed.world import choose_device
    from trainer.models import experts
    from trainer.planning import auto
    from trainer.strategies.blocks import find_blocks
    from trainer.training import loop

    @torch.library.custom_op("dry_run::evened", mutates_args=())
    def evened(sizes: torch.Tensor, rows: int) -> torch.Tensor:
        return torch.tensor(experts.even_split_sizes(*sizes, rows))

    def wait_and_split_evenly(leaving, arriving, rows):
        """The counts are garbage, but the host has to wait for them, and a graph to take any."""
        return evened(torch.stack([leaving.sum(1), arriving.sum(1)]).cpu(), rows).tolist()

    evened.register_fake(lambda sizes, rows: torch.empty_like(sizes))
    experts.split_sizes = wait_and_split_evenly
    fused = _spy_on_async_tp()
    # Otherwise torch waits for an NCCL id from every 128th rank.
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(ranks)
    device = choose_device("cuda", 0)
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=ranks, device_id=device
    )
    world = SingleRankWorld(0, ranks, 0, min(ranks, GPUS_PER_NODE), device)
    config = compose(overrides)
    unsplit = build_components(config, world)
    config, choice = auto.resolve(config, world, unsplit.model, unsplit.example)
    if most_passes:
        train = config.train
        most = most_passes * train.micro_batch * ParallelDims.of(config.strategy, ranks).dp
        config = replace(config, train=replace(train, global_batch=min(train.global_batch, most)))
    built = build_train_state(config, world, unsplit, will_load=not hasattr(config.model, "path"))
    blocks = find_blocks(built.model)
    watch = _BlockWatch(blocks)
    found = {
        "attention": str(built.strategy.setup.attention),
        "built_gib": torch.cuda.max_memory_reserved() / 2**30,
        "held_gib": torch.cuda.memory_allocated() / 2**30,
        "layout": choice.overrides,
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
        earlier = len(_collectives())
        next(stream)
        used = {name: total - before[name] for name, total in _totals(watch).items()}
        peaks = {
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        }
        found["steps"].append(used | peaks | {"trace": _collectives()[earlier:]})
    host_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return found | {"fused": fused, "host_gib": host_gib}


def _spy_on_async_tp():
    """Symmetric memory needs real peers, so its operators take torch's plain path. Lists calls."""
    from torch.distributed import _symmetric_memory as symmetric

    def plain(name, *arguments, **options):
        calls.append(name)
        return getattr(symmetric, f"_{name}_fallback")(*arguments, **options)

    calls = []
    for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
        symmetric.lib.impl(name, functools.partial(plain, name), "CUDA", allow_override=True)
    return calls


def _collectives():
    """The kind of each collective so far, from NCCL's flight record."""
    import torch

    record = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(includeStackTraces=False))
    names = [entry["profiling_name"].replace("_", "") for entry in record.get("entries", [])]
    kinds = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
    return [next((k for k in kinds if k.replace("_", "") in name), name) for name in names]


def _totals(watch):
    import torch
    from torch._dynamo.utils import counters

    from testbed.emulated_gpu import attention

    return emulated_gpu.counters() | {
        "graphs": counters["stats"]["unique_graphs"],
        "compiled_block_calls": watch.calls["compiled"],
        "eager_block_calls": watch.calls["eager"],
        "allocator_retries": torch.cuda.memory_stats()["num_alloc_retries"],
        "cudnn_calls": attention.calls["cudnn"],
        "cudnn_plans": len(attention.cudnn_plans),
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
    _serve()
