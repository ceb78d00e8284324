"""`pitstop parity`: a few steps in one process and under the chosen layout, side by side."""

import math
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from launch.commands.arguments import config_parser
from launch.supervisor import fork_server
from launch.workloads.curves import rounding_tolerance
from trainer.config.arguments import config_sources
from trainer.config.compose import compose
from trainer.run.records import to_json
from trainer.utils.errors import InputError

if TYPE_CHECKING:
    from trainer.training.trial import Trial


def main(argv: list[str]) -> int:
    """Prints the comparison, and returns 1 if the two differ by more than the tolerance."""
    parser = config_parser(
        "parity",
        description="Compare a layout with one process. Exits 1 if they part. Writes nothing.",
    )
    parser.add_argument("--steps", type=int, default=10, help="(default: 10)")
    parser.add_argument(
        "--tolerance", type=float, help="relative above 1 (default: 1e-5, or 2e-2 in 16 bits)"
    )
    arguments = parser.parse_intermixed_args(argv)
    if arguments.steps < 1 or not 0 <= (arguments.tolerance or 0) < math.inf:
        raise InputError("--steps must be at least 1, and --tolerance 0 or more")
    config = compose(arguments.overrides, *config_sources(arguments))
    if config.train.precision == "auto":
        config = replace(config, train=replace(config.train, precision="fp32"))
    tolerance = arguments.tolerance
    if tolerance is None:
        tolerance = rounding_tolerance(config.train.precision == "fp32")

    fork_server.start(*fork_server.needs(config))
    from launch.workloads.parity import compare  # It imports torch, beside the fork server.

    single, layout, ranks, gaps = compare(config, arguments.steps)
    parted = next((step for step, gap in enumerate(gaps, start=1) if gap > tolerance), None)
    if arguments.json:
        verdict = {"ok": not parted, "parted_at": parted, "tolerance": tolerance}
        print(to_json(verdict | {"reference": asdict(single), "layout": asdict(layout)}))
    else:
        name = f"{config.strategy.name} on {ranks}"
        print(f"{config.train.precision}, dropout off; each pair is one process, then {name}")
        _print_table(single, layout, gaps)
        outcome = f"they part at step {parted}, by more than" if parted else "they match within"
        print(f"{outcome} {tolerance:g}")
        if ranks == 1:
            print("both ran on one rank; set launch.nproc to compare several")
    return 1 if parted else 0


def _print_table(single: "Trial", layout: "Trial", gaps: list[float]) -> None:
    print(f"{'step':>4}{'loss':>18}{'':6}{'gradient norm':>22}{'':2}{'gap':>10}")
    columns = zip(single.loss, layout.loss, single.grad_norm, layout.grad_norm, strict=True)
    for step, (values, gap) in enumerate(zip(columns, gaps, strict=True), start=1):
        print(f"{step:4}{''.join(f'{value:12.7f}' for value in values)}{gap:10.1e}")
    for label, key in (("ms a step", "step_ms"), ("peak GiB a rank", "peak_gib")):
        print(f"{label:16}{getattr(single, key):12.2f}{getattr(layout, key):12.2f}")
