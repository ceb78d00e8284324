"""Decides from all ranks' heartbeat readings whether training hangs, and which rank is at fault."""

from collections import Counter
from typing import Any

from trainer.health.failures import Failure

RankStatus = dict[str, Any]


def find_hang(readings: list[RankStatus], ranks_per_node: int = 1) -> Failure | None:
    """Returns a failure if training hangs, and otherwise None.

    Unless a rank is frozen, all ranks must be idle: while any rank moves, the others may be waiting
    for it with good reason.
    """
    if not readings:
        return None
    idle = min(reading["idle"] for reading in readings)
    frozen = any(reading["frozen"] for reading in readings)
    if not frozen and idle <= max(reading["allowed"] for reading in readings):
        return None
    culprit = _find_culprit(readings, ranks_per_node)
    is_dead = culprit and (culprit["frozen"] or culprit["silent"])
    if not is_dead and (busy := [reading for reading in readings if reading.get("callback")]):
        culprit = _find_culprit(busy, ranks_per_node) or busy[0]
    if not culprit:
        ((place, count),) = Counter(reading["place"] for reading in readings).most_common(1)
        where = f"no rank stands out ({count} of {len(readings)} are at {place})"
        reason = f"hang: {where}, with no progress for {idle:.0f} s"
        return Failure(
            None, "hang", reason, max(reading["step"] for reading in readings), secondary=True
        )
    if culprit["frozen"] or culprit["silent"]:
        reason = "frozen" if culprit["frozen"] else "not answering"
    elif culprit.get("callback"):
        reason = f"{culprit['callback']} has not returned from {culprit['place']}"
    elif culprit["gpu_behind"]:
        reason = "its GPU has not reached its next collective"
    else:
        how = "out of step with the others" if culprit["waiting"] else "stuck"
        reason = f"{how} at {culprit['place']}"
    reason = f"hang: {reason}, with no progress for {culprit['idle']:.0f} s"
    if culprit.get("output_unread") and not culprit["frozen"]:
        reason = f"nothing reads its standard output, so any print waits ({reason})"
    elif culprit.get("callback") and not is_dead:
        return Failure(culprit["rank"], "hang", reason, culprit["step"], callback_seconds=idle)
    return Failure(culprit["rank"], "hang", reason, culprit["step"])


def _find_culprit(readings: list[RankStatus], ranks_per_node: int) -> RankStatus | None:
    """Returns the reading of the rank that most likely caused the hang.

    It returns None on a tie, because a verdict counts against a node and can shut it out.
    """
    for sign in ("frozen", "silent"):
        if dead := [reading for reading in readings if reading[sign]]:
            return dead[0]
    fewest: dict[str, int] = {}
    for reading in readings:
        for group, count in reading["collectives"].items():
            fewest[group] = min(count, fewest.get(group, count))
    places = Counter(reading["place"] for reading in readings)
    # A host runs ahead of its GPU until a queue is full, so its line of code then says nothing.
    places_tell = not any(reading["gpu_behind"] for reading in readings)

    def suspicion(reading: RankStatus) -> tuple[int, ...]:
        ahead = any(count > fewest[group] for group, count in reading["collectives"].items())
        # It waits for nobody, or has not started a collective that others have.
        evidence = (not reading["waiting"], not ahead)
        # If all wait for each other, as when one has skipped a collective, suspect the rank at
        # the rarest line of code, or else the one that has got furthest.
        hints = (-places[reading["place"]], reading["beats"], not reading["in_users_code"])
        return (*evidence, *hints) if places_tell else evidence

    suspects = [reading for reading in readings if not reading["in_collective"]]
    most = max(map(suspicion, suspects), default=None)
    likeliest = [reading for reading in suspects if suspicion(reading) == most]
    # The ranks of one node may stall together, while those of the other nodes wait.
    suspect_nodes = {reading["rank"] // ranks_per_node for reading in likeliest}
    all_nodes = {reading["rank"] // ranks_per_node for reading in readings}
    one_node = len(suspect_nodes) == 1 and len(all_nodes) > 1
    return likeliest[0] if len(likeliest) == 1 or one_node else None
