"""Signals, threads, forks and exits, each with ranks of its own."""

import signal
import subprocess
import sys
import textwrap
import time
import uuid

import pytest

import dictcomm


@pytest.fixture
def start():
    """start(rank, code) runs one of two ranks, for which `connect()` meets the other."""
    name, processes = f"@dictcomm-test-{uuid.uuid4().hex}", []

    def start_rank(rank, code):
        preamble = f"""
import functools, os, signal, sys, threading, time, dictcomm
signal.signal(signal.SIGINT, signal.default_int_handler)
connect = functools.partial(dictcomm.connect, rank={rank}, size=2, rendezvous="{name}", timeout=100)
"""
        command = [sys.executable, "-u", "-c", preamble + textwrap.dedent(code)]
        pipe = subprocess.PIPE
        processes.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True))
        return processes[-1]

    yield start_rank
    for process in processes:
        process.kill()
        process.wait()


def finish(process, code=0):
    output = process.communicate("\n", timeout=30)[0]
    assert process.returncode == code, output
    return output


def interrupt(process):
    assert process.stdout.readline() == "waiting\n"
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)


LATE_PEER = """
comm = connect()
input()
try:
    comm.barrier()
except dictcomm.Error as error:
    print(error.code, error.ranks, error)
"""


@pytest.mark.parametrize(
    "wait",
    [
        "comm.all_reduce({'a': 1})",
        "comm.join()",
        "comm.all_gather_async(1).get()",
        "future = comm.all_gather_async(1); comm.barrier()",
        "future = comm.all_gather_async(1); time.sleep(100)",
        "comm.all_gather_async(1); [time.sleep(0.01) for _ in range(10_000)]",
    ],
)
def test_ctrl_c_ends_a_wait_and_the_peer_learns_why(start, wait):
    victim, peer = start(0, f"comm = connect(); print('waiting'); {wait}"), start(1, LATE_PEER)
    interrupt(victim)
    assert finish(victim, -signal.SIGINT).count("KeyboardInterrupt") >= 1
    output = finish(peer)
    assert output.startswith("peer_aborted [0]")
    assert "interrupt" in output.lower()


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_connect_and_the_next_one_works(start, rank):
    code = """
    try:
        print("waiting")
        connect()
    except KeyboardInterrupt:
        print("again")
    print(connect().all_reduce(1))
    """
    victim = start(rank, code)
    interrupt(victim)
    assert victim.stdout.readline() == "again\n"
    assert finish(start(1 - rank, "print(connect().all_reduce(1))")) == finish(victim) == "2\n"


def test_other_threads_and_signal_handlers_run_during_a_call(start):
    code = """
    comm = connect()
    def intrude(*_):
        try:
            comm.barrier()
        except dictcomm.InvalidArgumentError as error:
            print(error)
    signal.signal(signal.SIGINT, intrude)
    threading.Timer(0.2, lambda: (intrude(), print("waiting"))).start()
    print(comm.all_reduce(1))
    """
    waiter, peer = start(0, code), start(1, "comm = connect(); input(); comm.all_reduce(1)")
    assert "another call is running" in waiter.stdout.readline()
    interrupt(waiter)
    assert "another call is running" in waiter.stdout.readline()
    finish(peer)
    assert finish(waiter) == "2\n"


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("def main():\n  comm = connect()\n  raise ValueError('bad batch')\nmain()", 1, "ValueError: bad batch"),
        ("try:\n  with connect(): 1 / 0\nexcept ZeroDivisionError: pass", 0, "ZeroDivisionError"),
        ("comm = connect(); os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, "peer_failed [0]"),
        ("comm = connect(); sys.exit(3)", 3, "peer_failed [0]"),
        ("threading.Thread(target=connect().join, daemon=True).start(); time.sleep(0.3)", 0, "the program has ended"),
    ],
)
def test_the_peer_learns_how_a_rank_ended(start, code, status, words):
    victim, peer = start(0, code), start(1, LATE_PEER)
    finish(victim, status)
    assert words in finish(peer)


def test_a_timeout_warns_first(start):
    code = """
    try:
        connect(on_warning=print).all_reduce_async(1, timeout=0.5).get()
    except TimeoutError as error:
        print(error.code, error.ranks)
    """
    waiter, _ = start(0, code), start(1, LATE_PEER)
    warning, outcome = finish(waiter).splitlines()
    assert "has not arrived" in warning
    assert outcome == "timeout [1]"


def test_a_forked_child_leaves_its_parent_unharmed(start):
    code = """
    import warnings; warnings.simplefilter("ignore")
    comm = connect()
    future = comm.all_reduce_async(1)
    if (child := os.fork()) == 0:
        try:
            comm.barrier()
        except dictcomm.InvalidArgumentError as error:
            sys.exit(0 if "forked" in str(error) else 1)
        sys.exit(1)
    print(os.waitpid(child, 0)[1], future.get(), comm.all_reduce(2))
    """
    assert [finish(process) for process in (start(0, code), start(1, code))] == ["0 2 4\n"] * 2


@pytest.mark.parametrize("options", [{"timeout": -1}, {"log": "loud"}, {"rank": "0"}, {"on_warning": 1}])
def test_a_bad_setting_is_named(options):
    with pytest.raises(dictcomm.InvalidArgumentError, match=next(iter(options))):
        dictcomm.connect(**options)


def test_an_error_in_the_callers_bootstrap_is_named():
    with pytest.raises(dictcomm.BootstrapError, match="ZeroDivisionError"):
        dictcomm.connect(rank=0, size=2, all_gather_bytes=lambda mine: 1 / 0)


def test_the_pool_has_a_size_and_can_be_released(start):
    code = """
    import numpy
    def mapped_mib():
        return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE") >> 20
    comm, data = connect(pool_bytes=40 << 20), numpy.ones(32 << 20, numpy.uint8)
    comm.all_gather(data)
    before = mapped_mib()
    dictcomm.release_memory()
    assert 31 <= before - mapped_mib() <= 33, before - mapped_mib()
    """
    for process in [start(rank, code) for rank in (0, 1)]:
        finish(process)


def test_a_survivor_recovers_and_its_with_block_closes_the_new_communicator(start):
    victim = start(0, "comm = connect()\ncomm.commit()\nos.kill(os.getpid(), signal.SIGKILL)")
    survivor = start(
        1,
        """
        with connect(heartbeat_timeout=30) as comm:
            comm.commit()
            print(comm.original_rank, comm.lost)
            pending = comm.all_reduce_async(1)
            for call in [lambda: comm.recover(min_size="2"), comm.commit, pending.get]:
                try:
                    call()
                except dictcomm.Error as error:
                    print(error.code, error.ranks)
            comm = comm.recover(min_size=1, timeout=30)
            print(comm.rank, comm.size, comm.original_rank, comm.lost, comm.all_reduce(5))
        print(comm.closed)
        """,
    )
    expected = ["1 []", "invalid_argument []", "peer_failed [0]", "peer_failed [0]", "0 1 1 [0] 5", "True"]
    assert finish(survivor).splitlines() == expected
    finish(victim, -signal.SIGKILL)
