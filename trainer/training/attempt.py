"""One attempt's training on one rank, from a loaded state to its end."""

import contextlib
import gc
import os
import shutil
import socket
from dataclasses import dataclass
from typing import Any

from trainer.checkpoint.export import kept
from trainer.checkpoint.store import folder_name
from trainer.config.schema import Config
from trainer.health.monitor import HealthMonitor
from trainer.run.directory import Attempt, RunDir
from trainer.run.records import has_evaluation
from trainer.telemetry import trackers
from trainer.telemetry.console import open_console
from trainer.telemetry.logs import logging_to
from trainer.telemetry.reporter import LeadReporter, Reporter
from trainer.training import announce, decoding, loop
from trainer.training.callbacks.evaluator import Evaluator
from trainer.training.callbacks.monitoring import Monitoring
from trainer.training.callbacks.rows import RowWriter, StepMetrics
from trainer.training.callbacks.run import Requests, Run
from trainer.training.callbacks.text_samples import TextSamples
from trainer.training.callbacks.user import SyncedCallback
from trainer.training.course import open_accounts
from trainer.training.generation import TextGenerator
from trainer.training.recovery.checkpointer import Checkpointer
from trainer.training.recovery.resume import ResumePoint
from trainer.training.recovery.rollback import Rollbacks
from trainer.training.recovery.snapshotter import Snapshotter
from trainer.training.setup.train_state import TrainState
from trainer.training.trainer import Trainer
from trainer.utils.errors import Corrupted, Diverged, FatalError, using_storage


@dataclass
class PreparedAttempt:
    """An attempt that has passed every check, and has not yet written anything."""

    config: Config
    start: ResumePoint
    state: TrainState
    tracker_names: list[str]
    # The overrides that `strategy=auto` has chosen.
    planned: list[str]
    text_generator: TextGenerator | None
    hub_commits: dict[str, str]
    # The digests of the user's Python files.
    code: dict[str, str]

    def train(self) -> dict[str, Any] | None:
        """Trains to the end, and returns the latest metrics, or None after a signal."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.state.strategy.close)
            stack.callback(self.state.strategy.setup.attention.close)
            trainer = self._open(stack)
            config = self.config
            needs_best = bool(config.checkpoint.keep_best or config.eval.patience)
            checkpointer = Checkpointer(config, trainer, self.start, needs_best)
            self._allow_rescue(checkpointer.snapshotter)
            # A fork must not depend on its parent keeping that checkpoint.
            trainer.save_requested = self.start.is_new_fork
            self._start_callbacks(trainer, checkpointer, stack)
            _train_with_rollbacks(trainer, checkpointer, self.start.run_dir)
            return self._finish(trainer, checkpointer)

    def _allow_rescue(self, snapshotter: Snapshotter) -> None:
        state = self.state
        strategy = state.strategy
        # After a failure in mid-step, nothing says whether these belong to the replica's step.
        if snapshotter.snapshots and not (state.callback_state.callbacks or strategy.average):
            supervision = self.start.supervision
            supervision.rescue = lambda: snapshotter.rescue(strategy.replica(), state.distance)

    def _open(self, stack: contextlib.ExitStack) -> Trainer:
        """Records the attempt, and opens the logs, the console and the trackers."""
        config = self.config
        state = self.state
        world = state.world
        run_dir = self.start.run_dir
        supervision = self.start.supervision
        workers = world.all_gather_object(
            {"rank": world.rank, "pid": os.getpid(), "host": socket.gethostname()}
        )
        reporter = Reporter()
        attempt = Attempt("", 0)
        peak_flops = None
        previous_config: dict[str, Any] = {}
        previous_code: dict[str, str] = {}
        if world.rank == 0:
            self.start.take_over_store(stack)
            environment = announce.describe_environment(state, workers, run_dir)
            peak_flops = environment["hardware"]["peak_flops_per_rank"]
            with using_storage(run_dir.path):
                if self._config_may_be_new and run_dir.has_config():
                    previous_config = run_dir.config()
                previous_code = run_dir.environment().get("code", {})
                attempt = self._record(environment | {"code": previous_code | self.code})
                run_trackers = trackers.Trackers(self.tracker_names, run_dir, attempt.number)
            console = open_console(config.train.last_step, state.stages)
            timeout = config.log.tracker_timeout
            reporter = LeadReporter(run_dir, supervision.fence, console, run_trackers, timeout)
        attempt, peak_flops = world.broadcast_object((attempt, peak_flops))
        accounts = open_accounts(run_dir, supervision, world)
        stack.enter_context(logging_to(run_dir.log(f"rank{world.rank}", attempt.number)))
        stack.push(
            lambda _, error, __: reporter.close(patient=not error or isinstance(error, FatalError))
        )
        announce.announce(config, state, reporter, workers)
        announce.announce_start(config, state, self.start, reporter, accounts.totals.step)
        announce.announce_transport(world, reporter)
        announce.announce_changes(previous_config, config, state.progress, reporter)
        announce.announce_code_changes(previous_code, self.code, state.progress.step, reporter)
        announce.announce_data(state.data, self.start, config, reporter)
        if self.planned:
            reporter.event("plan", overrides=self.planned)
            reporter.say(f"strategy=auto chose {' '.join(self.planned)}")
        for finding in supervision.findings:
            reporter.event("doctor", **finding)
        hosts = [str(worker["host"]) for worker in workers]
        monitor = HealthMonitor(
            config.health, state.strategy, reporter, supervision.heartbeat, hosts
        )
        return Trainer(
            state, reporter, attempt, supervision, monitor, accounts, config.log.every, peak_flops
        )

    @property
    def _config_may_be_new(self) -> bool:
        """False in a restart, which need not spend its time on reading and writing YAML."""
        return bool(self.planned) or not self.start.supervision.has_trained

    def _record(self, environment: dict[str, Any]) -> Attempt:
        """On rank 0: counts the attempt in the run directory."""
        start = self.start
        launch = start.supervision.fence.holder.token
        config = self.config if self._config_may_be_new or not start.run_dir.has_config() else None
        attempt = start.run_dir.begin_attempt(
            config, environment, launch, start.inherited, start.parent, self.hub_commits
        )
        if config:
            kept.keep(start.run_dir, config.model, self.state.info)
        return attempt

    def _start_callbacks(
        self, trainer: Trainer, checkpointer: Checkpointer, stack: contextlib.ExitStack
    ) -> None:
        """Sets up the callbacks, in the order in which they are called."""
        config = self.config
        requests = Requests()
        trainer.run = Run(trainer, self.start.run_dir.path, requests)
        monitoring = Monitoring(trainer, config.health, config.log, self.start.run_dir)
        stack.callback(monitoring.close)
        step_metrics = StepMetrics(trainer)
        evaluator = Evaluator(trainer, config.eval, checkpointer)
        users = self.state.callback_state.callbacks
        trainer.callbacks = [
            monitoring,
            step_metrics,
            *(SyncedCallback(name, one, trainer, requests) for name, one in users.items()),
            RowWriter(trainer),
            evaluator,
        ]
        if self.text_generator:
            window = decoding.window(config.model, self.state.model, self.text_generator.context)
            # These layouts run the model layer by layer, on tokens alone.
            dims = self.state.dims
            is_split = dims.pp > 1 or (dims.tp > 1 and config.strategy.name == "fsdp")
            cached = decoding.has_cache(self.state.model) and not is_split
            samples = TextSamples(trainer, config.eval, self.text_generator, window, cached)
            trainer.callbacks.append(SyncedCallback("eval.prompts", samples, trainer, requests))
        # They refer to the trainer, and would keep the model alive until a garbage collection.
        stack.callback(trainer.callbacks.clear)
        stack.callback(delattr, trainer, "run")
        self._catch_up(trainer, step_metrics, evaluator)

    def _catch_up(self, trainer: Trainer, step_metrics: StepMetrics, evaluator: Evaluator) -> None:
        """Fires `on_start`, and writes the row and runs the evaluation that a crash cut off."""
        start = self.start
        users = bool(self.state.callback_state.callbacks)
        logged, evaluated = trainer.world.broadcast_object(
            self._rows_written() if trainer.world.rank == 0 else (True, True)
        )
        # A callback's saved state has not seen an evaluation that came after the save.
        unseen = users and not start.was_evaluated
        parent = trainer.progress.parent
        if parent and parent["step"] == trainer.progress.step:  # The parent has this step's rows.
            logged = evaluated = True
            unseen = unseen and start.is_new_fork
        result = start.snapshot.note.result if start.snapshot else None
        if result and not logged and trainer.due(self.config.log.every):
            step_metrics.log_result(result)
            trainer.write_row()
        trainer.fire("on_start")
        if unseen or not evaluated:
            evaluator.evaluate_if_due(tell_callbacks=unseen or not users)

    def _rows_written(self) -> tuple[bool, bool]:
        """Whether the restored step's training row, and its evaluation, need not be written."""
        step = self.state.progress.step
        with using_storage(self.start.run_dir.path):
            rows = self.start.run_dir.metrics.recent()
        if rows and rows[-1]["step"] > step:
            return True, True
        rows = [row for row in rows if row["step"] == step]
        return any("loss" in row for row in rows), any(map(has_evaluation, rows))

    def _finish(self, trainer: Trainer, checkpointer: Checkpointer) -> dict[str, Any] | None:
        """Records how training ended."""
        reporter = trainer.reporter
        step = trainer.progress.step
        ended = step == trainer.last_step or checkpointer.flags.asked_to_stop
        if ended:
            trainer.heartbeat.beat("start")  # A callback may take its time now.
            trainer.fire("on_end")
            checkpointer.save_changes()
            reporter.event("finish", step=step, complete=step == self.config.train.steps)
        else:
            reporter.event("interrupted", step=step)
        if step:
            reporter.say(f"saved step {step} in {self.start.store.url}/{folder_name(step)}")
        if ended:
            trainer.wait_for_records(self.config.checkpoint.retry_seconds)
        reporter.ledger(trainer.accounts.row(trainer.monitor.joules, closed=True))
        trainer.world.barrier()
        if step == self.config.train.steps and trainer.world.rank == 0:
            shutil.rmtree(self.start.run_dir.stream, ignore_errors=True)
        return dict(trainer.metrics) if ended else None


def _train_with_rollbacks(trainer: Trainer, checkpointer: Checkpointer, run_dir: RunDir) -> None:
    """Runs the loop, and after a divergence or corruption rolls back and runs it again."""
    rollbacks = Rollbacks(trainer, checkpointer)
    # Otherwise each full collection walks all of torch's modules, in mid-step.
    gc.freeze()
    while True:
        try:
            return loop.train(trainer, checkpointer, run_dir.stream)
        except Diverged as error:
            with trainer.outside_training("recovery"):
                rollbacks.roll_back_diverged(error)
        except Corrupted as error:
            with trainer.outside_training("recovery"):
                rollbacks.roll_back_corrupted(error)
