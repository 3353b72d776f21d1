"""This process is rank 0, and cpp_rank.cpp is rank 1."""

import dataclasses
import os
import subprocess
import uuid
from fractions import Fraction

import numpy as np
import pytest

import dictcomm
from checks import assert_identical


@dataclasses.dataclass
class Score:
    hits: int


def score(hits):
    return {"s": Score(hits)}


def weights(value):
    return {"w": np.full(2, float(value))}


def share_values(comm):
    assert_identical(comm.all_gather(weights(1)), [weights(1), weights(2)])
    assert comm.all_gather(score(1)) == [score(1), score(2)]
    pickled = {"f": len}
    assert comm.all_gather(pickled, allow_pickle=True) == [pickled, {}]
    with pytest.raises(dictcomm.InvalidArgumentError, match=r"on rank 0, .* Other, which is unknown here"):
        comm.all_gather(score(1))
    assert comm.all_reduce(score(1)) == score(3)
    comm.all_reduce_in_place(mine := weights(1))
    assert_identical(mine, weights(3))


def share_rooted(comm):
    assert_identical(comm.gather(weights(1), 0), [weights(1), weights(2)])
    assert comm.gather(score(1), 0) == [score(1), score(2)]
    assert comm.gather(weights(1), 1) == []
    assert comm.gather(score(1), 1) == []
    assert comm.broadcast(score(1), 0) == score(1)
    assert comm.broadcast(None, 1) == score(2)
    comm.broadcast_in_place(weights(1), 0)


def share_parts(comm):
    shared = [0.5] * 4
    objects = {"ids": list(range(5)), "twice": (shared, shared), 7: {(1, 2): Fraction(1, 2), "f": len}}
    comm.send(objects, 1, allow_pickle=True)
    assert comm.recv(1, allow_pickle=True) == objects
    shared.append(shared)
    with pytest.raises(dictcomm.InvalidArgumentError, match=r"on rank 1, .*contains itself"):
        comm.all_gather(shared)
    assert comm.scatter([score(0), score(1)], 0) == score(0)
    assert comm.all_to_all([None, score(1)]) == [None, score(2)]
    taken = []
    comm.gather_each(score(1), 0, take=lambda _, value: taken.append(value))
    assert taken == [score(1), score(2)]
    comm.gather_each(score(1), 1)


@pytest.mark.parametrize("direct_ranks", ["8", "1"])
def test_a_cpp_rank_shares_every_call(direct_ranks):
    dictcomm.register(Score, name="Score")
    name = f"@dictcomm-test-{uuid.uuid4().hex}"
    settings = {"RANK": "1", "SIZE": "2", "RENDEZVOUS": name, "TIMEOUT": "30s", "DIRECT_RANKS": direct_ranks}
    environment = {**os.environ, **{f"DICTCOMM_{key}": value for key, value in settings.items()}}
    with (
        subprocess.Popen([os.environ["DICTCOMM_TEST_CPP_RANK"]], env=environment) as peer,
        dictcomm.connect(rank=0, size=2, rendezvous=name, timeout=30) as comm,
    ):
        share_values(comm)
        share_values(comm)  # async on rank 1
        share_rooted(comm)
        share_parts(comm)
        assert comm.all_gather_async(score(1)).get() == [score(1), score(2)]
        assert comm.agree(weights(1)).holders("w") == [0, 1]
        assert comm.split(0).all_reduce({"value": 1}) == {"value": 3}
        assert comm.all_gather(score(1)) == [score(1), {}]  # rank 1 has joined
        comm.join()
        comm.barrier()
    assert peer.returncode == 0
