"""`pitstop exec`: the same supervision for a script that is not ours."""

from dataclasses import replace

from launch.commands.arguments import config_parser, split_command
from launch.schedulers.tools import require_program
from launch.workloads import training
from trainer.config.arguments import config_sources
from trainer.config.compose import merge_config, partial_config
from trainer.config.schema import CommandConfig
from trainer.config.schema.placement import RunConfig
from trainer.run.directory import RunDir, new_name
from trainer.utils.errors import InputError
from trainer.utils.signals import StopFlag


def main(argv: list[str]) -> int:
    """Supervises the user's command on this node, and returns the exit code."""
    parser = config_parser(
        "exec",
        usage="pitstop exec [KEY=VALUE ...] -- COMMAND",
        description="Run COMMAND once a rank, with torchrun's variables and TF_CONFIG, "
        "and start all again when one fails.",
        json_help=None,
    )
    arguments, command = split_command(parser, argv)
    if not command:
        raise InputError("no command is given; write pitstop exec [KEY=VALUE ...] -- COMMAND")
    config = partial_config(
        merge_config(arguments.overrides, *config_sources(arguments)), CommandConfig
    )
    config = replace(config, run=RunConfig(config.run.dir or new_name()))
    require_program(command[0])
    if (run_dir := RunDir(config.run.dir or "")).has_config() and "train" in run_dir.config():
        raise InputError(f"{run_dir.path} holds a run of pitstop train; choose another run.dir")
    stop = StopFlag()
    with stop.raised_by_signals(impatient=True):
        print(f"run directory: {config.run.dir}", flush=True)
        return training.run_command(config, command, stop)
