"""Each layout's step on 2 ranks beside its peers, and the share of it that is Pitstop's own."""

import argparse
import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import engines_bare as bare
import engines_peers as peers
import torch
from figures import draw
from race import Contender, race, speedup

from launch.supervisor import fork_server
from launch.supervisor.ranks import run_ranks
from trainer.config.compose import compose
from trainer.health.failures import Failure
from trainer.training import worker
from trainer.training.callbacks.monitoring import Monitoring

PIPELINE = f"strategy.pp=2 train.micro_batch={bare.PIPELINE_MICRO_BATCH}"
LAYOUTS = {
    "ddp": "strategy=ddp",
    "fsdp": "strategy=fsdp",
    "tp": "strategy=fsdp strategy.tp=2",
    "pp": f"strategy=fsdp {PIPELINE}",
    "zero1": "strategy=deepspeed strategy.zero=1",
    "zero2": "strategy=deepspeed strategy.zero=2",
    "zero3": "strategy=deepspeed strategy.zero=3",
    "ds_tp": "strategy=deepspeed strategy.tp=2",
    "ds_pp": f"strategy=deepspeed {PIPELINE}",
}
RECIPE = [
    *("experiment=demo", "model=llama", "train.device=cpu", "eval.every=0", "log.every=1"),
    *(f"model.{key}={getattr(bare.MODEL, key)}" for key in ("layers", "heads", "width", "tie")),
    *(f"train.global_batch={bare.BATCH}", "optimizer.lr=1e-4", "checkpoint.every=0"),
]


class OwnTime:
    """Adds up the time in which the innermost timed call is Pitstop's and not an engine's."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._ours = True
        self._since = time.thread_time()

    def switch(self, ours: bool) -> bool:
        # This thread's CPU time: waiting for a peer that is still computing is not work.
        now = time.thread_time()
        before = self._ours
        self.seconds += (now - self._since) * before
        self._ours = ours
        self._since = now
        return before

    def wrap(self, owner: object, name: str, ours: bool) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def timed(*args, **kwargs):
            before = self.switch(ours)
            try:
                return function(*args, **kwargs)
            finally:
                self.switch(before)

        setattr(owner, name, timed)


def own_share(overrides: list[str]) -> float:
    """The median over steps. What any script must do is the engine's: passes, norm and update."""
    import deepspeed
    from torch.distributed.pipelining import schedules

    from trainer.optim import update
    from trainer.strategies import ddp
    from trainer.strategies.fsdp import parameters
    from trainer.strategies.passes import objective as passes
    from trainer.tasks.cross_entropy import CrossEntropy

    clock = OwnTime()
    marks = []
    for owner, names in {
        torch.nn.Module: ["__call__"],
        torch.Tensor: ["backward"],
        torch.optim.AdamW: ["step", "zero_grad"],
        schedules.PipelineScheduleSingle: ["step"],
        deepspeed.DeepSpeedEngine: ["backward", "step"],
        deepspeed.PipelineEngine: ["train_batch"],
        CrossEntropy: ["loss"],
        ddp: ["squared_norm"],
        parameters: ["squared_norm"],
    }.items():
        for name in names:
            clock.wrap(owner, name, ours=False)
    clock.wrap(passes.Objective, "forward", ours=True)
    clock.wrap(update.Updater, "apply", ours=True)
    on_step = Monitoring.on_step

    def mark(*arguments):
        clock.switch(True)
        marks.append((clock.seconds, time.perf_counter()))
        on_step(*arguments)

    Monitoring.on_step = mark
    with contextlib.redirect_stdout(None):
        worker.run(compose(overrides))
    pairs = itertools.pairwise(marks[1:])
    return statistics.median((b[0] - a[0]) / (b[1] - a[1]) for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    fork_server.start("fsdp", "deepspeed")
    print("| Layout | Step (ms) | Bare script | Lightning | Accelerate | Pitstop's own work |")
    print("|---|---|---|---|---|---|")
    panels = {}
    for layout in options.layouts:
        overrides = [*RECIPE, *LAYOUTS[layout].split()]
        scripts = {"Bare script": [bare.__file__]}
        scripts |= {
            p.title(): [peers.__file__, p] for p, its in peers.LAYOUTS.items() if layout in its
        }
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            others = []
            ours = Contender("Pitstop", ["-m", "trainer", *overrides, f"run.dir={run}"], 2, run)
            for name, script in scripts.items():
                metrics = Path(scratch, name, "metrics.jsonl")
                others.append(Contender(name, [*script, layout, str(metrics)], 2, metrics.parent))
            race([ours, *others], options.rounds, turns=8, seconds=0.25)
            shares = run_ranks(2, own_share, [*overrides, "train.steps=8", f"run.dir={run}2"])
        assert not isinstance(shares, Failure), shares.traceback
        ratios = {
            one.name: "{:.2f} ({:.2f} to {:.2f})".format(*speedup(ours, one)) for one in others
        }
        cells = [f"`{LAYOUTS[layout]}`", f"{statistics.median(ours.step_ms):.0f}"]
        cells += [ratios.get(name, "") for name in ("Bare script", "Lightning", "Accelerate")]
        print(f"| {' | '.join(cells)} | {max(shares):.1%} |", flush=True)
        if layout in ("ddp", "fsdp", "zero3"):
            panels[LAYOUTS[layout]] = {one.name: one.step_ms for one in (ours, *others)}
    draw("engines", "Milliseconds a step", panels)


if __name__ == "__main__":
    main()
