"""`pitstop train`: one run, or a sweep of them."""

import sys
from dataclasses import replace
from pathlib import Path

from trainer import main as rank
from trainer.config import Config, RunConfig
from trainer.errors import FatalError
from trainer.run.directory import new_name
from trainer.settings.arguments import launched, training_parser
from trainer.settings.compose import compose
from trainer.settings.overrides import sweep
from trainer.settings.secrets import public_yaml, redact

_PROG = "pitstop train"


def main(argv: list[str]) -> int:
    if launched():  # By `torchrun --no-python pitstop train`.
        return rank.main(argv, _PROG)
    arguments = training_parser(_PROG).parse_intermixed_args(argv)
    jobs = sweep(arguments.overrides) if arguments.multirun else [arguments.overrides]
    # All jobs are checked before the first one starts.
    configs = [compose(job, arguments.config_dir, arguments.config_name) for job in jobs]
    if arguments.print_config:
        sys.stdout.write("---\n".join(map(public_yaml, configs)))
        return 0

    from launch.supervisor.restarts import check, supervise

    if not arguments.multirun:
        supervise(replace(configs[0], run=RunConfig(configs[0].run.dir or new_name())))
        return 0
    check(configs)
    worst = 0
    for number, (job, config) in enumerate(zip(jobs, _separate(configs), strict=True)):
        swept = dict(text.split("=", 1) for text in job if text not in arguments.overrides)
        shown = " ".join(f"{key}={redact(v, key.split('.')[-1])}" for key, v in swept.items())
        print(f"job {number} (of {len(jobs)}): {shown}", flush=True)
        try:
            supervise(config)
        except FatalError as error:
            worst = max(worst, error.report())
    return worst


def _separate(configs: list[Config]) -> list[Config]:
    """Gives each job a numbered folder wherever jobs would otherwise share one."""
    sweep_dir = new_name()
    runs = _numbered([config.run.dir or sweep_dir for config in configs])
    stores = _numbered([config.checkpoint.dir for config in configs])
    return [
        replace(config, run=RunConfig(run), checkpoint=replace(config.checkpoint, dir=store))
        for config, run, store in zip(configs, runs, stores, strict=True)
    ]


def _numbered(folders: list[str | None]) -> list[str | None]:
    if len(set(folders)) == len(folders) > 1:
        return folders
    return [folder and str(Path(folder, str(number))) for number, folder in enumerate(folders)]
