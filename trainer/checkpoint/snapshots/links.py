"""Finds the fastest network link to another node's memory, by trying them all at once.

What an interface says of its speed is of no use: a virtual one says anything, and none says whether
it reaches the other node.
"""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Sequence

from trainer.utils.channel import Channel

# A host and a port.
Link = tuple[str, int]
# What a probe sends and gets back. With much less, latency would decide and not bandwidth.
_PROBE_BYTES = 8 << 20
# How long a choice holds, so that a link which has been mended is used again.
_CHOICE_SECONDS = 60.0


class Links:
    """The links to one node's memory. At first only the advertised one is known."""

    def __init__(self, advertised: Link, secret: str, timeout: float) -> None:
        self.advertised = advertised
        self._secret = secret
        self._timeout = timeout
        self._all = [advertised]
        # Tells this server from another, since nodes may share a private address, such as Docker's.
        self._server_id = ""
        self._choice = advertised
        self._expires = 0.0

    def connect(self, link: Link) -> Channel:
        """Opens a channel over `link`."""
        return Channel.connect(*link, self._secret, self._timeout)

    def fastest(self, channel: Channel) -> Link:
        """The link for a large transfer. `channel` is open to the same server."""
        if time.monotonic() >= self._expires:
            channel.send({"do": "links"})
            self._server_id, others = channel.receive()
            self._all = [self.advertised, *((host, port) for host, port in others)]
            self.instead_of(())
        return self._choice

    def instead_of(self, failed: Sequence[Link | None]) -> Link | None:
        """Chooses anew among the links that have not `failed`. It returns None if all have."""
        if not (left := [link for link in self._all if link not in failed]):
            self._expires = 0.0
            return None
        self._choice = self._race(left) if len(left) > 1 else left[0]
        self._expires = time.monotonic() + _CHOICE_SECONDS
        return self._choice

    def _race(self, links: list[Link]) -> Link:
        """The link whose probe ends first. Nothing waits for one that is slow or dead."""
        results: queue.SimpleQueue[Link | None] = queue.SimpleQueue()
        channels: list[Channel] = []
        decided = threading.Event()

        def probe(link: Link) -> None:
            result = None
            try:
                with contextlib.suppress(OSError), contextlib.closing(self.connect(link)) as to:
                    channels.append(to)
                    if not decided.is_set():
                        to.send({"do": "echo", "server": self._server_id})
                        to.socket.sendall(probe_buffer())
                        to.read_into(probe_buffer())
                        result = link
            finally:
                results.put(result)

        for link in links:
            threading.Thread(target=probe, args=(link,), daemon=True).start()
        winner = next(filter(None, (results.get() for _ in links)), links[0])
        decided.set()
        for channel in channels:
            channel.cut_off()
        return winner


@functools.cache
def probe_buffer() -> memoryview:
    """What all probes of a process send and receive. It only ever holds zeros."""
    return memoryview(bytearray(_PROBE_BYTES))
