"""Each call, on any number of ranks. The library's own tests hold its rules; these hold the way there and back."""

import collections
import dataclasses
import datetime

import numpy as np
import pytest

import dictcomm
from checks import all_fail, assert_identical
from dictcomm import InvalidArgumentError


class Half:
    """Only pickle can carry it."""

    def __eq__(self, other):
        return isinstance(other, Half)


@pytest.fixture
def last(comm):
    return comm.size - 1


@pytest.fixture
def many(comm):
    if comm.size == 1:
        pytest.skip("needs several ranks")


def test_a_reduction_keeps_containers_and_matches_any_kind_of_key(comm):
    counts = collections.Counter({np.int64(3) if comm.rank else 3: 2})
    result = comm.all_reduce({"n": counts, "pair": (1, [0.5]), "x": np.float32(1), "h": np.ones((2, 3), "f2").T})
    n = comm.size
    expected = {"n": {3: 2 * n}, "pair": (n, [0.5 * n]), "x": np.float32(n), "h": np.full((3, 2), n, "f2")}
    assert_identical(dict(result), expected)
    assert result.count(("n", 3)) == n


def test_a_value_need_not_be_a_dict(comm, last):
    assert_identical(comm.all_reduce(comm.rank, op="max"), last)
    assert_identical(comm.all_reduce(2.5 if comm.rank == last else None, op="mean"), 2.5)
    assert_identical(comm.gather((comm.rank,), last), [(r,) for r in range(comm.size)] if comm.rank == last else [])
    assert_identical(comm.broadcast({last} if comm.rank == last else object(), root=last), {last})


def test_a_dict_on_one_rank_and_a_number_on_another_is_an_error(comm, many):
    with all_fail(comm, dictcomm.SchemaMismatchError, [], "some ranks gave a dict"):
        comm.all_reduce({"a": 1} if comm.rank else 1)


def test_weights_and_rules(comm, last):
    rules = {("len", "max"): "max", "plain": dictcomm.Rule(weight=1)}
    mine = {"loss": comm.rank, "plain": comm.rank, "len": {"max": comm.rank}}
    result = comm.all_reduce(mine, op="mean", weight=np.int64(comm.rank == last), rules=rules)
    assert result == {"loss": last, "plain": last / 2, "len": {"max": last}}
    assert (result.weight("loss"), result.weight("plain")) == (1, comm.size)


def test_in_place_writes_into_arrays_and_containers(comm, last):
    grid = np.ones((4, 4))
    mine = {"column": grid[:, 1], "inner": {"n": 1}, "list": [np.float32(1)], "tuple": (grid[:, 3], 2)}
    kept = dict(mine)
    if comm.rank == last:
        mine["extra"] = np.full(2, 7.0)
    assert comm.all_reduce_in_place(mine, missing="skip").count("extra") == 1
    n = comm.size
    assert grid.tolist() == [[1, n, 1, n]] * 4
    assert all(mine[key] is kept[key] for key in ("column", "inner", "list"))
    assert mine["tuple"][0] is kept["tuple"][0]
    assert_identical(
        [mine["inner"], mine["list"], mine["tuple"][1], mine["extra"]],
        [{"n": n}, [np.float32(n)], 2 * n, np.full(2, 7.0)],
    )


@pytest.mark.parametrize("bad", [3, (1, 2), {"a": np.broadcast_to(1.0, 2)}, {"a": {1}}])
def test_in_place_refuses_what_it_cannot_change(comm, last, bad):
    with all_fail(comm, InvalidArgumentError, [last], "in place"):
        comm.all_reduce_in_place(bad if comm.rank == last else {})


def test_broadcast_in_place_makes_all_equal_to_the_root(comm, last):
    def state(rank):
        return {"w": np.full(3, rank), "groups": [{"betas": (rank, 0.5), f"only{rank}": None}] * (3 - rank % 3)}

    mine = state(comm.rank)
    weights = mine["w"]
    comm.broadcast_in_place(mine, last)
    assert mine["w"] is weights
    assert_identical(mine, state(last))


def test_scatter_and_all_to_all_give_each_rank_its_part(comm, last):
    def part(sender, receiver):
        return {(sender, receiver): np.full(100_000 * receiver, sender)} if receiver != 1 else None

    ranks = range(comm.size)
    mine = [part(comm.rank, receiver) for receiver in ranks]
    assert_identical(comm.scatter(mine if comm.rank == last else None, last), part(last, comm.rank))
    assert_identical(comm.all_to_all(mine), [part(sender, comm.rank) for sender in ranks])
    with all_fail(comm, InvalidArgumentError, [last], "parts", str(comm.size)):
        comm.all_to_all([*mine, None] if comm.rank == last else mine)
    with all_fail(comm, InvalidArgumentError, [last], f"parts[{last}]['f'] is of type object"):
        comm.scatter([*mine[:last], {"f": object()}], last)


def test_gather_each_hands_the_root_one_value_at_a_time(comm, last):
    taken = []
    comm.gather_each({comm.rank}, last, take=lambda rank, value: taken.append((rank, value)))
    assert taken == ([(rank, {rank}) for rank in range(comm.size)] if comm.rank == last else [])
    with all_fail(comm, InvalidArgumentError, [0], "ZeroDivisionError"):
        comm.gather_each(comm.rank, take=lambda rank, value: 1 / (value - last))
    with all_fail(comm, InvalidArgumentError, [0], "take"):
        comm.gather_each(comm.rank)


def test_send_and_recv_concern_two_ranks(comm, last, many):
    values = [{"w": np.arange(1 << 18)}, (1, "a"), None]
    if comm.rank == 0:
        for value in values:
            comm.send(value, last)
    if comm.rank == last:
        assert_identical([comm.recv(0) for _ in values], values)
    for error, words, sender, receiver in [
        (dictcomm.CallMismatchError, "step/1", {"value": 1, "label": "step/1"}, {"label": "step/2"}),
        (InvalidArgumentError, "is of type object", {"value": object()}, {}),
        (InvalidArgumentError, "is a pickle", {"value": Half(), "allow_pickle": True}, {}),
    ]:
        if comm.rank in (0, last):
            with pytest.raises(error, match=words):
                comm.send(to=last, **sender) if comm.rank == 0 else comm.recv(0, **receiver)
    assert comm.all_reduce(1) == comm.size


def test_bitwise_operations(comm):
    mine = {"or": 1 << comm.rank, "and": np.full(2, 255 ^ 1 << comm.rank, "u1"), "xor": True}
    result = comm.all_reduce(mine, op="bit_or", rules={"and": "bit_and", "xor": "bit_xor"})
    bits = (1 << comm.size) - 1
    assert_identical(dict(result), {"or": bits, "and": np.full(2, 255 ^ bits, "u1"), "xor": comm.size % 2 == 1})
    with all_fail(comm, InvalidArgumentError, list(range(comm.size)), "bit_or"):
        comm.all_reduce(0.5, op="bit_or")


def test_async_calls_run_in_order(comm):
    grads = {"w": np.ones(100_000), "n": 1}
    futures = [
        comm.all_reduce_async({"a": np.ones(3)}),
        comm.all_reduce_in_place_async(grads),
        comm.all_gather_async((comm.rank,)),
        comm.all_gather_async(object()),
    ]
    comm.barrier()
    assert all(future.ready() for future in futures)
    with all_fail(comm, InvalidArgumentError, list(range(comm.size)), "of type object"):
        futures[3].get()
    assert futures[2].get() == [(rank,) for rank in range(comm.size)]
    assert futures[1].get().count("w") == grads["n"] == grads["w"].min() == comm.size
    assert_identical(futures[0].get()["a"], np.full(3, float(comm.size)))
    with pytest.raises(InvalidArgumentError, match="has been taken"):
        futures[0].get()


def test_agree_split_join_and_stats(comm, last):
    schema = comm.agree({"val": {comm.rank: np.ones(2, "f4")}})
    assert schema.keys() == [("val", rank) for rank in range(comm.size)]
    assert (schema.type(("val", last)), schema.holders(("val", last))) == ("f32[2]", [last])
    with comm.split(comm.rank % 2) as group:
        assert group.all_gather(comm.rank) == list(range(comm.rank % 2, comm.size, 2))
    with pytest.raises(InvalidArgumentError, match="closed"):
        group.barrier()
    for step in range(comm.rank):
        assert comm.all_reduce({"n": 1}) == {"n": last - step}
    comm.join()
    before = comm.stats().calls
    comm.barrier(timeout=datetime.timedelta(minutes=1))
    assert comm.stats().calls == before + 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"op": "avg"}, "op is 'avg'; it must be one of 'sum', 'mean'"),
        ({"weight": None}, "weight is None"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"rules": {"a": 3}}, "rules is"),
        ({"rules": {1.5: "max"}}, "a path is 1.5"),
        ({"missing": True}, "missing is True"),
        ({"label": 7}, "label is 7"),
        ({"refusal": "no batch"}, "no batch"),
    ],
)
def test_one_ranks_bad_option_is_an_error_on_all(comm, last, options, words):
    with all_fail(comm, InvalidArgumentError, [last], words):
        comm.all_reduce({"a": 1}, **(options if comm.rank == last else {}))


@pytest.mark.parametrize("call", ["all_gather", "gather", "all_reduce", "agree"])
def test_one_ranks_unknown_type_is_an_error_on_all(comm, last, call):
    with all_fail(comm, InvalidArgumentError, [last], f"on rank {last}, value['f'][0] is of type object", "register"):
        getattr(comm, call)({"f": [object() if comm.rank == last else 1]})


def test_each_recoverable_code_has_its_class(comm, last, many):
    with all_fail(comm, dictcomm.CallMismatchError, [last], "step/5", "step/6"):
        comm.barrier(label="step/6" if comm.rank == last else "step/5")
    with all_fail(comm, dictcomm.SchemaMismatchError, [last], "f64[3]"):
        comm.all_reduce({"h": np.ones(3 if comm.rank == last else 2)})
    with all_fail(comm, dictcomm.NonFiniteError, [last], "loss"):
        comm.all_reduce({"loss": np.inf if comm.rank == last else 1}, non_finite="error")
    with pytest.raises(dictcomm.OverflowError):
        comm.all_reduce(2**63 - 1)
    deep = []
    for _ in range(200):
        deep = [deep]
    with all_fail(comm, dictcomm.LimitExceededError, [last], "max_depth"):
        comm.all_gather(deep if comm.rank == last else None)


@pytest.mark.parametrize("call", ["all_gather", "gather", "broadcast"])
def test_pickle_needs_every_receiver_to_opt_in(comm, last, many, call):
    half = Half()
    root = {"gather": {"root": last}, "broadcast": {"root": 0}}.get(call, {})
    assert getattr(comm, call)(half, allow_pickle=True, **root) in (half, [half] * comm.size, [])
    with all_fail(comm, InvalidArgumentError, [last], f"{call} #", "rank 0's value is a pickle"):
        getattr(comm, call)(half if comm.rank == 0 else None, allow_pickle=comm.rank != last, **root)


def test_a_class_that_one_rank_cannot_rebuild_is_an_error_on_all(comm, last, many):
    @dataclasses.dataclass
    class Score:
        hits: int

    if comm.rank != last:
        dictcomm.register(Score)
    with all_fail(comm, InvalidArgumentError, [last], "Score, which is unknown here"):
        comm.broadcast(Score(1))
    dictcomm.register(Score, vars, lambda state: Score(state["hits"] // (comm.rank != last)))
    with all_fail(comm, InvalidArgumentError, [last], "['s']", "ZeroDivisionError"):
        comm.all_reduce({"s": Score(1)})
    dictcomm.register(Score, lambda score: 1 // (comm.rank != last), Score)
    with all_fail(comm, InvalidArgumentError, [last], "to_state raised ZeroDivisionError"):
        comm.all_gather(Score(1))
    dictcomm.register(Score)
    assert comm.all_reduce(Score(2)) == Score(2 * comm.size)


def test_two_classes_are_not_reduced_together(comm, last, many):
    first, second = (dictcomm.register(collections.namedtuple(name, "hits")) for name in ("First", "Second"))
    with all_fail(comm, InvalidArgumentError, [last], "value['s']", "Second, and of another"):
        comm.all_reduce({"s": (second if comm.rank == last else first)(1)})


def test_one_ranks_bad_root_color_or_flag_is_an_error_on_all(comm, last):
    number = None if comm.rank == last else 0
    for call, words in [
        (lambda: comm.broadcast(1, number), "root is None"),
        (lambda: comm.broadcast_in_place({}, number), "root is None"),
        (lambda: comm.split(number), "color is None"),
        (lambda: comm.all_gather(1, allow_pickle="no" if comm.rank == last else False), "allow_pickle is 'no'"),
        (lambda: comm.broadcast_in_place((1, 2) if comm.rank == last else [3, 4], last), "in place"),
    ]:
        with all_fail(comm, InvalidArgumentError, [last], words):
            call()


def test_an_async_call_meets_a_blocking_one_that_confirms(comm, many):
    half = Half()

    def gather(allow_pickle):
        if comm.rank == 0:
            return comm.all_gather(half, allow_pickle=True)
        if comm.rank == 1:
            return comm.all_gather(None, allow_pickle=allow_pickle)
        return comm.all_gather_async(None, allow_pickle=True).get()

    assert gather(True) == [half] + [None] * (comm.size - 1)
    with all_fail(comm, InvalidArgumentError, [1], "all_gather #", "rank 0's value is a pickle"):
        gather(False)


def test_only_values_that_need_the_users_code_take_a_round_to_confirm(comm, many):
    def cost(call):
        before = comm.stats()
        call()
        after = comm.stats()
        return after.calls - before.calls, after.rounds - before.rounds

    _, rounds = cost(comm.barrier)
    assert cost(lambda: comm.all_gather({1, 2}, allow_pickle=True)) == (1, rounds)
    value = Half() if comm.rank == 1 else None
    assert cost(lambda: comm.all_gather(value, allow_pickle=True)) == (1, 2 * rounds)


def test_an_interruption_while_confirming_ends_the_communicator(comm, last, many):
    def build(_state):
        if comm.rank == last:
            raise KeyboardInterrupt

    group, cls = comm.split(0), dictcomm.register(type("Slow", (), {}), vars, build)
    with pytest.raises(KeyboardInterrupt if comm.rank == last else dictcomm.PeerAbortedError):
        group.all_gather(cls())
    with pytest.raises(dictcomm.PeerAbortedError, match="interrupted while it unpacked"):
        group.barrier()
