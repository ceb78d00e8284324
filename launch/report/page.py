"""Renders the report's page from the files of each run."""

import json
import math
import time
from pathlib import Path
from typing import Any

import jinja2

from launch.report import charts, wording
from trainer.config.tree import flatten, with_defaults
from trainer.run import ledger
from trainer.run.directory import RunDir
from trainer.run.records import Row, has_evaluation
from trainer.utils.durations import format_duration

_MOST_ALERTS = 100
_COLUMNS = 240
_NO_CURVES = {"step", "time", "epoch", "world_size", "attempt", "memory_gib"}
_MOST_METRICS = 16
_CURVES = ("loss", "val_loss", "grad_norm", "lr", "tokens_per_s", "samples_per_s")
_MAPS = {
    "own_ms": "Own work a step, over the median rank's",
    "celsius": "GPU temperature (°C)",
    "watts": "GPU power (W)",
}


def render(runs: list[RunDir]) -> str:
    """Returns the HTML page about the runs."""
    columns = [_columns(run) for run in runs]
    metrics = sorted({key for some in columns for key in some}.difference(_CURVES))[:_MOST_METRICS]
    rate = (
        "tokens_per_s"
        if all(run_columns["tokens_per_s"] for run_columns in columns)
        else "samples_per_s"
    )

    def chart(title: str, *keys: str, from_zero: bool = True) -> Any:
        series = [
            (n, key == "val_loss", run_columns.get(key, {}))
            for n, run_columns in enumerate(columns)
            for key in keys
        ]
        return charts.curves(title, series, from_zero)

    drawn = [
        chart("Loss by step; dots are validation", "loss", "val_loss", from_zero=False),
        *(chart(key, key, from_zero=False) for key in metrics),
        chart("Gradient norm, before clipping", "grad_norm"),
        chart("Learning rate", "lr"),
        chart(f"{rate.partition('_')[0].capitalize()} a second", rate),
    ]
    names = [run.path.resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else [str(run.path) for run in runs]
    pages = [
        _run_section(run, run_columns) | {"name": n}
        for run, run_columns, n in zip(runs, columns, names, strict=True)
    ]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template("page.html.j2").render(
        runs=pages,
        metrics=metrics,
        differences=_config_differences(runs),
        charts=list(filter(None, drawn)),
        layout=charts,
        wording=wording,
        format_duration=format_duration,
    )
    # A file's name, or an error's text, may not be Unicode.
    return page.encode(errors="replace").decode()


def _config_differences(runs: list[RunDir]) -> dict[str, list[str]]:
    """For each key in which the runs' configs differ, each run's value as text."""
    configs = [flatten(with_defaults(run.config())) if run.has_config() else {} for run in runs]
    differences = {}
    for key in dict.fromkeys(key for config in configs for key in config):
        # An empty section counts as absent. Another run's keys in it show the difference.
        values = [_as_text(c[key]) if c.get(key, {}) != {} else "" for c in configs]
        if len(set(values)) > 1 and key != "run.dir":
            differences[key] = values
    return differences


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value, default=str))[:200]


def _columns(run: RunDir) -> dict[str, dict[int, float]]:
    """Returns each curve's values by step. Of a replayed step, the last row counts."""
    columns: dict[str, dict[int, float]] = {key: {} for key in _CURVES}
    is_script = run.has_config() and "train" not in run.config()
    for row, _ in run.metrics.read():
        if has_evaluation(row) or is_script:
            scores = row.keys() - columns.keys() - _NO_CURVES
            columns |= {key: {} for key in scores if not key.startswith("val_count")}
        for key in row.keys() & columns.keys():
            if isinstance(value := row[key], int | float) and math.isfinite(value):
                columns[key][row["step"]] = value
            else:
                columns[key].pop(row["step"], None)
    return columns


def _run_section(run: RunDir, columns: dict[str, dict[int, float]]) -> dict[str, Any]:
    """Returns what the template shows about one run."""
    statement = ledger.statement(run)
    last = run.metrics.last()
    kinds = ("checkpoint", "resume", "finish", *wording.ALERTS)
    events = [event for event, _ in run.events.read() if event["event"] in kinds]
    alerts = [event for event in events if event["event"] in wording.ALERTS]
    latest = {key: value for row in run.metrics.recent() for key, value in row.items()}
    figures = {"step": f"{latest.get('step', 0):,}"}
    for key in ("loss", "val_loss", *columns.keys() - _CURVES):
        if key in latest or columns[key]:
            value = latest[key] if key in latest else columns[key][max(columns[key])]
            figures[key] = "not finite" if value is None else f"{value:.4f}"
    health = run.health.spread(_COLUMNS)
    maps = [charts.heat_map(title, health, key, key == "own_ms") for key, title in _MAPS.items()]
    totals = ledger.latest(run)
    times = [row["time"] for row in (*events, last) if "time" in row]
    times += [totals.began, totals.time] if totals else []
    return {
        "figures": figures | (wording.totals(statement) if statement else {}),
        "parent": run.parent(),
        "ledger": statement,
        "timeline": _timeline(events, min(times), max(times)) if times else None,
        "maps": list(filter(None, maps)),
        "alert_count": len(alerts),
        "alerts": [
            (_format_time(e), e["event"], e.get("step"), wording.alert(e)[:500])
            for e in alerts[-_MOST_ALERTS:]
        ],
    }


def _timeline(events: list[Row], start: float, end: float) -> dict[str, Any]:
    """Lays out the events on a time axis. Of those on one spot, the last is drawn."""
    axis = charts.Axis(start, end, 1000)
    marks = {}
    for event in events:
        kind = event["event"]
        lane = {"checkpoint": "checkpoints", "failure": "failures"}.get(kind, "alerts")
        if lane != "alerts" or kind in wording.ALERTS:
            what = f"step {event['step']}" if kind == "checkpoint" else wording.alert(event)[:80]
            marks[lane, round(axis.place(event["time"]) / 4) * 4] = (
                f"{_format_time(event)} {kind}: {what}"
            )
    return {
        "marks": marks,
        "start": _format_time({"time": start}),
        "length": format_duration(end - start),
    }


def _format_time(event: Row) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"]))
