"""Processes and threads on a virtual clock. One thread runs at a time, until it waits."""

import heapq
import itertools
import math
import random

from greenlet import GreenletExit, getcurrent, greenlet


class Process:
    def __init__(self, kernel, host):
        self.kernel = kernel
        self.host = host
        self.pid = len(kernel.processes) + 1
        kernel.processes.append(self)
        self.alive = True
        self.frozen = False
        self.parked = []
        self.sockets = []
        # An action, and after how many more file operations it interrupts this process.
        self.trap = None
        self.trap_in = 0
        # Whether its file operations follow each other with no other process in between.
        self.atomic = False

    def thaw(self):
        self.frozen = False
        while self.parked:
            self.kernel.wake(self.parked.pop())

    def end(self, closing=True):
        """A host that loses power closes no connection."""
        self.alive = False
        for socket in self.sockets if closing else ():
            socket.close()


class Thread(greenlet):
    def __init__(self, target, args=(), daemon=True, process=None):
        self.process = process or getcurrent().process
        super().__init__(parent=self.process.kernel.hub)
        self.target = target
        self.args = args
        # Of the wake-ups in the queue, only those with this number count.
        self.ticket = 0
        self.ended = Event()

    def run(self):
        self.target(*self.args)
        self.ended.set()

    def start(self):
        self.process.kernel.threads.append(self)
        self.process.kernel.wake(self)
        return self

    def join(self):
        self.ended.wait()


class Kernel:
    def __init__(self, seed, grain):
        """No timer fires in less than about `grain` seconds, which makes a schedule cheap."""
        self.random = random.Random(seed)
        self.grain = grain
        self.now = 0.0
        self.hub = getcurrent()
        self.processes = []
        self.threads = []
        self._queue = []
        self._order = itertools.count()

    def wake(self, thread, after=0.0):
        at = self.now + after + 0.004 * self.random.random()
        heapq.heappush(self._queue, (at, next(self._order), thread, thread.ticket))

    def block(self, thread, seconds):
        if not thread.process.alive and self.now == math.inf:
            raise GreenletExit
        if seconds is not None:
            least = self.grain * (0.75 + self.random.random() / 2) if seconds else 0
            self.wake(thread, max(seconds, least))
        self.hub.switch()

    def run(self, until):
        queue = self._queue
        while queue and queue[0][0] <= until:
            self.now, _, thread, ticket = heapq.heappop(queue)
            if ticket == thread.ticket and thread.process.alive:
                if thread.process.frozen:
                    thread.process.parked.append(thread)
                else:
                    thread.ticket += 1
                    thread.switch()
        self.now = until

    def close(self):
        self.now = math.inf
        for process in self.processes:
            process.alive = False
        for thread in self.threads:
            if thread:
                thread.throw()


def here():
    return getcurrent().process


def sleep(seconds):
    thread = getcurrent()
    thread.process.kernel.block(thread, seconds)


class Event:
    def __init__(self):
        self._set = False
        self._waiting = []

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        for thread in self._waiting:
            thread.process.kernel.wake(thread)

    def clear(self):
        self._set = False

    def wait(self, timeout=None):
        if not self._set and timeout != 0:
            thread = getcurrent()
            self._waiting.append(thread)
            thread.process.kernel.block(thread, timeout)
            self._waiting.remove(thread)
        return self._set


class Lock:
    def __init__(self):
        self._free = Event()
        self._free.set()

    def __enter__(self):
        while not self._free.wait():
            pass
        self._free.clear()

    def __exit__(self, *_):
        self._free.set()
