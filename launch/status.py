"""`pitstop status`: how a run stands, from its directory and from its scheduler."""

import json
import time
from dataclasses import asdict
from typing import Any

from launch.schedulers.jobs import Job
from launch.schedulers.lookup import job_of
from trainer.errors import FatalError
from trainer.run.directory import RunDir
from trainer.run.lease import looks_alive
from trainer.settings.arguments import Parser


def run_parser(command: str, description: str) -> Parser:
    parser = Parser(prog=f"pitstop {command}", description=description)
    parser.add_argument("run_dir", metavar="RUN_DIR", help="on Kubernetes, as the pods see it")
    parser.add_argument("--namespace", "-n", help="of its Job, if this machine lacks the volume")
    return parser


def main(argv: list[str]) -> int:
    parser = run_parser("status", "Show how a run and its job stand. Writes nothing.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    run, job, trouble = RunDir(arguments.run_dir), None, None
    try:
        job = job_of(run, arguments.namespace)
    except FatalError as error:
        trouble = str(error)
    live = looks_alive(run.path)
    if not (job or live or run.job()):
        run.identity()
    found = _findings(run, job, live) | {"job": job and asdict(job), "job_error": trouble}
    print(json.dumps(found) if arguments.json else _describe(found, job))
    return 0


def _findings(run: RunDir, job: Job | None, live: bool) -> dict[str, Any]:
    events = [event for event, _ in run.events.read()]
    rows = run.metrics.recent()
    failures = [event for event in events if event["event"] == "failure"]
    saves = [event["step"] for event in events if event["event"] == "checkpoint"]
    trained = next((row for row in reversed(rows) if "loss" in row), {})
    scored = next((row for row in reversed(rows) if "val_loss" in row), {})
    return {
        "run_dir": str(run.path),
        "state": _state(run, events, job, live),
        **{key: trained.get(key) for key in ("step", "time", "loss", "world_size")},
        "steps": run.config().get("train", {}).get("steps") if run.has_config() else None,
        "val_loss": scored.get("val_loss"),
        "checkpoint": saves[-1] if saves else None,
        "failures": len(failures),
        "last_failure": failures[-1] if failures else None,
    }


def _state(run: RunDir, events: list[dict[str, Any]], job: Job | None, live: bool) -> str:
    last = events[-1] if events else {}
    if live:
        return "running"
    if last.get("event") == "finish" and last["complete"]:
        return "finished"
    if job and job.active:
        return "running" if job.state.lower() in ("running", "terminating") else "queued"
    if not run.exists():
        done = ("COMPLETED", "Complete", "Completed", "SuccessCriteriaMet")
        ends = dict.fromkeys(done, "finished") | {"CANCELLED": "stopped"}
        return ends.get(job.state, "failed") if job else "not started"
    ends = {"finish": "stopped", "interrupted": "interrupted", "failure": "failed"}
    return ends.get(last.get("event", ""), "dead")


def _describe(found: dict[str, Any], job: Job | None) -> str:
    lines = [f"{found['run_dir']}: {found['state']}"]
    if found["step"]:
        losses = [
            f"{key} {found[key]:.4f}" for key in ("loss", "val_loss") if found[key] is not None
        ]
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(found["time"]))
        progress = (
            f"step {found['step']}/{found['steps']} on {found['world_size']} rank(s) at {when}"
        )
        lines.append(", ".join([progress, *losses]))
    if found["checkpoint"]:
        lines.append(f"last checkpoint at step {found['checkpoint']}")
    if last := found["last_failure"]:
        lines.append(
            f"{found['failures']} failure(s), the last on {last['host']}: {last['reason']}"
        )
    if job or found["job_error"]:
        lines.append(str(job or f"its job is unknown: {found['job_error']}"))
    return "\n  ".join(lines)
