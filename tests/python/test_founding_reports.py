"""The five failures that the project was founded on, on 8 ranks under each launcher."""

import math
import os

import numpy as np
import pytest

import dictcomm
from checks import all_fail, assert_identical

KEY = "train-losses/mean/pos_l2"


@pytest.fixture(scope="module")
def pair(comm):
    assert comm.size == 8
    return comm.split(comm.rank // 2)


@pytest.mark.parametrize(("dtype", "length"), [("f4", 5), ("u1", 255), ("u1", 256), ("u1", 65_536)])
def test_gathered_losses_arrive_bit_for_bit(pair, dtype, length):
    parts = [(np.random.default_rng(rank).random(length) * 255).astype(dtype) for rank in (0, 1)]
    assert_identical(dictcomm.concat(pair.all_gather({KEY: parts[pair.rank]})), {KEY: np.concatenate(parts)})


@pytest.mark.skipif("DICTCOMM_TEST_LONG" not in os.environ, reason="needs 13 GiB of memory")
def test_a_value_of_more_than_4_gib_arrives(comm, pair):
    if comm.rank < 2:
        count = (2**32 + 16) // 8
        mine = np.arange(count).view("u1") if pair.rank == 1 else None
        for part in pair.gather(mine, root=0)[1:]:
            assert part.shape == (2**32 + 16,)
            for start in range(0, count, 1 << 20):
                assert np.array_equal(
                    part.view("i8")[start : start + (1 << 20)], np.arange(start, min(start + (1 << 20), count))
                )


def test_a_rank_may_skip_the_denoising_losses(pair):
    mine = [{"box": 2, "denoise": 4}, {"box": 4}][pair.rank]
    assert pair.all_reduce(mine, op="mean", missing="zero") == {"box": 3, "denoise": 2}


@pytest.mark.parametrize("nothing", [{}, {"acc": None}])
def test_a_rank_without_accuracy_does_not_falsify_it(comm, nothing):
    mine = nothing if comm.rank == 6 else {"acc": 1}
    result = comm.all_reduce(mine, op="mean")
    assert (result, result.count("acc")) == ({"acc": 1}, 7)
    with all_fail(comm, dictcomm.MissingKeyError, [6], "acc", "rank 6"):
        comm.all_reduce(mine, op="mean", missing="error")


def test_a_nan_names_its_source(comm):
    mine = {"loss": math.nan if comm.rank == 5 else 2}
    result = comm.all_reduce(mine, op="mean")
    assert math.isnan(result["loss"])
    assert result.non_finite_ranks("loss") == [5]
    for options in ({"non_finite": "skip"}, {"weight": comm.rank != 5}):
        result = comm.all_reduce(mine, op="mean", **options)
        assert (result, result.count("loss")) == ({"loss": 2}, 7)


def test_batch_statistics_are_those_of_all_samples(comm):
    samples = np.array([[1.0, 2.0], [3.0, 5.0], [4.0, 4.0], [8.0, 1.0]])
    for size, batches in ((3, [samples[:1], samples[:0], samples[1:]]), (1, [samples])):
        group = comm.split(max(0, comm.rank + 1 - size))
        batch = batches[group.rank] if group.size == size else samples
        with np.errstate(invalid="ignore"):
            mine = {"x": batch.sum(0) / len(batch), "xx": (batch**2).sum(0) / len(batch)}
        before = {key: value.copy() for key, value in mine.items()}
        result = group.all_reduce(mine, op="mean", weight=len(batch))
        np.testing.assert_allclose([result["x"], result["xx"]], [samples.mean(0), (samples**2).mean(0)], rtol=1e-15)
        assert_identical(mine, before)


def test_every_rank_learns_of_a_bad_batch(comm):
    group = comm.split(0)
    if group.rank == 1:
        group.abort("bad batch")
    with pytest.raises(dictcomm.PeerAbortedError, match=r"rank 1 .*bad batch") as caught:
        group.barrier()
    assert (caught.value.ranks, caught.value.recoverable) == ([1], False)
