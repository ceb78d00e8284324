"""The nodes of a check meet through files, so that one with a dead link still takes part."""

import contextlib
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from trainer.run.directory import RunDir
from trainer.utils.files import write_atomically

_STALE_SECONDS = 24 * 3600


class FileRendezvous:
    """A rendezvous in which each node publishes a JSON file, its card, in the run directory.

    Another node counts as present once its card names this node's id. The id is new, so a card left
    by an earlier check cannot name it.
    """

    def __init__(self, run: RunDir, card: dict[str, Any]) -> None:
        self.run = run
        self.node_id = secrets.token_hex(6)
        self._card = card
        self.members = [self.node_id]
        run.doctor.mkdir(parents=True, exist_ok=True)
        for file in map(run.doctor_card, run.doctor_nodes()):
            with contextlib.suppress(OSError):
                if time.time() - file.stat().st_mtime > _STALE_SECONDS:
                    file.unlink()

    def publish(self, **fields: Any) -> None:
        """Adds fields to this node's card, and writes it."""
        self._card = self._card | fields
        write_atomically(self.run.doctor_card(self.node_id), json.dumps(self._card))

    def card(self, node: str) -> dict[str, Any]:
        """Returns a node's card, or an empty one if it cannot be read."""
        with contextlib.suppress(OSError, ValueError):
            return json.loads(self.run.doctor_card(node).read_bytes())
        return {}

    def join(self, count: int, seconds: float) -> None:
        """Waits for `count` nodes, and sets `members`.

        After `seconds`, the node with the lowest id settles for fewer. After twice that, any does.
        """
        deadline = time.monotonic() + seconds
        while True:
            names = self.run.doctor_nodes()
            self.publish(seen=names)
            cards = {name: self.card(name) for name in names}
            settled = [c["members"] for c in cards.values() if self.node_id in c.get("members", ())]
            free = [
                n
                for n, c in cards.items()
                if self.node_id in c.get("seen", ()) and "members" not in c
            ]
            present = sorted({self.node_id, *free})
            late = time.monotonic() - deadline
            leads = present[0] == self.node_id and (len(present) >= count or late > 0)
            if settled or leads or late > seconds:
                self.members = settled[0] if settled else present
                self.publish(members=self.members)
                return
            time.sleep(0.1 + len(names) / 100)

    def wait(
        self, node: str, ready: Callable[[dict[str, Any]], Any], seconds: float
    ) -> dict[str, Any]:
        """Returns a node's card once it is `ready`, or an empty one after `seconds`."""
        deadline = time.monotonic() + seconds
        while not ready(card := self.card(node)):
            if time.monotonic() > deadline:
                return {}
            time.sleep(0.1)
        return card


def partner(index: int, count: int, turn: int) -> int | None:
    """Returns the node that node `index` is paired with in `turn`, or None if it sits out.

    Each turn gives another partner, and pairs are mutual. At most two nodes sit a turn out.
    """
    other = (turn - index) % count
    return None if other == index else other
