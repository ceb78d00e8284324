"""Works out how a run stands, from its directory and its job."""

from typing import Any

from launch.report import wording
from launch.schedulers.jobs import Job
from trainer.config.schema.stages import Stages
from trainer.run import ledger
from trainer.run.best import best_score
from trainer.run.directory import RunDir
from trainer.run.records import has_evaluation, is_training_row

_FIGURES = ("step", "time", "world_size", "samples_per_s", "tokens_per_s", "mfu")


def summarize(run: RunDir, job: Job | None, live: bool) -> dict[str, Any]:
    """Returns a run's state and latest figures. `live` says that its lease is being renewed."""
    events = [event for event, _ in run.events.read()]
    rows = run.metrics.recent()
    failures = [event for event in events if event["event"] == "failure"]
    trained = next((row for row in reversed(rows) if is_training_row(row)), {})
    loss = next((row["loss"] for row in reversed(rows) if "loss" in row), None)
    scored = next((row for row in reversed(rows) if has_evaluation(row) or "val_loss" in row), {})
    best = best_score(run)
    train = run.config().get("train", {}) if run.has_config() else {}
    # A script says for each of its loops what the config would.
    train = train or next((event for event in reversed(events) if event["event"] == "loop"), {})
    stages = Stages(train.get("global_batch") or 1, train.get("stages", []))
    left = stages.samples(trained.get("step", 0), train.get("stop_at") or train.get("steps") or 0)
    alerts = [e for e in events if e["event"] in wording.ALERTS and e not in failures[-1:]]
    rate = trained.get("samples_per_s")
    return {
        "run_dir": str(run.path),
        "state": _state(run, events, job, live),
        **{key: trained.get(key) for key in _FIGURES},
        "loss": loss,
        "steps": train.get("steps"),
        "seconds_left": left / rate if rate and live and train.get("steps") else None,
        "val_loss": scored.get("val_loss"),
        "scores": {key: value for key, value in scored.items() if key.startswith("val_")},
        "best": best and best._asdict(),
        "parent": run.parent(),
        "checkpoint_step": run.newest_checkpoint() or None,
        "failure_count": len(failures),
        "last_failure": failures[-1] if failures else None,
        "alerts": alerts[-5:],
        "health": run.health.last() or None,
        "ledger": ledger.statement(run),
    }


def _state(run: RunDir, events: list[dict[str, Any]], job: Job | None, live: bool) -> str:
    last = events[-1] if events else {}
    if live:
        return "running"
    if job and job.active and job.state.lower() in ("pending", "suspended"):
        return "queued"
    if last.get("event") == "finish" and last["complete"]:
        return "finished"
    if job and job.active:
        return "running" if job.state.lower() in ("running", "terminating") else "queued"
    if not run.exists():
        done = ("COMPLETED", "Complete", "Completed", "SuccessCriteriaMet")
        ends = dict.fromkeys(done, "finished") | {"CANCELLED": "stopped"}
        return ends.get(job.state, "failed") if job else "not_started"
    ends = {"finish": "stopped", "interrupted": "interrupted", "failure": "failed"}
    return ends.get(last.get("event", ""), "dead")
