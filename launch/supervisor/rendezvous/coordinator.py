"""Decides which nodes train, and what a failure means. The lease's holder runs it.

torch's own rendezvous compares the nodes' clocks, and cannot keep to the counts that fit a layout.
"""

import contextlib
import functools
import math
import secrets
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from launch.supervisor.rendezvous import seating
from launch.supervisor.rendezvous.messages import JobSpec, Plan, Report
from launch.supervisor.rendezvous.restarts import Restarts
from launch.supervisor.rendezvous.standing import Standing
from launch.supervisor.rendezvous.verdicts import Circumstances, Judge
from launch.supervisor.rendezvous.watchdog import find_hang
from trainer.health import failures
from trainer.health.failures import Failure
from trainer.run import ledger
from trainer.run.lease import Fence, Holder
from trainer.run.records import Row, known_fields
from trainer.utils.errors import lost_steps

# A user's command that has run for this long counts as having made progress.
_PROGRESS_SECONDS = 600.0


class Coordinator:
    """Turns the nodes' reports into one plan for all.

    It writes events only between rounds, when no rank does.
    """

    def __init__(
        self,
        spec: JobSpec,
        standing: Standing,
        fence: Fence,
        clock: Callable[[], float],
        last: Plan,
    ) -> None:
        """`last` is the latest plan that this node had from the previous coordinator."""
        self.spec = spec
        self._standing = standing
        self.run = standing.run
        self._last = last
        self.fence = fence
        self.clock = clock
        self.restarts = Restarts(**known_fields(Restarts, self.run.restarts()))
        self._allowed_counts = spec.counts
        self._keep_to(self.restarts.sizes)
        self._judge = Judge(spec, self.restarts, clock)
        self.plan = Plan(
            members=last.members,
            benched=last.benched,
            broken=last.broken,
            holder=asdict(fence.holder),
            proven=last.proven,
            stopping=last.stopping,
        )
        self.reports: dict[str, Report] = {}
        self._heard_at: dict[str, float] = {}
        self._expected = set(last.nodes[1:])
        now = clock()
        self._last_arrival = now
        self._round_began = now
        self._not_before = now
        # The step at which the last round that trained has ended.
        self._reached = 0
        # The step that leaving nodes have last stayed to save.
        self._stayed_for = 0
        # Whether that round was an earlier coordinator's, and whether its ranks have saved.
        self._inherited = True
        self._saved = False
        # The last row of the metrics when the round began.
        self._old_row: Row = {}
        # The failures of the round that is ending.
        self._failures: list[Failure] = []
        # The holder of the lease before, if it was lost and that is not yet among the failures.
        self._lost: Holder | None = None
        # Why each node that has to leave was refused, and the news from before each node came.
        self._refused: dict[str, str] = {}
        self._old_news: dict[str, list[list[str]]] = {}

    def _keep_to(self, sizes: list[int]) -> None:
        """Narrows the node counts to those that suit a script. If none does, the script says so."""
        counts = [n for n in self._allowed_counts if n * self.spec.ranks_per_node in sizes]
        self.spec = replace(self.spec, counts=counts or self._allowed_counts)

    @property
    def _is_bare_command(self) -> bool:
        """Whether it is a command that reports no steps, and agrees on no step to stop at."""
        attached = self.plan.proven or any(report.attached for report in self.reports.values())
        return self.spec.is_user_command and not attached

    def succeed(self, lost: Holder | None, was_absent: bool = False) -> None:
        """Takes over from the `lost` holder of the lease, or from one that has given it up.

        If this node `was_absent` while that one went on, other nodes may have trained since.
        """
        self._lost = lost
        if self._last.round:
            self._note_lost_predecessor()
        # Nodes that it does not expect may have snapshots, and need a moment to find the lease.
        if self._last.nodes:
            unknown = was_absent or (bool(self._last.round) and not lost)
        else:
            unknown = self.run.events.last().get("event") not in (None, "finish", "interrupted")
        if unknown and not self.spec.launch.single_node:
            self._not_before += min(2.0, self.spec.launch.node_timeout / 2)

    def _note_lost_predecessor(self) -> None:
        """Counts its loss as a failure, once it is known to have belonged to this launch."""
        if lost := self._lost:
            self._failures.append(Failure(None, "node_lost", "node lost", 0, lost.host, lost.host))
        self._lost = None

    def handle_report(self, report: Report) -> Plan:
        """Takes in a node's report, ends or starts a round if it can, and returns the plan."""
        if report.stopping and not self._look_for_stop():
            # This node came after the request, and may belong to that launch or to a later one.
            is_new = self._inherited and self.clock() < self._not_before
            if not (is_new or report.node in self._last.nodes):
                return Plan("exit", holder=self.plan.holder)
            self.plan = replace(self.plan, stopping=report.config == self.spec.digest)
        untried = self._inherited and not self.plan.proven
        if report.config != self.spec.digest and report.has_trained and untried:
            # This node is the newcomer, and was only the quickest to claim the lease.
            own_node = next(iter(self.reports))
            self._refused[own_node] = (
                f"it has other code or another config than {report.host} has been training with"
            )
            self._not_before = math.inf
            return Plan(holder=self.plan.holder)
        if report.config != self.spec.digest:
            spec = self.spec
            return Plan("refuse", holder=self.plan.holder, config=spec.config, code=spec.code)
        if report.node in self._refused:
            return Plan("refuse", message=self._refused[report.node])
        if report.node not in self.reports:
            self._last_arrival = self.clock()
            self._old_news[report.node] = self.plan.news
        self.reports[report.node] = report
        self._heard_at[report.node] = self.clock()
        # At once, as this node's successor knows only what the plans have said.
        if (report.step or report.has_trained) and not self.plan.proven:
            self.plan = replace(self.plan, proven=True)
        is_current = self.plan.has_member(report.node) or not self.restarts.sizes
        if report.sizes and report.sizes != self.restarts.sizes and is_current:
            self.restarts.sizes = report.sizes
            self._keep_to(report.sizes)
            self._write(lambda: self.run.record_restarts(asdict(self.restarts)))
        if self._inherited:
            self._reached = max(self._reached, report.step or report.reached)
            if report.round and not self._last.nodes:  # A newcomer cannot know that by itself.
                self._note_lost_predecessor()
        if report.state == "gone":
            self._drop(report.node, "its supervisor has left")
        if report.fault and self.spec.launch.replace != "never":
            self._bench(report.node, report.fault)
        if self.plan.round:
            self._follow_round()
        if not self.plan.round and self.plan.action != "exit":
            self._form_round()
        if self._may_leave(report.node):
            self._drop(report.node, "broken")
            return Plan("refuse", message=self.plan.broken[report.node], exit_code=1)
        old_news = self._old_news.get(report.node, ())
        news = [item for item in self.plan.news if item not in old_news]
        return replace(self.plan, nodes=list(self.reports), servers=self._servers(), news=news)

    def _look_for_stop(self) -> bool:
        with contextlib.suppress(OSError):
            if not self.plan.stopping and self._standing.is_asked_to_stop():
                self.plan = replace(self.plan, stopping=True)
        return self.plan.stopping

    def _may_leave(self, node: str) -> bool:
        """Whether a broken node's snapshots have been taken over, or it has to be replaced first.

        The coordinator's own stays while the others train, since its leaving would restart them.
        """
        if node not in self.plan.broken or node not in self.reports or self.plan.action == "exit":
            return False
        if not self.plan.round:
            return not self.spec.largest_node_count(len(self._candidates()))
        taken_over = any(report.step > self._reached for report in self._members())
        return taken_over and node != next(iter(self.reports))

    def _servers(self) -> list[list[Any]]:
        """The value of `Plan.servers`. It is empty between rounds, and for a lone node."""
        members = self._members()
        if self.spec.launch.single_node or self.plan.action not in ("run", "pause"):
            return []
        numbers = set(self.plan.members)
        idle = [report for report in self.reports.values() if report.node not in numbers]
        return [[report.address, report.memory_port] for report in (*members, *idle)]

    def tick(self) -> None:
        """Runs the periodic checks: silent nodes, stop requests, unfit nodes and hangs."""
        now = self.clock()
        timeout = self.spec.launch.node_timeout
        for node in list(self.reports)[1:]:
            if now - self._heard_at[node] > timeout:
                self._drop(node, f"silent for {timeout:g} s")
        with contextlib.suppress(OSError):
            # Our own ranks act by themselves on a request that names their lease.
            stopping = self._look_for_stop() and self.plan.action == "run"
            token = self.fence.holder.token
            if stopping and (self.spec.is_user_command or not self.run.stop_requested(token)):
                self.plan = replace(self.plan, action="pause")
            if self.plan.action == "wait" and self._standing.has_finished():
                self._exit(0, "")
        if self.plan.action in ("run", "pause"):
            if (
                self._is_bare_command
                and self.restarts.used
                and now - self._round_began > _PROGRESS_SECONDS
            ):
                self.restarts.used = 0
                self.restarts.hangs = 0
                self._write(lambda: self.run.record_restarts(asdict(self.restarts)))
            members = self._members()
            started = all(report.round == self.plan.round for report in members)
            if started and self.spec.launch.replace != "never":
                self._bench_unfit_nodes(members)
            readings = [reading for report in members for reading in report.readings]
            if started and (hang := find_hang(readings, self.spec.ranks_per_node)):
                if hang.rank is not None:
                    owner = members[hang.rank // self.spec.ranks_per_node]
                    hang = replace(hang, host=owner.host, node=owner.name)
                self._failures.append(hang)
                self.plan = replace(self.plan, action="halt", hung=True)

    def _bench_unfit_nodes(self, members: list[Report]) -> None:
        """Adds to `Plan.benched` the nodes whose ranks rank 0 has found slow or unhealthy."""
        if len(members) != len(self.plan.members) or not members[0].readings:
            return
        rank_zero = members[0].readings[0]
        for rank, reason in rank_zero.get("unfit", {}).items():
            self._bench(members[int(rank) // self.spec.ranks_per_node].node, reason)

    def _bench(self, node: str, reason: str) -> None:
        self.plan = replace(self.plan, benched={node: reason} | self.plan.benched)

    def _members(self) -> list[Report]:
        return [self.reports[node] for node in self.plan.members if node in self.reports]

    def _drop(self, node: str, why: str) -> None:
        """Forgets a node, and halts the round if the node was a member that had not finished."""
        report = self.reports.pop(node)
        del self._heard_at[node], self._old_news[node]
        self._expected.discard(node)
        if self.plan.has_member(node) and not (
            report.round == self.plan.round and report.state == "done"
        ):
            reason = f"node lost: {why}"
            self._failures.append(Failure(None, "node_lost", reason, 0, report.host, report.name))
            self.plan = replace(self.plan, action="halt")

    def _follow_round(self) -> None:
        """Pauses or halts the round if needed, and closes it once no member is running."""
        members = self._members()
        present = [report for report in members if report.round == self.plan.round]
        # The ranks of a user's command fail when one leaves, and that must not cut a save short.
        leaving = any(report.leaving for report in members)
        command_stopping = self._is_bare_command and (leaving or self.plan.stopping)
        if command_stopping and self.plan.action == "run":
            self.plan = replace(self.plan, action="pause")
        if not command_stopping and any(report.failures for report in present):
            self.plan = replace(self.plan, action="halt")
        if len(present) < len(members) or any(report.state == "running" for report in present):
            settled = self.clock() - self._last_arrival > self.spec.launch.node_timeout / 10
            if self.plan.action == "run" and settled and self._has_better_members():
                self.plan = replace(self.plan, action="pause")
            return
        self.restarts.seconds += self.clock() - self._round_began
        if not command_stopping:
            for report in present:
                for fields in report.failures:
                    failure = Failure(**fields)
                    # A rank may name another, whose weights it has found to differ.
                    node = (failure.rank or 0) // self.spec.ranks_per_node
                    owner = self.reports.get(self.plan.members[node], report)
                    self._failures.append(replace(failure, host=owner.host, node=owner.name))
        done = all(report.state == "done" for report in present) and not self._failures
        self._expected = set(self.reports)
        self.plan = replace(self.plan, action="exit" if done else "wait", round="", hung=False)
        reached = max((report.step for report in present), default=0)
        if reached > self._reached or not self._failures:
            self._judge.note_progress()
        self._reached = reached or self._reached
        self._saved = not self._failures
        if self._saved:
            self.plan = replace(self.plan, lost="", unsaved="")
        if done and self.spec.is_user_command:
            self._write(lambda: self.run.event("finish", step=self._reached, complete=True))
        if command_stopping and not (done or self.plan.stopping):
            self._write(lambda: self.run.event("interrupted", step=0))
        if done:
            self._write(lambda: ledger.charge_shutdown(self.run, self.plan.launched_at))
        if done and self.restarts.recent:
            self._write(lambda: self.run.record_restarts(asdict(self.restarts)))

    def _candidates(self) -> list[Report]:
        unreliable = self.restarts.unreliable(self.spec.launch)
        return seating.candidates(self.reports.values(), self.plan, self.spec, unreliable)

    def _has_better_members(self) -> bool:
        nodes = [report.node for report in self._candidates()]
        return seating.has_better_members(self.plan, self.spec, nodes)

    def _form_round(self) -> None:
        """Handles the last round's failures, and starts a new round if enough nodes are here."""
        if any(report.state == "running" for report in self.reports.values()):
            return  # A node still runs ranks that the previous coordinator started.
        if self._failures:
            with contextlib.suppress(OSError):
                self.fence.check()  # The ranks may only have found that the lease is lost.
            self._restart_or_exit()
        if self.plan.action == "exit" or not (candidates := self._enough_candidates()):
            return
        # It gives way if it cannot read its lease, since the other nodes' mounts may work.
        if not self.spec.launch.single_node:
            self.fence.check()
        with contextlib.suppress(OSError):
            if self._standing.has_finished():
                return self._exit(0, "")
            self._old_row = self.run.metrics.last()
        members = seating.seat(self.plan, self.spec, candidates)
        if not self.spec.launch.single_node:
            self._announce(members, candidates)
        first = self.reports[members[0]]
        restarts = self.restarts
        self._round_began = self.clock()
        self._inherited = False
        self.plan = replace(
            self.plan,
            action="run",
            round=secrets.token_hex(8),
            members=members,
            staying=[],
            address=first.address,
            port=first.port,
            failures=len(restarts.recent),
            seconds=restarts.seconds - restarts.since,
            launched_at=min(report.launched_at for report in self.reports.values()),
            # A hang that comes back may be a step that is just slow.
            patience=2.0**restarts.hangs,
            out_of_memory=restarts.out_of_memory,
            message="",
        )

    def _enough_candidates(self) -> list[str]:
        """Returns the candidates if a round is due. It ends a run that is to stop, once it can."""
        candidates = [report.node for report in self._candidates()]
        count = self.spec.largest_node_count(len(candidates))
        all_here = bool(self._expected) and self._expected <= self.reports.keys()
        settled = all_here or self.clock() - self._last_arrival > self.spec.launch.node_timeout
        # Spares may reach a new coordinator before the survivors, whose snapshots are needed.
        late = self._expected.intersection(self.plan.members) - self.reports.keys()
        early = self.clock() < self._not_before
        if (
            self.plan.stopping
            and (settled or not self._expected)
            and not (early and self._inherited)
        ):
            saved_step = self._last_saved_step()
            lost = "" if self._saved else lost_steps(self._reached, saved_step)
            # Otherwise one more round saves what only memory holds.
            if not lost or (settled and not count):
                if lost:
                    self._add_news(f"too few nodes are left to save; {lost}")
                self._write(lambda: self.run.event("finish", step=saved_step, complete=False))
                self._exit(0, "")
                return []
        if not count or ((late or count < self.spec.counts[-1]) and not settled):
            message = f"{len(candidates)} of the {self.spec.counts[0]} nodes needed are here"
            self.plan = replace(self.plan, message="" if count else message)
            if not count:
                self.plan = replace(self.plan, staying=[])
            return []
        return [] if early else candidates

    def _announce(self, members: list[str], candidates: list[str]) -> None:
        """Writes the events and console lines that say which nodes train in the new round."""
        hosts = [self.reports[node].host for node in members]
        willing = seating.willing(self.reports.values(), self.plan)
        unused = [report for report in willing if report.node not in candidates]
        shut_out = [report.host for report in unused if report.node not in self.plan.benched]
        for report in unused:
            if report.node in self.plan.members and (reason := self.plan.benched.get(report.node)):
                fields = {"host": report.host, "reason": reason}
                self._write(functools.partial(self.run.event, "node_benched", **fields))
                self._add_news(f"going on without {report.host}: {reason}")
        spares = len(candidates) - len(members)
        self._write(lambda: self.run.event("nodes", hosts=hosts, spares=spares, shut_out=shut_out))
        reserve = f", with {spares} spare" if spares else ""
        without = f"; {', '.join(shut_out)} shut out for failing too often" if shut_out else ""
        self._add_news(f"training on {len(members)} of the nodes{reserve}{without}")

    def _restart_or_exit(self) -> None:
        """Records the failure that came first, and decides whether to restart or to exit."""
        failure = failures.first(self._failures)
        self._failures = []
        if failure.rank is None or not (failure.traceback or failure.exit_code):
            # A rank that could not speak for itself may have got beyond its last reading.
            readings = [report.step for report in self._members()]
            failure.step = max(failure.step, self._logged_step(), *readings)
            self._reached = max(self._reached, failure.step)
            if failure.step and not self._is_bare_command:
                self.plan = replace(self.plan, proven=True)
        members = self.plan.members
        node = "" if failure.rank is None else members[failure.rank // self.spec.ranks_per_node]
        others = [report for report in self._candidates() if report.name != failure.node]
        known = Circumstances(
            proven=self.plan.proven,
            node_has_trained=node not in self.reports or self.reports[node].has_trained,
            dispensable=bool(self.spec.largest_node_count(len(others))),
            saved_step=self._last_saved_step(),
            reached=self._reached,
        )
        verdict = self._judge.verdict(failure, known)
        for event, fields in verdict.events:
            clocks = {"clocks": ledger.read_clock()} if event == "failure" else {}
            self._write(functools.partial(self.run.event, event, **fields, **clocks))
        if not failure.exit_code:
            self._write(lambda: self.run.record_restarts(asdict(self.restarts)))
        lost = failure.lost or lost_steps(self._reached, known.saved_step)
        unsaved = failure.reason if failure.cause == "save" else ""
        self.plan = replace(self.plan, lost=lost, unsaved=unsaved)
        if failure.cause == "data" and lost and self._stayed_for != self._reached:
            self._stayed_for = self._reached
            leaving = [report.node for report in self._members() if report.leaving]
            self.plan = replace(self.plan, staying=leaving)
        if verdict.exit_code:
            # A rank that gives up has said itself what is lost.
            parts = [verdict.message, "" if failure.exit_code and not failure.node_fault else lost]
            self._exit(verdict.exit_code, "; ".join(filter(None, parts)), failure.traceback)
            return
        if verdict.refuse and known.node_has_trained:
            self.plan = replace(self.plan, broken=self.plan.broken | {node: failure.reason})
        elif verdict.refuse:
            self._refused[node] = failure.reason
            self._drop(node, "refused")
        if verdict.message and not all(report.leaving for report in self.reports.values()):
            self._add_news(verdict.message)
        self._not_before = max(self._not_before, self.clock() + verdict.pause)

    def _logged_step(self) -> int:
        """The last step that the round has logged, or 0."""
        with contextlib.suppress(OSError):
            if (row := self.run.metrics.last()) != self._old_row:
                return row.get("step", 0)
        return 0

    def _last_saved_step(self) -> int:
        with contextlib.suppress(OSError):
            return self.run.last_saved()
        return 0

    def _exit(self, code: int, message: str, traceback: str = "") -> None:
        self.plan = replace(
            self.plan, action="exit", exit_code=code, message=message, traceback=traceback
        )

    def _add_news(self, line: str) -> None:
        self.plan = replace(self.plan, news=[*self.plan.news[-3:], [secrets.token_hex(4), line]])

    def _write(self, write: Callable[[], None]) -> None:
        """Calls `write` if the lease is still held and the run exists.

        It ignores an `OSError`, because a full disk must not hide the failure that it caused.
        """
        with contextlib.suppress(OSError):
            self.fence.check()
            if self.run.exists():
                write()
