"""`pitstop train`: one run, or a sweep of them."""

import contextlib
import itertools
import os
import sys
import time
from argparse import Namespace

from launch.workloads import training
from trainer import main as rank
from trainer.config.arguments import HUB_COMMIT, config_sources, launched, training_parser
from trainer.config.compose import hydra_config, sweep_folder
from trainer.config.hydra_section import Launch, is_hydra_override
from trainer.config.overrides import is_sweep, sweep
from trainer.config.schema import Config
from trainer.config.secrets import public_yaml, redact
from trainer.run.directory import new_name
from trainer.run.launch_time import with_one_time
from trainer.run.stored_config import compose_or_reuse
from trainer.utils.errors import InputError
from trainer.utils.signals import StopFlag

_PROG = "pitstop train"


def main(argv: list[str]) -> int:
    """Trains under the supervisor, or as one rank under torchrun, and returns the exit code."""
    if launched():  # By `torchrun --no-python pitstop train`.
        return rank.main(argv, _PROG)
    launched_at = time.time()
    arguments = training_parser(_PROG).parse_intermixed_args(argv)
    if arguments.multirun:
        return _sweep(arguments)

    def compose(launch: Launch) -> Config:
        return compose_or_reuse(arguments.overrides, *config_sources(arguments), launch=launch)

    if arguments.print_config:
        sys.stdout.write(public_yaml(compose(Launch())))
        return 0
    config = with_one_time(compose, agree=None)
    if arguments.hub_commit:
        os.environ[HUB_COMMIT] = arguments.hub_commit
    stop = StopFlag()
    with stop.raised_by_signals(impatient=True):
        return training.run(config, launched_at, stop)


def _sweep(arguments: Namespace) -> int:
    sources = config_sources(arguments)
    swept = [text for text in arguments.overrides if is_sweep(text) and not is_hydra_override(text)]
    fixed = [text for text in arguments.overrides if text not in swept]
    # A config may not compose without a choice for a group that is swept.
    one_job = [*fixed, *itertools.chain.from_iterable(map(_first_value, swept))]
    whole = hydra_config(one_job, *sources[:2])
    choices = whole.hydra.runtime.choices
    if choices["hydra/launcher"] != "basic":
        raise InputError(
            f"hydra/launcher={choices['hydra/launcher']} cannot be used, since Pitstop starts a "
            "job's ranks itself; add hydra/launcher=basic, or queue each job with pitstop submit"
        )
    now = Launch().now

    def compose_job(overrides: list[str], number: int) -> Config:
        return compose_or_reuse(overrides, *sources, launch=Launch(now, number))

    stop = StopFlag()
    if choices["hydra/sweeper"] != "basic":
        from launch.workloads.sweeper import PluginSweep

        if arguments.print_config:
            raise InputError("--print-config cannot show the jobs that a sweeper has yet to choose")
        folder = sweep_folder(one_job, *sources[:2], Launch(now, 0)) or new_name()
        plugin = PluginSweep(whole, lambda own, n: compose_job([*fixed, *own], n), folder, stop)
        with stop.raised_by_signals(impatient=True):
            return plugin.run(swept)
    named = {text.partition("=")[0] for text in arguments.overrides}
    listed = (whole.hydra.sweeper.params or {}).items()
    jobs = sweep([*(f"{k}={v}" for k, v in listed if k not in named), *arguments.overrides])
    # All jobs are checked before the first one starts.
    configs = [compose_job(job, number) for number, job in enumerate(jobs)]
    if arguments.print_config:
        sys.stdout.write("---\n".join(map(public_yaml, configs)))
        return 0
    titles = [
        f"job {number} (of {len(jobs)}): {_swept_values(job, arguments.overrides)}"
        for number, job in enumerate(jobs)
    ]
    with stop.raised_by_signals(impatient=True):
        return training.run_sweep(configs, titles, stop)


def _first_value(swept: str) -> list[str]:
    with contextlib.suppress(InputError):  # An interval has none.
        return sweep([swept])[0]
    return []


def _swept_values(job: list[str], overrides: list[str]) -> str:
    swept = dict(text.split("=", 1) for text in job if text not in overrides)
    return " ".join(f"{key}={redact(value, key.split('.')[-1])}" for key, value in swept.items())
