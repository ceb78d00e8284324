"""`pitstop plan`: ranks the layouts of a config, and rehearses the best."""

import json
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from launch.commands.arguments import config_parser
from launch.planner.request import PlanRequest
from trainer.config.arguments import config_sources
from trainer.config.compose import merge_config
from trainer.planning import ranking
from trainer.planning.layouts import Job, Layout
from trainer.utils.durations import format_duration
from trainer.utils.errors import InputError

if TYPE_CHECKING:
    from launch.planner.rehearsal import Rehearsal

# Tests hold the estimates to these: see benchmarks/published.py and planner.py.
ERRORS = {"speed": 0.2, "memory": 0.15}
_COLUMNS = {
    "memory_gib": ("GiB/GPU", "{:.1f}".format),
    "tokens_per_s_per_gpu": ("tokens/s/GPU", "{:,.0f}".format),
    "samples_per_s_per_gpu": ("samples/s/GPU", "{:,.1f}".format),
    "mfu": ("MFU", "{:.0%}".format),
    "days": ("days", "{:,.2f}".format),
    "kwh": ("kWh", "{:,.0f}".format),
    "cost": ("cost", "{:,.0f}".format),
    "checkpoint_seconds": ("save every", format_duration),
    "goodput": ("goodput", "{:.1%}".format),
    "host_gib": ("host GiB", "{:,.0f}".format),
    "survives_lost_node": ("lost node", lambda survives: "memory" if survives else "disk"),
}


def main(argv: list[str]) -> int:
    """Prints the ranked layouts, and with `--rehearse` the rehearsal of the best."""
    parser = config_parser(
        "plan",
        description="Rank the layouts of a config for cluster=a100|h100|h200 and cluster.gpus, "
        "or for this machine. Keys that you set stay fixed.",
        json_help="print one JSON object, with all",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run a step of the best one on fake tensors"
    )
    parser.add_argument("--top", type=int, default=10, help="how many to show; 0 is all")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.top < 0:
        raise InputError("--top must be 0 or more")
    request = PlanRequest(
        merge_config(arguments.overrides, *config_sources(arguments), strategy="auto")
    )
    job = request.job()
    layouts = ranking.ranked(job)
    found = _json_result(job, layouts)
    if not layouts:
        found["gpus_needed"] = ranking.ranks_needed(job, request.most_per_node)
        if arguments.json:
            print(json.dumps(found))
        raise ranking.nothing_fits(job, found["gpus_needed"])
    if not arguments.json:
        print(_table(job, found["layouts"], arguments.top), flush=True)
    if arguments.rehearse:
        from launch.planner.rehearsal import rehearse

        layout = next((candidate for candidate in layouts if not candidate.zero), layouts[0])
        rehearsal = rehearse(request, layout)
        found["rehearsal"] = {"overrides": _overrides(layout), **asdict(rehearsal)}
        if not arguments.json:
            print(_describe_rehearsal(layout, rehearsal))
    if arguments.json:
        print(json.dumps(found))
    return 0


def _json_result(job: Job, layouts: list[Layout]) -> dict[str, Any]:
    return {
        "layouts": [
            {"overrides": _overrides(x), **asdict(ranking.estimate_run(x))} for x in layouts
        ],
        "gpu": job.machine.gpu,
        "gpus": job.ranks,
        "parameters": round(job.base_profile.parameters),
        "estimate_errors": ERRORS,
    }


def _overrides(layout: Layout) -> list[str]:
    nodes = layout.job.ranks // layout.job.per_node
    launch = [f"launch.nodes={nodes}"] if nodes > 1 else []
    launch.append(f"launch.nproc={layout.job.per_node}")
    return layout.overrides() + launch


def _table(job: Job, layouts: list[dict[str, Any]], top: int) -> str:
    machine = job.machine
    train = job.config.train
    shown = layouts[: top or None]
    hidden = "samples_per_s_per_gpu" if job.base_profile.tokens else ""
    columns = {
        key: column
        for key, column in _COLUMNS.items()
        if layouts[0][key] is not None and key != hidden
    }
    rows = [["", *(title for title, _ in columns.values()), "layout"]]
    for number, layout in enumerate(shown, start=1):
        own = [override for override in layout["overrides"] if not override.startswith("launch.")]
        short = (
            " ".join(own).replace("strategy=", "").replace("strategy.", "").replace("train.", "")
        )
        cells = [format_cell(layout[key]) for key, (_, format_cell) in columns.items()]
        rows.append([str(number), *cells, short])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
    speed = f"speed was within {ERRORS['speed']:.0%} of 17 in 18 published runs on A100 and H100"
    if machine.guessed:
        speed = (
            "this device's speed is a guess that only serves the ranking (see pitstop doctor -o)"
        )
    more = f"; --top 0 shows all {len(layouts)}" if len(shown) < len(layouts) else ""
    if "survives_lost_node" in columns:
        lines.append(
            f"\n'lost node' says where the run resumes from if it loses one, on nodes of "
            f"{machine.host_memory_gib:,.0f} GiB (cluster.host_memory_gib)."
        )
    return "\n".join(
        [
            f"{job.base_profile.parameters:,.0f} parameters on {job.ranks} x {machine.gpu} "
            f"({machine.memory_gib:.0f} GiB), {train.steps:,} steps of {train.global_batch:,}"
            f"{more}\n",
            *lines,
            f"\nThese are estimates: {speed},\nand memory was within {ERRORS['memory']:.0%} of "
            f"rehearsals. For the first, add:\n\n  {shlex.join(layouts[0]['overrides'])}",
        ]
    )


def _describe_rehearsal(layout: Layout, rehearsal: "Rehearsal") -> str:
    lines = [
        f"\nRehearsed rank {rehearsal.rank} of {rehearsal.ranks}, {rehearsal.passes} of a step's "
        f"{rehearsal.all_passes} passes: {' '.join(layout.overrides())}",
        f"  peak memory {rehearsal.memory_gib:.2f} GiB (estimated: {rehearsal.estimated_gib:.2f})",
    ]
    for collective in rehearsal.collectives:
        lines.append(
            "  {kind:15}among {ranks:<6}{calls:>7,} calls{gib:>10,.2f} GiB".format_map(collective)
        )
    return "\n".join(lines)
