"""Figures and events as `status` and `report` word them."""

from typing import Any

from trainer.run.records import Row
from trainer.utils.durations import format_duration

# The events that a user should know of.
ALERTS = (
    *("failure", "straggler", "unhealthy", "corruption", "node_benched", "rollback"),
    *("checkpoint_rejected", "checkpoint_failed", "snapshot_rejected", "node_refused", "doctor"),
)


def account(name: str) -> str:
    """Returns the display name of one of the ledger's accounts of time."""
    return {"start_up": "start-up", "repeated": "repeated work"}.get(name, name.replace("_", " "))


def totals(statement: dict[str, Any]) -> dict[str, str]:
    """Formats the wall time, goodput, energy and cost of a ledger statement."""
    kwh = statement["kwh"]
    cost = statement["cost"]
    return {
        "wall time": format_duration(statement["wall_seconds"]),
        "goodput": f"{statement['goodput']:.1%}",
        "energy": "not measured" if kwh is None else f"{kwh:,.3f} kWh",
        "cost": "no price set" if cost is None else f"{cost:,.2f}",
    }


def alert(event: Row) -> str:
    """Formats an alert event as its rank and host, followed by its reason."""
    rank = f"rank {event['rank']}" if event.get("rank") is not None else None
    who = " on ".join(filter(None, [rank, event.get("host")]))
    what = event.get("reason") or event.get("message", "")
    return f"{who}: {what}" if who else what
