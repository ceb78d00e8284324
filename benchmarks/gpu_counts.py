"""Kernel launches and bytes sent in a step of each large recipe, counted on the emulated GPU.

The counts are exact and the same on every machine. None of them is a time.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from testbed import dry_run

HEADS = ("Recipe", "GPUs", "Layout", "Launches", "Collectives", "GB sent")
HEADS += ("Allocated GiB", "Reserved", "Planned")


def main():
    print("|", " | ".join(HEADS), "|\n" + "|---" * len(HEADS) + "|")
    for recipe, ranks in dry_run.RECIPES:
        found = dry_run.measure(ranks, f"model={recipe}", steps=3)
        step = found["steps"][-1]
        planned = dry_run.planned_gib(ranks, f"model={recipe}", *found["layout"])
        layout = " ".join(word.partition(".")[2] or word.split("=")[1] for word in found["layout"])
        print(
            f"| `{recipe}` | {ranks} | `{layout}` | {step['launches']:,} | {step['collectives']:,} "
            f"| {step['bytes_sent'] / 1e9:,.0f} | {step['peak_gib']:.1f} "
            f"| {step['reserved_gib']:.1f} | {planned:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
