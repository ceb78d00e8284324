"""Context parallelism's memory, the experts' memory, speed and load, and Muon's speed and loss."""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import mixtral_plain
import psutil
import torch
import torch.nn.functional as F
from figures import spread
from race import Contender, peak_resident_bytes, race, table
from testbed import plain_loop
from testbed.helpers import PITSTOP, Run, command, on_ranks

from launch.supervisor import fork_server
from trainer.config.compose import compose
from trainer.distributed import cpu
from trainer.distributed.shards import sharded_tensors
from trainer.distributed.world import init_world
from trainer.models.experts import Router
from trainer.optim.combined import parts_of
from trainer.optim.muon import Muon
from trainer.training import loop
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state

MIXTURE = ("model=llama", "model.experts=8", "model.hidden=128")
# As Mixtral and Switch Transformer weigh it.
BALANCE_LOSS = 0.01


def shakespeare(text):
    return ("experiment=shakespeare", f"data.path={text}", "train.device=cpu")


def built(overrides):
    config = compose(list(overrides))
    world = init_world("cpu")
    return build_train_state(config, world, build_components(config, world))


def activation_bytes(overrides):
    """What one pass keeps for its backward pass, and by how much a step raises the peak memory."""
    cpu.keep_freed_memory = lambda: None  # Or the first step's blocks would hide the second's.
    state = built(overrides)
    weights = {tuple(sorted(shape)) for shape, _ in state.weight_specs.values()}
    kept = {}

    def note(tensor):
        if tuple(sorted(tensor.shape)) not in weights:
            storage = getattr(tensor, "elem", tensor).untyped_storage()  # A collective wraps it.
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    steps = loop.steps(state, 2)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        next(steps)
    cpu.release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = psutil.Process().memory_info().rss
    next(steps)
    return sum(kept.values()), peak_resident_bytes(os.getpid()) - before


def context(text, _):
    model = ("model=llama", "model.context=4096", "model.width=256", "model.heads=8")
    recipe = (
        *shakespeare(text),
        *model,
        "model.kv_heads=2",
        "strategy=fsdp",
        "train.micro_batch=1",
    )
    whole, split = (
        [*map(max, zip(*on_ranks(4, activation_bytes, (*recipe, *more)), strict=True))]
        for more in (["train.global_batch=4"], ["train.global_batch=1", "strategy.cp=4"])
    )
    print("| MiB a rank | `cp=1` | `cp=4` | Ratio |\n|---|---|---|---|")
    names = ("Kept for the backward pass", "A step's rise in resident memory")
    for name, a, b in zip(names, whole, split, strict=True):
        print(f"| {name} | {a / 2**20:.0f} | {b / 2**20:.0f} | {b / a:.2f} |")


def expert_bytes(overrides):
    """The memory behind this rank's expert weights and moments, and the size of all experts'."""
    state = built(overrides)
    next(loop.steps(state, 1))
    tensors = sharded_tensors(state.collect()).items()
    views = (view for key, shards in tensors if ".experts." in key for view in shards.values())
    held = {view.untyped_storage().data_ptr(): view.untyped_storage().nbytes() for view in views}
    weights = sum(
        shape.numel() for name, (shape, _) in state.weight_specs.items() if ".experts." in name
    )
    return sum(held.values()), 12 * weights


def expert_state(text, _):
    for experts, ep in ((8, 4), (8, 2), (6, 2), (6, 1)):
        layout = (f"model.experts={experts}", "strategy=fsdp", f"strategy.ep={ep}")
        found = on_ranks(4, expert_bytes, (*shakespeare(text), *MIXTURE, *layout))
        most = max(4 * held / total for held, total in found)
        print(f"{experts} experts with ep={ep} on 4 ranks: the fullest has {most:.3f} of total/4")


def step(text, rounds):
    sizes = [f"model.{key}={value}" for key, value in mixtral_plain.SIZES.items()]
    recipe = [
        "model=llama",
        *sizes,
        f"data.path={text}",
        f"train.global_batch={mixtral_plain.BATCH}",
    ]
    settings = ["train.steps=100000", "eval.every=0", "log.every=1", "train.device=cpu"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "pitstop")
        arguments = ["-m", "trainer", *recipe, *settings, f"run.dir={folder}"]
        contenders = [Contender("Pitstop", arguments, 1, folder)]
        for kind in (("grouped_mm", "fused"), ("eager", "fused"), ("grouped_mm", "default")):
            folder = Path(scratch, "_".join(kind))
            arguments = [mixtral_plain.__file__, *kind, str(folder / "metrics.jsonl")]
            contenders.append(
                Contender("Mixtral, `{}` experts, {} AdamW".format(*kind), arguments, 1, folder)
            )
        race(contenders, rounds, turns=6, seconds=0.5)
    print(table(contenders[0], contenders[1:]))


def muon_seconds(overrides, rounds, all_in_fp32):
    """Both step the same shards of the blocks' matrices, with the same gradients, in turns."""
    if all_in_fp32:  # torch's iterates in bf16, which many CPUs have no instructions for.
        torch.Tensor.bfloat16 = torch.Tensor.float
    state = built(overrides)
    next(loop.steps(state, 1))
    (ours,) = (
        part for part in parts_of(state.strategy.updater.optimizer) if isinstance(part, Muon)
    )
    sharded = [p for p in state.model.blocks.parameters() if p.ndim == 2]
    theirs = torch.optim.Muon(sharded, adjust_lr_fn="match_rms_adamw")
    local = [p for group in ours.param_groups for p in group["params"]]
    for whole, part in zip(sharded, local, strict=True):
        whole.grad = torch.empty_like(whole)
        whole.grad.to_local().normal_()
        part.grad = whole.grad.to_local().clone()
    seconds = []
    for optimizer in (ours, theirs) * (rounds + 1):
        state.world.barrier()
        start = time.perf_counter()
        optimizer.step()
        state.world.barrier()
        seconds.append(time.perf_counter() - start)
    return seconds[2::2], seconds[3::2]


def muon_step(text, rounds):
    overrides = (*shakespeare(text), "strategy=fsdp", "optimizer=muon")
    print("| torch's Muon | Its step (s) | Ours | Speed-up |\n|---|---|---|---|")
    for name, all_in_fp32 in (("As it is, in bf16", False), ("Made to iterate in fp32", True)):
        (ours, theirs), _ = on_ranks(2, muon_seconds, overrides, rounds, all_in_fp32)
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        print(f"| {name} | {spread(theirs, 3)} | {spread(ours, 3)} | {spread(ratios, 1)} |")


@contextlib.contextmanager
def trained(*overrides):
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(Path(scratch, "run"))
        command(PITSTOP, *run.arguments(*overrides), cwd=None)
        yield run


def muon_loss(text, _):
    for optimizer in ("adamw", "muon"):
        with trained(*shakespeare(text), f"optimizer={optimizer}", "log.every=2000") as run:
            print(f"{optimizer}: validation losses {run.column('val_loss')}", flush=True)


def with_balance_loss(overrides, steps):
    """The usual way, in a plain loop: a loss from each batch's own counts and probabilities."""
    model, data = plain_loop.materials([*overrides, "model.balance_rate=0"])
    penalties = []
    loads = []

    def watch(router, inputs, outputs):
        probabilities = F.linear(inputs[0], router.weight).softmax(-1).mean(0)
        counts = outputs[0].flatten().bincount(minlength=len(probabilities)).float()
        loads.append((counts / counts.mean()).max().item())
        penalties.append(counts / counts.mean() @ probabilities)

    def loss_of(inputs, targets):
        penalties.clear()
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        return {"loss": loss, "balance": BALANCE_LOSS * sum(penalties)}

    for router in (module for module in model.modules() if isinstance(module, Router)):
        router.register_forward_hook(watch)
    optimizer = torch.optim.AdamW(
        plain_loop.decay_groups(model), 1e-3, (0.9, 0.99), weight_decay=0.1
    )
    rows = plain_loop.train(
        model, [optimizer], loss_of, plain_loop.batches(data, [12] * steps)
    ).rows
    return torch.tensor(loads).view(steps, -1).amax(1).tolist(), [row["loss"] for row in rows]


def balance(text, _, steps=400):
    constant = (
        f"train.steps={steps}",
        "schedule.warmup=0",
        "schedule.decay=constant",
        "eval.every=0",
    )
    overrides = (*shakespeare(text), *MIXTURE, *constant)
    found = {"The usual balance loss": with_balance_loss(overrides, steps)}
    for name, rate in (("None", 0), ("Pitstop's bias", "null")):
        with trained(*overrides, f"model.balance_rate={rate}") as run:
            found[name] = run.column("expert_load_max"), run.column("loss")
    print("| Balancing | Busiest expert's load over the mean | Training loss |\n|---|---|---|")
    for name, columns in found.items():
        load, loss = (statistics.mean(column[-100:]) for column in columns)
        print(f"| {name} | {load:.2f} | {loss:.3f} |")


def main():
    parts = {
        part.__name__: part for part in (context, expert_state, balance, muon_loss, muon_step, step)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="Tiny Shakespeare")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    fork_server.start("fsdp")
    for name in options.parts:
        parts[name](options.text, options.rounds)
        print(flush=True)


if __name__ == "__main__":
    main()
