"""A seeded simulation of the rendezvous, which tries many orders of events in little time.

The supervisor, its participant, the coordinator, the lease, the verdicts, the run directory and
`pitstop stop` are the real code. The clock, threads, network, disk and ranks are virtual.
"""

import contextlib
import socket
import sys
from types import SimpleNamespace
from unittest import mock

import psutil

from launch.supervisor import node
from launch.supervisor.rendezvous import coordinator, transport
from testbed.simulation import kernel, ranks
from testbed.simulation.guarantees import Broken
from testbed.simulation.kernel import here
from testbed.simulation.schedules import shrink
from testbed.simulation.world import World

_SIMULATED = (
    "launch.schedulers.stopping",
    "launch.supervisor.node",
    "launch.supervisor.rendezvous.",
    "trainer.run.",
    "trainer.utils.clock",
)


def nothing(*_, **__):
    return None


class Simulator(contextlib.ExitStack):
    """While it is entered, the product's modules have the virtual machine for the real one."""

    def __enter__(self):
        everywhere = {
            "time": SimpleNamespace(monotonic=self._now, time=self._now, sleep=kernel.sleep),
            "threading": kernel,
            "secrets": SimpleNamespace(token_hex=self._token),
            "socket": SimpleNamespace(**vars(socket) | {"gethostname": lambda: here().host}),
            "Path": lambda path: self.world.disk.path(path),
        }
        for name, module in list(sys.modules.items()):
            if name.startswith(_SIMULATED):
                for key in everywhere.keys() & vars(module).keys():
                    self.enter_context(mock.patch.object(module, key, everywhere[key]))
        for target, value in self._stand_ins().items():
            self.enter_context(mock.patch(target, value, create=True))
        return self

    def _stand_ins(self):
        def accept(connection, secret, accepted):
            connection.send("hello")
            return connection

        accept.connect = lambda *arguments: self.world.network.connect(*arguments)
        memory = mock.NonCallableMock(descriptors=[], serve=nothing, admit=nothing, close=nothing)
        scratch = contextlib.nullcontext(SimpleNamespace(fileno=int))
        form_round = coordinator.Coordinator._form_round
        poll_plan = node._Node._poll_plan

        def checked_form_round(coordinator):
            form_round(coordinator)
            if coordinator.plan.round:
                self.world.guarantees.round_is_formed(coordinator)

        def noted_poll_plan(supervisor, *wait):
            process = here()
            process.id, process.has_looked = supervisor.node_id, True
            plan = poll_plan(supervisor, *wait)
            process.has_seen_a_round |= bool(plan.round)
            return plan

        def participant(spec, run, report, *rest):
            here().id = report.node
            return real_participant(spec, run, report, *rest)

        real_participant = node.Participant
        supervisor = node.__name__
        address = transport.address.__name__
        return {
            f"{coordinator.__name__}.Coordinator._form_round": checked_form_round,
            f"{supervisor}._Node._poll_plan": noted_poll_plan,
            f"{supervisor}.Participant": participant,
            f"{supervisor}.run_round": lambda *arguments: ranks.run_round(self.world, *arguments),
            f"{supervisor}.fork_server": SimpleNamespace(
                start=nothing, fork=lambda _: SimpleNamespace(join=nothing)
            ),
            f"{supervisor}.MemoryServer": lambda *_: memory,
            f"{supervisor}.network": SimpleNamespace(variables=lambda *_: {}),
            f"{supervisor}.tempfile": SimpleNamespace(TemporaryFile=lambda: scratch),
            f"{supervisor}.os": SimpleNamespace(environ={}),
            f"{supervisor}.run_secret": nothing,
            f"{supervisor}.allow_many_sockets": nothing,
            f"{supervisor}.print_notice": lambda line: self.world.log(line),
            f"{transport.__name__}.Channel": accept,
            f"{transport.__name__}.wait": lambda sockets, time: sockets[0].readable.wait(time),
            f"{address}.listen": lambda *where: self.world.network.listen(*where),
            f"{address}.of_node": lambda _: here().host,
            f"{address}.others": nothing,
            f"{address}.local": lambda host: host if host == here().host else None,
            "launch.schedulers.stopping.print": lambda line, flush: self.world.log(line),
            "trainer.run.directory.require_writable": nothing,
            "trainer.run.directory.require_renames": nothing,
            "trainer.run.lease.psutil": SimpleNamespace(
                **vars(psutil) | {"Process": self._process}
            ),
            "trainer.run.lease._pid_space": lambda: here().host,
            "trainer.run.lease._started": lambda _: 0.0,
            "trainer.utils.files.os": SimpleNamespace(fsync=nothing),
            "trainer.utils.files.fsync_path": nothing,
        }

    def _now(self):
        return self.world.kernel.now

    def _token(self, size):
        return self.world.kernel.random.randbytes(size).hex()

    def _process(self, pid=None):
        process = self.world.kernel.processes[pid - 1] if pid else here()
        if not process.alive:
            raise psutil.NoSuchProcess(pid)
        return SimpleNamespace(pid=process.pid, status=nothing)

    def play(self, schedule):
        """Returns the guarantee that the schedule breaks, with the details, or None."""
        self.world = World(schedule)
        try:
            self.world.play()
        except Broken as broken:
            return broken.args
        except Exception as error:
            self.error = error
            return "no supervisor crashes", repr(error)
        finally:
            self.lines = list(self.world.lines)
            self.world.kernel.close()
        return None

    def explain(self, schedule):
        """Shrinks a schedule that fails, and tells what happens in the short one."""
        guarantee, _ = self.play(schedule)
        short = shrink(schedule, lambda simpler: (self.play(simpler) or [""])[0] == guarantee)
        _, details = self.play(short)
        story = [f"{time:7.2f} {who:6} {line}" for time, who, line in self.lines]
        return "\n".join([f"broken: {guarantee} ({details})", repr(short), *story])
