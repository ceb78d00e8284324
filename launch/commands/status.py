"""`pitstop status`: how a run stands, from its directory and from its scheduler."""

import json
import statistics
import sys
import time
from dataclasses import asdict
from typing import Any

from launch.commands.arguments import add_json_argument, run_parser
from launch.report import wording
from launch.report.summary import summarize
from launch.schedulers.jobs import Job
from launch.schedulers.lookup import job_of
from trainer.run.directory import RunDir
from trainer.run.lease import looks_alive
from trainer.utils.durations import format_duration
from trainer.utils.errors import FatalError

# How often to ask the scheduler about a live run. Its controller serves a whole cluster.
_SCHEDULER_SECONDS = 30.0
_GAUGES = {"own_ms": "own work (ms)", "watts": "power (W)", "celsius": "temperature (°C)"}


def main(argv: list[str]) -> int:
    """Prints the run's status, once or with `--watch` until the run ends."""
    parser = run_parser("status", "Show how a run and its job stand. Writes nothing.")
    add_json_argument(parser)
    parser.add_argument("--watch", "-w", action="store_true", help="keep showing it until it ends")
    arguments = parser.parse_args(argv)
    run = RunDir(arguments.run_dir)
    asked_at = -_SCHEDULER_SECONDS
    while True:
        live = looks_alive(run.path)
        if time.monotonic() - asked_at >= _SCHEDULER_SECONDS or not live:
            job, job_error = _job(run, arguments.namespace)
            asked_at = time.monotonic()
        if not (job or live or run.job()):
            run.identity()
        found = summarize(run, job, live) | {"job": job and asdict(job), "job_error": job_error}
        clear = "\x1b[H\x1b[J" if arguments.watch and sys.stdout.isatty() else ""
        print(json.dumps(found) if arguments.json else clear + _describe(found, job), flush=True)
        if not arguments.watch or found["state"] not in ("running", "queued"):
            return 0
        time.sleep(1 if live or not job else _SCHEDULER_SECONDS / 3)


def _job(run: RunDir, namespace: str | None) -> tuple[Job | None, str | None]:
    """Returns the run's job, and the error's text if the scheduler cannot be asked."""
    try:
        return job_of(run, namespace), None
    except FatalError as error:
        return None, str(error)


def _describe(found: dict[str, Any], job: Job | None) -> str:
    lines = [f"{found['run_dir']}: {found['state']}"]
    if found["step"]:
        shown = {k: v for k, v in found["scores"].items() if k.partition("/")[0] == "val_loss"}
        shown = {"loss": found["loss"]} | shown
        losses = [f"{key} {value:.4f}" for key, value in shown.items() if value is not None]
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(found["time"]))
        steps = "/".join(str(found[key]) for key in ("step", "steps") if found[key])
        progress = f"step {steps} on {found['world_size']} rank(s) at {when}"
        lines.append(", ".join([progress, *losses]))
    if found["samples_per_s"]:
        unit = "tokens" if found["tokens_per_s"] else "samples"
        figures = [f"{found[f'{unit}_per_s']:,.0f} {unit}/s"]
        if found["mfu"]:
            figures.append(f"MFU {found['mfu']:.0%}")
        if found["seconds_left"]:
            figures.append(f"{format_duration(found['seconds_left'])} left")
        lines.append(", ".join(figures))
    lines += _gauges(found["health"] or {})
    if statement := found["ledger"]:
        lines.append(
            ", ".join(f"{key} {value}" for key, value in wording.totals(statement).items())
        )
        spent = [
            (name, seconds) for name, seconds in statement["seconds"].items() if seconds >= 0.05
        ]
        lines.append(", ".join(f"{wording.account(n)} {format_duration(s)}" for n, s in spent))
    if found["checkpoint_step"]:
        lines.append(f"last checkpoint at step {found['checkpoint_step']}")
    if best := found["best"]:
        lines.append("best {metric} {value:.4f} at step {step}".format_map(best))
    if parent := found["parent"]:
        lines.append("forked from step {step} of {dir}".format_map(parent))
    if last := found["last_failure"]:
        where = f" on {last['host']}" if last["host"] else ""
        lines.append(f"{found['failure_count']} failure(s), the last{where}: {last['reason']}")
    lines += [f"{event['event']}: {wording.alert(event)}" for event in found["alerts"]]
    if job or found["job_error"]:
        lines.append(str(job or f"its job is unknown: {found['job_error']}"))
    # An error's text must not drive the terminal.
    return "\n  ".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def _gauges(row: dict[str, Any]) -> list[str]:
    lines = []
    for key, name in _GAUGES.items():
        if known := {
            rank: value for rank, value in enumerate(row.get(key, ())) if value is not None
        }:
            most = max(known, key=known.__getitem__)
            usual = statistics.median(known.values())
            lines.append(f"{name}: median {usual:.4g}, most {known[most]:.4g} on rank {most}")
    return lines
