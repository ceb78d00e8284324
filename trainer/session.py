"""What hangs off the loop: logging, evaluating and saving. All ranks call each together."""

import time

from trainer import hardware
from trainer.checkpoint.cadence import Cadence
from trainer.checkpoint.format import Manifest
from trainer.checkpoint.store import CheckpointStore
from trainer.evaluation import evaluate
from trainer.parts import Parts
from trainer.settings.secrets import public_tree
from trainer.stability import StabilityMonitor
from trainer.strategies import StepResult
from trainer.telemetry.reporter import Reporter
from trainer.telemetry.speed import SpeedMeter


class Session:
    def __init__(
        self, parts: Parts, store: CheckpointStore, reporter: Reporter, attempt: int
    ) -> None:
        self.parts, self.store, self.reporter, self.attempt = parts, store, reporter, attempt
        self.world, self.progress = parts.world, parts.progress
        self.stability = StabilityMonitor(parts.loss_scale.dynamic)
        self.cadence = Cadence(parts.config.checkpoint, self.world, self.progress.step)
        info, peak = parts.info, None
        if parts.flops_per_sample and self.world.rank == 0:
            flops = hardware.peak_flops(self.world, parts.dtype) * self.world.size
            peak = flops / parts.flops_per_sample
        tokens = info.shape[0] if info.vocab_size and info.shape else None
        self.speed = SpeedMeter(self.progress.samples, tokens, peak)

    def observe(self, result: StepResult) -> None:
        self.stability.observe(self.progress.step, result.grad_norm)
        self.reporter.advance(self.progress.step)

    def log(self, result: StepResult, lr: float) -> None:
        loss = self.world.sum(result.loss.clone()).item()
        self.reporter.row(
            {
                "step": self.progress.step,
                "time": time.time(),
                "loss": loss,
                "grad_norm": result.grad_norm.item(),
                "lr": lr,
                "world_size": self.world.size,
                "attempt": self.attempt,
                **self.speed.read(self.progress.samples),
                "memory_gib": hardware.peak_memory(self.world.device) / 2**30,
            }
        )
        self._account_for_skipped_steps()

    def evaluate(self) -> None:
        if self.parts.val_loader is None:
            return
        self._account_for_skipped_steps()
        with self.speed.paused():
            scores = evaluate(self.parts)
        self.reporter.row({"step": self.progress.step, "time": time.time(), **scores})

    def save(self, last: bool) -> None:
        self._account_for_skipped_steps(last)
        # The state of a diverging run must not push the checkpoints from before out.
        if self.stability.streak and not last:
            return
        parts, step, start = self.parts, self.progress.step, time.monotonic()
        with self.speed.paused():
            self.progress.loss_scale = parts.loss_scale.state()
            manifest = Manifest(self.progress, public_tree(parts.config), parts.info)
            self.store.save(parts.strategy.state(), manifest, self.world)
            self.reporter.event("checkpoint", step=step)
            if self.world.rank == 0:
                self.store.prune(parts.config.checkpoint.keep)
        self.cadence.saved(step, time.monotonic() - start)

    def _account_for_skipped_steps(self, last: bool = False) -> None:
        progress, size = self.progress, self.parts.config.train.global_batch
        steps = self.stability.skipped_steps()
        for step in steps:
            stop = progress.samples - (progress.step - step) * size
            progress.skipped.append([stop - size, stop])
            self.reporter.event("step_skipped", step=step)
        if steps and not self.parts.loss_scale.dynamic:
            more = f" and {len(steps) - 1} more" if len(steps) > 1 else ""
            self.reporter.say(f"skipped step {steps[0]}{more}: loss or gradient not finite")
        self.stability.check(progress.step, last)
