"""TCP between virtual hosts. A partition holds messages back, and they arrive when it heals."""

import itertools
from collections import deque

from testbed.simulation.kernel import Event, here


class Network:
    def __init__(self):
        self.listeners = {}
        # These hosts reach each other, and none of the rest.
        self.cut_off = set()
        self.held = []
        self._ports = itertools.count(1000)

    def reaches(self, one, other):
        return (one in self.cut_off) == (other in self.cut_off)

    def heal(self):
        held, self.held = self.held, []
        for socket, message in held:
            socket.send(message)

    def listen(self, host, port=0):
        listener = Socket(self, host, port or next(self._ports))
        self.listeners[host, listener.port] = listener
        listener.process = here()
        listener.process.sockets.append(listener)
        return listener

    def connect(self, host, port, secret, timeout):
        ours = Socket(self, here().host, 0, timeout)
        here().sockets.append(ours)
        listener = self.listeners.get((host, port))
        if self.reaches(ours.host, host):
            if not listener or listener.closed:
                raise ConnectionRefusedError
            ours.peer = Socket(self, host, port)
            ours.peer.peer = ours
            listener.process.sockets.append(ours.peer)
            listener.deliver(ours.peer)
        try:
            ours.receive()
        except OSError:
            ours.close()
            raise
        return ours


class Socket:
    """It is its own `Channel`, and a listener is a socket that receives sockets."""

    def __init__(self, network, host, port, timeout=None):
        self.network = network
        self.host = host
        self.port = port
        self.timeout = timeout
        self.socket = self
        self.peer = None
        self.closed = False
        self.readable = Event()
        self._inbox = deque()

    def getsockname(self):
        return self.host, self.port

    def settimeout(self, timeout):
        self.timeout = timeout

    def gettimeout(self):
        return self.timeout

    def deliver(self, message):
        self._inbox.append(message)
        self.readable.set()

    def send(self, message):
        if self.network.reaches(self.host, self.peer.host):
            self.peer.deliver(message)
        else:
            self.network.held.append((self, message))

    def receive(self):
        if not self.readable.wait(self.timeout):
            raise TimeoutError
        if self._inbox[0] is None:
            raise ConnectionResetError
        if len(self._inbox) == 1:
            self.readable.clear()
        return self._inbox.popleft()

    def accept(self):
        return self.receive(), None

    def shutdown(self, how):
        self.deliver(None)

    def close(self):
        if not self.closed and self.peer:
            self.send(None)
        self.closed = True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
