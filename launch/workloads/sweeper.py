"""Runs a sweep whose jobs a Hydra sweeper plugin chooses, such as Optuna's."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from launch.workloads import training
from trainer.config.schema import Config
from trainer.config.schema.placement import RunConfig
from trainer.run.best import best_score
from trainer.run.directory import RunDir
from trainer.utils.errors import EXIT_INTERRUPTED, FatalError, InputError, brief
from trainer.utils.signals import StopFlag


class _Interrupted(BaseException):
    """Gets past a sweeper, which would take an `Exception` for one failed job."""


class PitstopLauncher(Launcher):
    """The launcher that a sweeper is given. Its task function takes a job's overrides."""

    __module__ = "hydra_plugins.pitstop"  # Hydra takes plugins from this package alone.

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        """Keeps the function that runs one job."""
        self._run_job = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[Any]:
        """Runs the jobs one after the other."""
        return [self._run_job(list(overrides)) for overrides in job_overrides]


@dataclass
class PluginSweep:
    """Trains each job that the plugin asks for, and answers with its best score."""

    hydra_config: DictConfig
    # Takes a job's swept overrides and its number.
    compose_job: Callable[[list[str], int], Config]
    folder: str
    stop: StopFlag
    _number: int = -1
    _worst: int = 0

    def run(self, swept: list[str]) -> int:
        """Lets the plugin sweep over the `swept` overrides, and returns the worst exit code."""
        hydra = self.hydra_config.hydra
        hydra.sweep.dir = self.folder
        hydra.launcher = {"_target_": f"{PitstopLauncher.__module__}.PitstopLauncher"}
        plugins = Plugins.instance()
        sys.modules[PitstopLauncher.__module__] = sys.modules[__name__]
        plugins.register(PitstopLauncher)
        # With this a sweeper checks a batch of jobs beforehand.
        loader: Any = SimpleNamespace(
            load_sweep_config=lambda master_config, sweep_overrides: self.compose_job(
                sweep_overrides, 0
            )
        )
        no_callbacks: Any = None
        try:
            sweeper = plugins.instantiate_sweeper(
                config=self.hydra_config,
                hydra_context=HydraContext(loader, no_callbacks),
                task_function=self._run_job,
            )
            sweeper.sweep(arguments=swept)
        except _Interrupted:
            return EXIT_INTERRUPTED
        except FatalError:
            raise
        except Exception as error:  # A plugin's errors have no common base.
            kind = InputError if self._number < 0 else FatalError
            raise kind(f"hydra.sweeper={hydra.sweeper._target_}: {brief(error)}") from None
        return self._worst

    def _run_job(self, swept: list[str]) -> JobReturn:
        result = JobReturn(overrides=swept, status=JobStatus.COMPLETED)
        try:
            config = self._next_config(swept)
            print(f"job {self._number}: {' '.join(swept)}", flush=True)
            if training.run(config, time.time(), self.stop) == EXIT_INTERRUPTED:
                raise _Interrupted
            if not (score := best_score(RunDir(config.run.dir or ""))):
                raise FatalError(
                    f"the sweeper needs checkpoint.best_metric={config.checkpoint.best_metric}, "
                    "and the job has logged no finite value of it"
                )
            print(f"job {self._number}: {score.metric} {score.value:.6g}", flush=True)
            result.return_value = score.value
        except InputError:
            raise
        except FatalError as error:
            self._worst = max(self._worst, error.exit_code)
            result.status = JobStatus.FAILED
            result.return_value = error
        return result

    def _next_config(self, swept: list[str]) -> Config:
        """A job's config, with folders of its own. An earlier sweep's job must not be resumed."""
        unnumbered = self.compose_job(swept, -1)
        direction = str(self.hydra_config.hydra.sweeper.get("direction", "")).lower()
        if ("maximize" if unnumbered.checkpoint.best_sign > 0 else "minimize") in direction:
            raise InputError(
                "hydra.sweeper.direction is the opposite of what is better for "
                f"checkpoint.best_metric={unnumbered.checkpoint.best_metric}"
            )
        while True:
            self._number += 1
            config = self.compose_job(swept, self._number)
            run, store = config.run.dir, config.checkpoint.dir
            if run == unnumbered.run.dir:
                run = f"{run or self.folder}/{self._number}"
            if store and store == unnumbered.checkpoint.dir:
                store = f"{store.rstrip('/')}/{self._number}"
            if not RunDir(run or "").exists():
                Path(self.folder).expanduser().mkdir(parents=True, exist_ok=True)
                checkpoint = replace(config.checkpoint, dir=store)
                return replace(config, run=RunConfig(run), checkpoint=checkpoint)
