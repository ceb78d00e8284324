"""How ranks start and end, and the private parts of torch that their supervisor relies on."""

import gc
import os
import resource
import signal
import socket
import time

import torch
import torch.distributed as dist
from testbed.helpers import on_ranks

from launch.supervisor.ranks import run_ranks
from trainer.distributed import flight_recorder, world


def place():
    here = world.init_world("cpu")
    return here.all_gather_object((here.rank, os.environ["LOCAL_RANK"], os.environ["MASTER_ADDR"]))


def test_ranks_are_seated_without_asking_dns_or_keeping_our_signals(monkeypatch):
    monkeypatch.delattr(socket, "getfqdn")
    before = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGQUIT)]
    assert on_ranks(2, place) == [[(0, "0", "127.0.0.1"), (1, "1", "127.0.0.1")]] * 2
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGQUIT)] == before


def test_a_rank_collects_its_garbage_although_the_fork_server_paused_that():
    assert on_ranks(1, gc.isenabled) == [True]


def die_or_ignore_sigterm():
    if os.environ["RANK"] == "0":
        os._exit(3)
    time.sleep(3600)


def test_a_death_is_left_to_our_own_watch():
    failure = run_ranks(2, die_or_ignore_sigterm)
    assert (failure.rank, failure.reason) == (0, "exited with code 3")


def limits_and_collectives():
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    world.init_world("cpu")
    group, _ = dist.new_subgroups(1)
    before = sum(flight_recorder.progress().started.values())
    dist.all_reduce(torch.zeros(1), group=group)
    issued = sum(flight_recorder.progress().started.values()) - before
    timeout = group._get_backend(torch.device("cpu")).options._timeout
    return issued, timeout.days, len(set(resource.getrlimit(resource.RLIMIT_NOFILE)))


def test_groups_count_their_collectives_and_run_out_of_neither_time_nor_sockets():
    assert on_ranks(2, limits_and_collectives) == [(1, 1, 1)] * 2
