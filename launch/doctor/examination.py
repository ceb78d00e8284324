"""One node's part in the full check of `pitstop doctor`."""

import socket
import time
from pathlib import Path
from typing import Any

from launch.doctor import host
from launch.doctor.file_rendezvous import FileRendezvous, partner
from launch.doctor.findings import Finding, Node, judge
from launch.supervisor import job_spec, network
from launch.supervisor.assignment import NodeAssignment
from launch.supervisor.fork_server import Lazy
from launch.supervisor.ranks import Job, Ranks, run_round
from launch.supervisor.rendezvous import address
from trainer.config.schema.placement import PlacementConfig
from trainer.health import failures
from trainer.run.directory import RunDir

# Each node has at least three partners in so many turns, if there are that many.
_TURNS = 4
_MEASURE_NODE = Lazy("launch.doctor.probes:measure_node")
_MEASURE_PAIR = Lazy("launch.doctor.probes:measure_pair")


class NodeCheck:
    """Measures this node and its links to a few others, and collects all nodes' results."""

    def __init__(self, config: PlacementConfig, device: str, timeout: float) -> None:
        self.launch = config.launch
        self.timeout = timeout
        gpus, _ = job_spec.find_gpus(device)
        self.device = "auto" if gpus else "cpu"
        self.ranks = min(self.launch.nproc or gpus or 1, gpus or 1024)
        # `submit --doctor` asks for GPUs by name, so a node that shows none is found too.
        wanted = (self.launch.nproc or 1) if gpus or device == "cuda" else 0
        self.run = RunDir(config.run.dir or Path())
        self.address = address.of_node(self.launch)
        # Whether this node reports the results for all nodes.
        self.is_leader = True
        # What is already known to be wrong with its devices.
        self.error = f"shows {gpus} of {wanted} GPUs" if gpus < wanted else ""

    def examine(self) -> tuple[list[Node], list[Finding]]:
        """Runs the check, and returns the facts of all nodes and the findings about them."""
        if self.launch.single_node:
            nodes = [self._own_facts()]
            return nodes, judge(nodes)
        rendezvous = FileRendezvous(
            self.run, {"host": socket.gethostname(), "address": self.address}
        )
        rendezvous.join(self.launch.all_nodes, self.launch.join_timeout)
        self.is_leader = rendezvous.members[0] == rendezvous.node_id
        cards = [rendezvous.wait(member, bool, self.timeout) for member in rendezvous.members]
        names = _unique([card.get("host", "unknown") for card in cards])
        index = rendezvous.members.index(rendezvous.node_id)
        facts: Node = self._own_facts() | {"host": names[index], "links": {}}
        for turn in range(min(_TURNS, len(names))):
            if (other := partner(index, len(names), turn)) is not None:
                facts["links"][names[other]] = self._measure_link(
                    rendezvous, other, other > index, turn
                )
        rendezvous.publish(facts=facts)
        wait_seconds = (_TURNS + 2) * 2 * self.timeout
        final_cards = [
            rendezvous.wait(member, lambda card: "facts" in card, wait_seconds)
            for member in rendezvous.members
        ]
        nodes = sorted(
            (card["facts"] for card in final_cards if card), key=lambda node: node["host"]
        )
        silent = [name for name, card in zip(names, final_cards, strict=True) if not card]
        return nodes, judge(nodes) + self._absent(names, silent)

    def _own_facts(self) -> Node:
        listener = address.listen(address.LOOPBACK)
        assignment = NodeAssignment(
            self.ranks, 0, 1, address.LOOPBACK, listener.getsockname()[1], listener
        )
        found = self._measure(assignment, _MEASURE_NODE, {}, max(self.timeout, 120))
        devices = {"devices": [], "error": found} if isinstance(found, str) else {"devices": found}
        return host.facts(self.run.path, quick=False) | {"error": self.error} | devices

    def _measure_link(
        self, rendezvous: FileRendezvous, other: int, first: bool, turn: int
    ) -> dict[str, Any]:
        """Measures all-reduces between this node and node `other`. The `first` serves the store."""
        with address.listen(self.address) as listener:
            port = listener.getsockname()[1]
            key = f"turn{turn}"
            rendezvous.publish(**{key: [port, self.ranks]})
            wait_seconds = max(self.timeout, 120) + turn * 2 * self.timeout
            if not (
                card := rendezvous.wait(rendezvous.members[other], lambda c: key in c, wait_seconds)
            ):
                return {"error": "the partner did not take its turn"}
            partner_port, partner_ranks = card[key]
            ranks = min(self.ranks, partner_ranks)
            if first:
                assignment = NodeAssignment(ranks, 0, 2, self.address, port, listener)
            else:
                assignment = NodeAssignment(ranks, 1, 2, card["address"], partner_port)
            variables = network.variables(self.launch, self.address)
            found = self._measure(assignment, _MEASURE_PAIR, variables, self.timeout)
        return {"error": found} if isinstance(found, str) else found[0]

    def _measure(
        self, assignment: NodeAssignment, probe: Lazy, variables: dict[str, str], seconds: float
    ) -> Any:
        """Runs a probe, and returns each rank's value or a text that says what went wrong.

        The probe runs in rank processes, so that it can be killed if it hangs.
        """

        def watch(ranks: Ranks) -> None:
            deadline = time.monotonic() + seconds
            while not ranks.done and not ranks.failures and time.monotonic() < deadline:
                ranks.poll(0.2)

        ranks = run_round(assignment, Job(probe, (self.device,), environment=variables), watch)
        if ranks.done:
            return ranks.values
        if ranks.failures:
            return failures.first(ranks.failures).reason
        return f"no answer in {seconds:g} s"

    def _absent(self, names: list[str], silent: list[str]) -> list[Finding]:
        """Returns findings about the nodes that stopped answering or never came."""
        found = [
            Finding("fail", "nodes", name, "stopped answering", "See its output") for name in silent
        ]
        if len(names) < self.launch.all_nodes:
            message = (
                f"only {', '.join(names)} of {self.launch.all_nodes} nodes came to {self.run.path}"
            )
            advice = "If the others were started, that folder is not shared: mount it on all"
            found.append(Finding("fail", "storage", None, message, advice))
        return found


def _unique(hosts: list[str]) -> list[str]:
    return [name if hosts.count(name) == 1 else f"{name}#{n}" for n, name in enumerate(hosts)]
