"""The process that serves a round's TCPStore, which has to outlive any one rank."""

import socket
import threading

import torch.distributed as dist

from launch.supervisor.fork_server import end_with_supervisor
from trainer.distributed.world import FRESH_STORE
from trainer.utils.channel import allow_many_sockets

# With these a rank connects to this store, and knows that it is new.
VARIABLES = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": FRESH_STORE}


def serve(address: str, port: int, listener: socket.socket) -> None:
    """Serves until it is killed. Given a port alone, the store would listen on every address."""
    end_with_supervisor()
    allow_many_sockets()
    _store = dist.TCPStore(
        address, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    threading.Event().wait()
