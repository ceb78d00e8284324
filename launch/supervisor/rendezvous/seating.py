"""Chooses the members of a round among the nodes that report."""

from collections.abc import Iterable

from launch.supervisor.rendezvous.messages import JobSpec, Plan, Report


def willing(reports: Iterable[Report], plan: Plan) -> list[Report]:
    """The nodes that are neither leaving nor broken."""
    present = (r for r in reports if not r.leaving or r.node in plan.staying)
    return [r for r in present if r.node not in plan.broken]


def candidates(
    reports: Iterable[Report], plan: Plan, spec: JobSpec, unreliable: set[str]
) -> list[Report]:
    """Returns the nodes that may train in the next round, best first.

    Those with `unreliable` names count only if there would be too few without them.
    """
    everyone = willing(reports, plan)
    sound = [report for report in everyone if report.name not in unreliable]
    pool = sound if spec.largest_node_count(len(sound)) else everyone
    # Current members come first, or two benched nodes would take turns for ever.
    benched = [report for report in pool if report.node in plan.benched]
    benched.sort(key=lambda report: report.node not in plan.members)
    fit = [report for report in pool if report.node not in plan.benched]
    if spec.launch.replace == "shrink":
        needed = spec.counts[0]
    else:
        needed = spec.largest_node_count(len(pool)) or len(pool)
    return fit + benched[: max(0, needed - len(fit))]


def has_better_members(plan: Plan, spec: JobSpec, nodes: list[str]) -> bool:
    """Whether a round of the candidates `nodes` would be larger, or spare a benched member."""
    if not (count := spec.largest_node_count(len(nodes))):
        return False
    spared = any(node in plan.benched and node not in nodes for node in plan.members)
    return spared or count > len(plan.members)


def seat(plan: Plan, spec: JobSpec, nodes: list[str]) -> list[str]:
    """The next round's members. Survivors keep their ranks, and with them their snapshots."""
    newcomers = iter([node for node in nodes if node not in plan.members])
    positions = [node if node in nodes else next(newcomers, "") for node in plan.members]
    return [*filter(None, positions), *newcomers][: spec.largest_node_count(len(nodes))]
