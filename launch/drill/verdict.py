"""Judges a drill by the files of its two runs."""

import math
import re
from dataclasses import dataclass, field

from launch.drill import records
from launch.drill.records import FAULTS, DrillFolder, Fault
from launch.workloads.curves import gap, rounding_tolerance
from trainer.config.schema import Config
from trainer.config.schema.placement import PlacementConfig
from trainer.config.tree import flatten, to_tree
from trainer.run.directory import RunDir
from trainer.run.records import Row

_COMPARED = re.compile(r"(val_)?loss($|[_/])|grad_norm$|lr$")


@dataclass
class Curves:
    """How the run with faults compares with the calm one."""

    # How many steps were compared, their largest gap, and the largest that was allowed.
    steps: int
    gap: float
    tolerance: float
    parted_at: int | None


@dataclass
class Verdict:
    """All that a drill has found. It has passed if there are no `problems`."""

    faults: list[Fault]
    # None if there is nothing to compare.
    curves: Curves | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Point:
    """One logged value of the run with faults, beside the calm run's."""

    step: int
    key: str
    calm: float | None
    faulted: float | None
    # The latest fault before it.
    after: Fault | None

    @property
    def gap(self) -> float:
        if self.calm is None or self.faulted is None:  # Not finite.
            return 0.0 if self.calm == self.faulted else math.inf
        return gap(self.calm, self.faulted)


def judge(
    folder: DrillFolder,
    config: PlacementConfig,
    causes: list[str],
    tolerance: float | None,
    error: str,
) -> Verdict:
    """Checks that each fault happened and was mended, and compares the curves.

    `error` is what has ended the run with faults early, if anything has.
    """
    faults = folder.faults()
    verdict = Verdict(list(faults.values()))
    if error:
        last = f" after {verdict.faults[-1]}" if faults else ""
        verdict.problems.append(f"the run has failed{last}: {error}")
    else:
        verdict.problems += [
            f"there was no {FAULTS[cause]}, because the run had ended by then"
            for cause in causes
            if cause not in faults
        ]
        verdict.problems += _wrong_failures(folder.faulted, verdict.faults)
    for event in records.events(folder.calm, "failure"):
        verdict.notes.append(f"the calm run had a failure of its own: {event['reason']}")
    if steps := records.logged_steps(folder.calm):
        for fault in verdict.faults:
            if fault.next_step is not None and fault.next_step <= steps[0]:
                verdict.problems.append(_nothing_restored(fault, config))
        _compare(folder, config, tolerance, verdict)
    return verdict


def _wrong_failures(run: RunDir, faults: list[Fault]) -> list[str]:
    """Each fault has to be on record as what it was, and nothing else may have failed."""
    expected = list(faults)
    problems = []
    for event in records.events(run, "failure"):
        found = (event["cause"], event["rank"], event["host"])
        if expected and found == (expected[0].cause, expected[0].rank, expected[0].host):
            expected.pop(0)
        elif event["cause"] != "oom":  # A smaller micro-batch is part of finding the run's size.
            problems.append(f"a failure that the drill did not cause: {event['reason']}")
    return problems + [f"the run did not name {fault} on {fault.host}" for fault in expected[:1]]


def _nothing_restored(fault: Fault, config: PlacementConfig) -> str:
    advice = "the command has to save and resume by itself, and to save within the drill's time"
    if isinstance(config, Config):
        advice = (
            "no snapshot had survived, so a real run would go back to its last checkpoint. Give "
            "the snapshots more memory with launch.snapshot_gib, or drill the way back from a "
            "checkpoint with checkpoint.every=1"
        )
    return f"after {fault}, training began again from its first step: {advice}"


def _points(folder: DrillFolder, faults: list[Fault]) -> list[_Point]:
    """Every value that both runs have logged. A repeated step counts each time."""
    calm = {
        (row.get("step"), k): v for row, _ in folder.calm.metrics.read() for k, v in row.items()
    }
    points = []
    for row, end in folder.faulted.metrics.read():
        after = next((fault for fault in reversed(faults) if end > fault.offset), None)
        for key in filter(_COMPARED.match, row):
            if (row.get("step"), key) in calm:
                points.append(_Point(row["step"], key, calm[row["step"], key], row[key], after))
    return points


def _compare(
    folder: DrillFolder, config: PlacementConfig, given: float | None, verdict: Verdict
) -> None:
    points = _points(folder, verdict.faults)
    hardware = folder.calm.environment().get("hardware", {})
    rounding = rounding_tolerance(hardware.get("dtype", "float32") == "float32")
    is_deterministic = isinstance(config, Config) and (
        config.train.deterministic or not hardware.get("cuda")
    )
    # The steps before the first fault show whether the runs are in fact bit-identical.
    is_exact = is_deterministic and not any(point.gap for point in points if not point.after)

    def tolerance(point: _Point) -> float:
        if given is not None:
            return given
        same_nodes = not point.after or point.after.then in (None, "replaced")
        return 0.0 if is_exact and same_nodes else rounding

    steps = map(records.logged_steps, (folder.calm, folder.faulted))
    if not verdict.problems:
        verdict.problems += _missing_steps(next(steps), next(steps), points, verdict.faults)
    if _has_dropout(config) and any(map(_is_shrunk, points)):
        points = [point for point in points if not _is_shrunk(point)]
        verdict.notes.append(
            "the steps on fewer nodes are not compared, since dropout's masks depend on the layout"
        )
    if not any(point.after for point in points):
        return
    parted = next((point for point in points if point.gap > tolerance(point)), None)
    verdict.curves = Curves(
        len({point.step for point in points}),
        max(point.gap for point in points),
        tolerance(parted) if parted else max(map(tolerance, points)),
        parted.step if parted else None,
    )
    if parted:
        verdict.problems.append(_explain(parted, config))
    if hardware.get("cuda") and not is_deterministic and verdict.curves.gap:
        verdict.notes.append(
            "GPU kernels add in no fixed order, so a small effect cannot be told from rounding; "
            "train.deterministic=true compares bit for bit"
        )


def _missing_steps(
    calm: list[int], logged: list[int], points: list[_Point], faults: list[Fault]
) -> list[str]:
    if missing := sorted(set(calm) - set(logged)):
        return [f"the run with faults has not logged step {missing[0]}, as the calm run has"]
    losses = [point for point in points if point.key.startswith("loss")]
    proven = [point.after for point in losses if point.faulted is not None]
    unproven = [fault for fault in faults if fault not in proven and losses]
    return [f"no loss after {fault} can be compared" for fault in unproven]


def _is_shrunk(point: _Point) -> bool:
    return bool(point.after and point.after.then == "shrunk")


def _has_dropout(config: PlacementConfig) -> bool:
    """Whether the config itself turns dropout on. A model may also do so unasked."""
    model: Row = to_tree(config).get("model", {})
    return bool(model.get("dropout") or model.get("lora_dropout"))


def _explain(point: _Point, config: PlacementConfig) -> str:
    """Says where the curves part, and where to look for the cause."""
    calm, faulted = ("not finite" if v is None else f"{v:.9g}" for v in (point.calm, point.faulted))
    values = f"{point.key} is {faulted}, and {calm} in the calm run."
    if not (fault := point.after):
        return (
            f"the curves part at step {point.step}, before any fault: {values}\n"
            "So the run does not repeat itself, whatever recovery does. Look for randomness that "
            "the seed does not decide, for data that changes, or for files left by the calm run."
        )
    when = "the first step" if point.step == fault.next_step else "some steps"
    lines = [f"the curves part at step {point.step}, {when} after {fault}: {values}"]
    if _is_shrunk(point):
        lines.append(
            "From there on it had fewer nodes. If the model has dropout, that is the cause, and "
            "launch.min_nodes=null drills at one size. Otherwise try pitstop parity."
        )
    elif not isinstance(config, Config):
        lines.append(
            "The command does not restore all that it depends on. Look at the optimizer, the "
            "schedule, the position in the data and the random generators."
        )
    else:
        lines += _unsaved_state(point, config)
    return "\n".join(lines)


def _unsaved_state(point: _Point, config: Config) -> list[str]:
    """The likely places of state that a restart has lost."""
    assert point.after
    flat = flatten(to_tree(config))
    own = [
        f"{key.removesuffix('._target_')} {target}"
        for key, target in flat.items()
        if key.endswith("._target_") and not str(target).startswith(("torch.", "trainer."))
    ]
    if not own:
        return ["The config names no code of your own, so please report this with the folder."]
    if point.key == "lr":
        where = "The rate differs, so look at the schedule."
    elif point.step == point.after.next_step:
        where = "It shows before any update, so look at the model, the task and the data."
    else:
        where = "The restored weights gave the right loss, so look first at the optimizer."
    return [
        f"Training depends on state that is not saved. {where}",
        "Look for what changes from step to step: a counter or tensor in a plain attribute, a "
        "buffer with persistent=False, a global, or a random generator of your own.",
        "A module saves such state in a buffer or with get_extra_state, an optimizer in its "
        "state, and a callback with state_dict.",
        f"Your own code in this run: {', '.join(own)}.",
    ]
