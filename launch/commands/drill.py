"""`pitstop drill`: a short run twice, once with faults, and what each recovery has cost."""

import argparse
import math
import os
from dataclasses import asdict
from pathlib import Path

from launch.commands.arguments import config_parser, split_command
from launch.drill import settings
from launch.drill.node import NodeDrill, fewest_steps, meet
from launch.drill.records import FAULTS, Fault
from launch.drill.verdict import Curves, Verdict, judge
from launch.schedulers import allocation
from launch.schedulers.tools import require_program
from trainer.config.arguments import HUB_COMMIT, Parser, config_sources
from trainer.config.compose import merge_config, partial_config
from trainer.config.hydra_section import Launch
from trainer.config.schema import CommandConfig, Config
from trainer.config.schema.placement import LaunchConfig, PlacementConfig
from trainer.run.directory import new_name
from trainer.run.launch_time import with_one_time
from trainer.run.records import to_json
from trainer.run.stored_config import compose_or_reuse
from trainer.utils.durations import format_duration
from trainer.utils.errors import FatalError, InputError
from trainer.utils.files import require_writable, write_atomically
from trainer.utils.output import printable
from trainer.utils.signals import StopFlag

_COMMAND_SECONDS = 120.0
_THEN = {
    "spare": "a spare took the place of the lost node",
    "shrunk": "the run went on without the lost node",
    "replaced": "the lost node came back with empty memory, and its start-up is in the time",
}
_NO_NODE_COMES = (
    "Slurm would bring no node back, but requeue the job from its last checkpoint; "
    "launch.spares=1 or launch.min_nodes avoids that"
)


def add_options(parser: Parser) -> None:
    """Adds the drill's own flags, which `pitstop submit` takes too."""
    parser.add_argument(
        "--steps", type=int, help="of each run (default: 12, or 16 on several nodes)"
    )
    parser.add_argument(
        "--seconds", type=float, help=f"of a COMMAND's calm run (default: {_COMMAND_SECONDS:g})"
    )
    parser.add_argument(
        "--tolerance", type=float, help="relative above 1 (default: 0, or what rounding explains)"
    )


def given_options(arguments: argparse.Namespace) -> list[str]:
    """The drill's own flags that were given, as they are written."""
    values = {name: getattr(arguments, name) for name in ("steps", "seconds", "tolerance")}
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def check_options(arguments: argparse.Namespace, launch: LaunchConfig, is_command: bool) -> None:
    """Refuses flags that do not apply, or that leave no room for the faults."""
    if (arguments.steps if is_command else arguments.seconds) is not None:
        raise InputError("--steps is for training, and --seconds for a command after --")
    if arguments.steps is not None and arguments.steps < (fewest := fewest_steps(launch)):
        raise InputError(f"--steps={arguments.steps} leaves no room for the faults; use {fewest}")
    if arguments.seconds is not None and not arguments.seconds > 0:
        raise InputError("--seconds must be above 0")
    if not 0 <= (arguments.tolerance or 0) < math.inf:
        raise InputError("--tolerance must be 0 or more")


def main(argv: list[str]) -> int:
    """Runs this node's part of the drill, prints the verdict, and returns the exit code."""
    parser = config_parser(
        "drill",
        usage="pitstop drill [KEY=VALUE ...] [-- COMMAND]",
        description="Train briefly twice, once with a killed rank, a hung one and a lost node. "
        "Exits 1 if a recovery fails or the curves part. Writes only to RUN_DIR.drill.",
    )
    add_options(parser)
    parser.add_argument("--hub-commit", help=argparse.SUPPRESS)
    arguments, command = split_command(parser, argv)
    if arguments.hub_commit:
        os.environ[HUB_COMMIT] = arguments.hub_commit
    job = allocation.current()
    try:
        passed = _drill(arguments, command, job)
    except FatalError as error:
        if job.replaces_nodes:
            raise InputError(str(error)) from None
        raise
    # Kubernetes would start a pod again after any other code.
    return 0 if passed else InputError.exit_code if job.replaces_nodes else 1


def _drill(
    arguments: argparse.Namespace, command: list[str] | None, job: allocation.Allocation
) -> bool:
    config = _config(arguments, command)
    party = meet(config)
    stop = StopFlag()
    with stop.raised_by_signals(impatient=False):
        drill = NodeDrill(config, command, arguments.seconds or _COMMAND_SECONDS, party, stop)
        error = drill.run()
    if error and not drill.has_reference:
        raise type(error)(f"the calm run has failed: {error}")
    folder = party.folder
    verdict = judge(folder, config, drill.causes, arguments.tolerance, str(error or ""))
    for then in filter(None, (fault.then for fault in verdict.faults)):
        verdict.notes += [_THEN[then], *[_NO_NODE_COMES] * (then == "replaced" and job.fixed_size)]
    passed = not verdict.problems
    report = to_json({"ok": passed, "folder": str(folder.path)} | asdict(verdict))
    if party.is_leader:
        write_atomically(folder.report, report + "\n")
    if party.is_leader or not job.fixed_size:  # Slurm joins the output of all nodes.
        print(report if arguments.json else printable(_describe(verdict, folder.path)))
    return passed


def _config(arguments: argparse.Namespace, command: list[str] | None) -> PlacementConfig:
    """The config of both runs. Its `run.dir` is the folder of this run's drills."""
    sources = config_sources(arguments)
    unnamed = new_name()

    def compose(launch: Launch) -> Config:
        config = compose_or_reuse(arguments.overrides, *sources, launch=launch)
        check_options(arguments, config.launch, is_command=False)
        return settings.moved(config, settings.drills_folder(config.run.dir or unnamed))

    config: PlacementConfig
    if command:
        require_program(command[0])
        config = partial_config(merge_config(arguments.overrides, *sources), CommandConfig)
        check_options(arguments, config.launch, is_command=True)
        config = settings.moved(config, settings.drills_folder(config.run.dir))
    else:
        whole = with_one_time(compose, agree=None)
        config = settings.shortened(whole, arguments.steps or fewest_steps(whole.launch))
    require_writable("the drill's folder", Path(config.run.dir or "").expanduser())
    return config


def _describe(verdict: Verdict, folder: Path) -> str:
    has_steps = any(fault.step is not None for fault in verdict.faults)
    back = "trained again" if has_steps else "started again"
    titles = ["fault", "where", "after step", "noticed", back, "steps repeated", "state from"]
    rows = [titles, *map(_cells, verdict.faults)] if verdict.faults else []
    columns = range(len(titles)) if has_steps else (0, 1, 3, 4)
    widths = {n: max((len(row[n]) for row in rows), default=0) for n in columns}
    table = ["  ".join(row[n].ljust(widths[n]) for n in columns).rstrip() for row in rows]
    curves = verdict.curves
    agreement = [] if curves and curves.parted_at else [_describe_curves(curves)]
    outcome = "the drill has failed" if verdict.problems else "the drill has passed"
    ending = f"{outcome}; its logs are in {folder}"
    return "\n".join([*table, *verdict.notes, *agreement, *verdict.problems, ending])


def _cells(fault: Fault) -> list[str]:
    where = fault.host if fault.rank is None else f"rank {fault.rank} on {fault.host}"
    seconds = (fault.noticed_seconds, fault.recovered_seconds)
    times = [None if value is None else format_duration(value) for value in seconds]
    values = [FAULTS[fault.cause], where, fault.step, *times, fault.repeated, fault.source]
    return ["-" if value is None else str(value) for value in values]


def _describe_curves(curves: Curves | None) -> str:
    if not curves:
        return "no curves were compared, for lack of losses in metrics.jsonl"
    if not curves.gap:
        return f"the curves agree: all {curves.steps} steps are identical"
    return (
        f"the curves agree: over {curves.steps} steps they differ by at most {curves.gap:.1e}, "
        f"and {curves.tolerance:g} is allowed"
    )
