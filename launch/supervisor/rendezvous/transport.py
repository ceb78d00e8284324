"""Carries reports to the coordinator and plans back, between nodes that know the run's secret."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait

from launch.supervisor.rendezvous import address
from launch.supervisor.rendezvous.coordinator import Coordinator
from launch.supervisor.rendezvous.messages import Plan, Report
from trainer.run.lease import Superseded
from trainer.utils.channel import Channel

_LATE_SECONDS = 0.1


def serve_channels(
    listener: socket.socket, secret: str, timeout: float, answer: Callable[[Channel], None]
) -> None:
    """Hands each caller that proves itself to `answer`, on a thread of its own."""

    def serve(connection: socket.socket) -> None:
        connection.settimeout(timeout)
        errors = (OSError, ValueError, TypeError, LookupError, Superseded)
        with contextlib.suppress(*errors), connection:
            answer(Channel(connection, secret, accepted=True))

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = listener.accept()
                threading.Thread(target=serve, args=(connection,), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def stop_serving(listener: socket.socket) -> None:
    """Closes a listener, and ends the thread that waits on it."""
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)
    listener.close()


class CoordinatorServer:
    """Serves the coordinator over TCP. Without a `listener` it serves this node alone."""

    def __init__(self, coordinator: Coordinator, listener: socket.socket | None) -> None:
        self.coordinator = coordinator
        self._listener = listener
        self._lock = threading.Lock()
        self._closed = False

    def serve(self, secret: str) -> None:
        """Starts accepting other nodes' connections, on a background thread."""
        if self._listener:
            timeout = self.coordinator.spec.launch.node_timeout
            serve_channels(self._listener, secret, timeout, self._answer)

    def exchange(self, report: Report) -> Plan:
        """Hands this node's own report to the coordinator, and returns the plan.

        It also checks the lease and runs the coordinator's timeouts.
        """
        with self._lock:
            with contextlib.suppress(OSError):  # Training goes on while storage fails.
                self.coordinator.fence.check_if_due()
            self.coordinator.tick()
            return self.coordinator.handle_report(report)

    def close(self) -> None:
        """Stops answering other nodes, and closes the listener."""
        with self._lock:
            self._closed = True
        if self._listener:
            stop_serving(self._listener)

    def _answer(self, channel: Channel) -> None:
        # The port may once have been that of another run, whose lease still names it.
        if channel.receive() not in ("", self.coordinator.fence.holder.token):
            return
        while True:
            report = Report(**channel.receive())
            with self._lock:
                if self._closed:
                    return
                plan = self.coordinator.handle_report(report)
            channel.send(vars(plan))


class CoordinatorClient:
    """A connection to the coordinator. It raises `OSError` if no answer comes in time."""

    def __init__(self, endpoint: str, token: str, secret: str, timeout: float) -> None:
        # Called again and again while an answer is late.
        self.while_late: Callable[[], object] = lambda: None
        self.channel = Channel.connect(*address.split(endpoint), secret, timeout)
        self.channel.send(token)

    def exchange(self, report: Report) -> Plan:
        """Sends a report, and returns the plan that answers it."""
        self.channel.send(vars(report))
        self._wait_for_answer()
        try:
            return Plan(**self.channel.receive())
        except (ValueError, TypeError):
            raise ConnectionError("no answer from the coordinator") from None

    def _wait_for_answer(self) -> None:
        connection = self.channel.socket
        deadline = time.monotonic() + (connection.gettimeout() or 0)
        while not wait([connection], _LATE_SECONDS):
            if time.monotonic() > deadline:
                raise TimeoutError("no answer from the coordinator")
            self.while_late()

    def close(self) -> None:
        """Closes the connection."""
        self.channel.close()
