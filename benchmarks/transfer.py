"""Snapshots of over a gigabyte: the copy to the holder, and a restart from them. It needs root."""

import argparse
import contextlib
import functools
import mmap
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import SimpleNamespace

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from figures import spread
from recovery import ENDLESS, signal_all, trained
from testbed.helpers import PITSTOP, Run, started, until
from testbed.hosts import Network

from launch.supervisor.memory_server import MemoryServer
from launch.supervisor.rendezvous import address
from trainer.checkpoint.snapshots.memory import NodeMemory, copy_slots
from trainer.checkpoint.snapshots.slots import HEADER_BYTES
from trainer.config.schema.placement import LaunchConfig

STATE_BYTES = 1_200_000_000
SECRET = "only-for-this-benchmark"
PLAIN_PORT = 7000
WAYS = ("Pitstop", "sendall", "sendfile")
# The ranks on a host, and whether the host names are on a slow network beside the fast one.
HOSTS = {
    "1 rank a host": (1, False),
    "8 ranks a host": (8, False),
    "8 ranks, with the host names on a second network of 1 Gbit/s": (8, True),
}
# Whether the run has a checkpoint, in which case the snapshot is verified only as it is read.
SAVED = {"Before the first checkpoint": False, "After it": True}
# 100M parameters, which are 1.2 GB with AdamW's moments.
MODEL = ("model=llama", "model.layers=8", "model.width=1024", "model.heads=8", "model.context=16")
RESTARTED = ("strategy=fsdp", "train.global_batch=2", "eval.every=0", "launch.max_restarts=99")


def be_a_host(driver, ranks):
    """Holds the other host's copies, as a supervisor does, and forks the ranks that send."""
    size = STATE_BYTES // ranks
    for rank in range(ranks):
        if not os.fork():
            be_a_rank(driver, rank, ranks, size)
    own = address.advertised(None)
    server = MemoryServer(ranks)
    port = server.serve(own, SECRET, 60, address.others(LaunchConfig(), own))
    server.admit("round")
    for rank in range(ranks):
        listener = socket.create_server(("", PLAIN_PORT + rank))
        threading.Thread(target=receive_plainly, args=(listener, size)).start()
    Client(driver).send((socket.gethostname(), [own, port]))


def receive_plainly(listener, size):
    """Each transfer is one system call, into memory that is resident."""
    buffer = bytearray(b"x") * size
    while True:
        with listener.accept()[0] as connection:
            assert connection.recv_into(buffer, size, socket.MSG_WAITALL) == size
            connection.sendall(b"y")


def be_a_rank(driver, rank, ranks, size):
    slot = os.memfd_create("slot")
    os.ftruncate(slot, size)
    state = mmap.mmap(slot, size)
    np.frombuffer(state, np.uint8)[:] = rank + 1
    orders = Client(driver)
    orders.send((socket.gethostname(), None))
    while True:
        way, holder, fast = orders.recv()
        if way == "Pitstop":
            # A new one each time, so that each copy includes the search for the fastest link.
            memory = NodeMemory([], [holder], "round", 60)
            with memory.connect(0, SimpleNamespace(secret=SECRET)) as client:
                client.write(copy_slots(rank, ranks)[0], slot, HEADER_BYTES)
        else:
            with socket.create_connection((fast, PLAIN_PORT + rank)) as connection:
                if way == "sendall":
                    connection.sendall(state)
                else:
                    connection.sendfile(os.fdopen(slot, "rb", closefd=False), 0, size)
                assert connection.recv(1)
        orders.send(None)


def time_copies(network, ranks, two_networks, rounds):
    """Seconds for each way, with both hosts sending at once. The first round fills new memory."""
    driver = Listener(str(network.folder / "driver"), backlog=99)
    hosts = [network.add() for _ in range(2)]
    for host in hosts:
        if two_networks:
            host.throttle("eth0", "1gbit")
            network.plug(host, 1)
        host.start(sys.executable, __file__, "--host", driver.address, ranks)
    joined = [(one := driver.accept(), *one.recv()) for _ in range(2 * ranks + 2)]
    driver.close()
    servers = {name: server for _, name, server in joined if server}
    other = dict(zip((host.name for host in hosts), reversed(hosts), strict=True))
    senders = {orders: other[name] for orders, name, server in joined if not server}
    seconds = {way: [] for way in WAYS}
    for _ in range(1 + rounds):
        for way in random.sample(WAYS, len(WAYS)):
            start = time.perf_counter()
            for orders, to in senders.items():
                orders.send((way, servers[to.name], f"10.77.{int(two_networks)}.{to.number}"))
            for orders in senders:
                orders.recv()
            seconds[way].append(time.perf_counter() - start)
    return seconds


def copies(options):
    print("| | GB/s from each host | Over `sendall` | Over `sendfile` | The first copy (GB/s) |")
    print("|---|---|---|---|---|")
    for name, hosts in HOSTS.items():
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.redirect_stdout(None),
            Network(Path(scratch)) as network,
        ):
            seconds = time_copies(network, *hosts, options.rounds)
        ours, *plain = (STATE_BYTES / 1e9 / np.array(seconds[way]) for way in WAYS)
        cells = [spread(ours[1:]), *(spread(ours[1:] / one[1:]) for one in plain), f"{ours[0]:.2f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


@contextlib.contextmanager
def suspended_run(pitstop, text, saved):
    """A run on 2 ranks that has taken a snapshot, and if `saved` a checkpoint before that."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(Path(scratch, "run"))
        data = (f"data.path={text}", "data.tokenizer=char", "checkpoint.every=0")
        line = [pitstop, *run.arguments(*MODEL, *RESTARTED, *data, ENDLESS, ranks=2)]
        options = {"log": Path(scratch, "log"), "process_group": 0, "env": {"OMP_NUM_THREADS": "1"}}
        if saved:
            with started(*line, "train.stop_at=1", **options) as first:
                assert first.wait() == 0
        with started(*line, **options) as supervisor:
            until(lambda: run.step > 4, 300, pause=0.5)
            signal_all([supervisor], signal.SIGSTOP)
            yield run, supervisor


def time_restart(run, supervisor):
    """Seconds from a kill until the new ranks have the state."""
    signal_all([supervisor], signal.SIGCONT)
    time.sleep(1)
    attempt = trained(run)[-1]["attempt"]
    start = time.time()
    os.kill(run.workers()[1]["pid"], signal.SIGKILL)
    # The first snapshot of the new attempt is over by then.
    until(lambda: sum(row["attempt"] > attempt for row in trained(run)) > 4, pause=1)
    signal_all([supervisor], signal.SIGSTOP)
    resume = run.events("resume")[-1]
    assert resume["source"] == "snapshot"
    return resume["time"] - start


def time_plain_copy():
    state = bytearray(b"x") * STATE_BYTES
    start = time.perf_counter()
    copy = bytes(state)
    seconds = time.perf_counter() - start
    del copy
    return seconds


def restarts(options):
    commands = [PITSTOP, *filter(None, [options.baseline])]
    columns = ["Kill to state loaded (s)", "A plain copy (s)", "Time over the baseline's"]
    print(f"| | {' | '.join(columns[: 1 + len(commands)])} |\n|---|{'---|' * (1 + len(commands))}")
    for name, saved in SAVED.items():
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.redirect_stdout(None))
            runs = [stack.enter_context(suspended_run(c, options.text, saved)) for c in commands]
            turns = [time_plain_copy, *(functools.partial(time_restart, *one) for one in runs)]
            seconds = {turn: [] for turn in turns}
            for _ in range(options.rounds):
                for turn in random.sample(turns, len(turns)):
                    seconds[turn].append(turn())
        plain, ours, *baseline = map(np.array, seconds.values())
        cells = [spread(ours), spread(plain), *(spread(ours / one) for one in baseline)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    if sys.argv[1:2] == ["--host"]:
        be_a_host(sys.argv[2], int(sys.argv[3]))
        return
    parts = {"copies": copies, "restarts": restarts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="Tiny Shakespeare")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--baseline", help="another version's pitstop, to take turns at restarts")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)
        print()


if __name__ == "__main__":
    main()
