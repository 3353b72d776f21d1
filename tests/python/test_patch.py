"""The patch and the six object collectives beside torch's own, on 3 ranks under torchrun."""

import dataclasses
import functools
import importlib
import inspect
import sys
import threading
import types
import warnings

import pytest
import torch
import torch.distributed as dist

import dictcomm
import dictcomm.torch as drop_in
from checks import all_fail, graph
from kinds import KINDS

NAMES = [
    *("all_gather_object", "gather_object", "broadcast_object_list"),
    *("scatter_object_list", "send_object_list", "recv_object_list"),
]
STOCK = types.SimpleNamespace(**{name: getattr(dist, name) for name in NAMES})


class Plain:
    def __init__(self, inside):
        self.inside = inside


@dataclasses.dataclass
class Locked:
    count: int
    lock: object = dataclasses.field(default_factory=threading.Lock)

    def __getstate__(self):
        return {"count": self.count}


@pytest.fixture(autouse=True)
def unpatched():
    yield
    drop_in.unpatch()


def make_all_calls(module, rank, value, group=None, **options):
    members = range(3) if group is None else dist.get_process_group_ranks(group)
    first, last, size = members[0], members[-1], len(members)
    everyone, gathered, mine, received = [0] * size, [0] * size if rank == last else None, [0], [0, 0]
    shared = [value if rank == last else None]
    module.all_gather_object(everyone, (rank, value), group, **options)
    module.gather_object((rank, value), gathered, last, group, **options)
    module.broadcast_object_list((value,) if rank == last and module is drop_in else shared, last, group, **options)
    parts = [(each, value) for each in members] if rank == last else None
    module.scatter_object_list(mine, parts, last, group, **options)
    if rank == last:
        module.send_object_list([value, rank], first, group, **options)
    sender = module.recv_object_list(received, last, group, **options) if rank == first else None
    return everyone, gathered, shared, mine, received, sender


def test_two_ranks_can_transfer_before_the_third_has_made_any_call(rank):
    group, received = dist.new_group(), [None]
    if rank == 2:
        drop_in.send_object_list(["early"], 0, group)
    elif rank == 0:
        assert (drop_in.recv_object_list(received, 2, group), received) == (2, ["early"])
    dist.barrier()
    assert drop_in.all_gather(rank, group) == [0, 1, 2]


@pytest.mark.parametrize("members", [None, [1, 2]])
def test_all_six_calls_give_what_torch_gives(rank, members):
    group = members and dist.new_group(members)
    if members and rank not in members:
        return
    expected = list(map(graph, make_all_calls(STOCK, rank, KINDS, group)))
    assert list(map(graph, make_all_calls(drop_in, rank, KINDS, group))) == expected
    drop_in.patch(allow_pickle=False)
    before = drop_in.patched_calls()
    assert list(map(graph, make_all_calls(dist, rank, KINDS, group))) == expected
    assert [drop_in.patched_calls().get(name, 0) - before.get(name, 0) for name in NAMES] == [
        *[1] * 4,
        rank == 2,
        rank == (members or [0])[0],
    ]


@pytest.mark.parametrize("name", NAMES)
def test_the_signatures_begin_with_torchs(name):
    theirs, ours = (inspect.signature(getattr(module, name)).parameters for module in (STOCK, drop_in))
    assert list(ours)[: len(theirs)] == list(theirs)
    assert all(
        ours[key].default is not inspect.Parameter.empty
        for key, parameter in theirs.items()
        if parameter.default is not inspect.Parameter.empty
    )


def test_the_patch_reaches_names_that_were_imported_and_can_be_undone(rank, monkeypatch):
    early = types.ModuleType("early")
    early.gather_object = dist.gather_object
    monkeypatch.setitem(sys.modules, "early", early)
    drop_in.patch()
    drop_in.patch()
    kept = dist.all_gather_object
    assert early.gather_object is dist.distributed_c10d.gather_object is not STOCK.gather_object
    drop_in.unpatch()
    assert early.gather_object is STOCK.gather_object
    assert [getattr(dist, name) for name in NAMES] == list(vars(STOCK).values())
    before, everyone = drop_in.patched_calls(), [None] * 3
    kept(everyone, rank)
    assert (everyone, drop_in.patched_calls()) == ([0, 1, 2], before)


def test_the_patch_reaches_zeros_own_broadcast_whenever_that_is_imported(rank):
    name = "torch.distributed.optim.zero_redundancy_optimizer"
    drop_in.patch(allow_pickle=False)
    assert name not in sys.modules
    zero, counts = importlib.import_module(name), []
    for change in (lambda: None, drop_in.unpatch, drop_in.patch):
        change()
        before = drop_in.patched_calls().get("broadcast_object_list", 0)
        assert zero._broadcast_object({"lr": rank}, src_rank=1, group=dist.group.WORLD) == {"lr": 1}
        counts.append(drop_in.patched_calls().get("broadcast_object_list", 0) - before)
    assert counts == [1, 0, 1]


def gathered(value, **options):
    everyone = [None] * 3
    dist.all_gather_object(everyone, value, **options)
    return everyone


def test_other_leaves_are_pickled_with_one_warning_for_each_type(rank):
    drop_in.patch()
    leaf = Plain([rank])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            first, second, locked = gathered([leaf, Plain(leaf), Locked(rank)])[2]
    assert (first.inside, second.inside is first, vars(locked)) == ([2], True, {"count": 2})
    assert [(each.filename, str(each.message).split(",")[0]) for each in caught] == [
        (__file__, f"dictcomm has pickled a test_patch.{name}") for name in ("Locked", "Plain")
    ]
    with all_fail(drop_in.communicator(), dictcomm.InvalidArgumentError, [1], "value['f'] is of type function"):
        gathered({"f": (lambda: 0) if rank == 1 else leaf})


@pytest.mark.filterwarnings("ignore:dictcomm has pickled")
def test_a_pickled_leaf_keeps_what_it_shares_with_the_data(rank):
    drop_in.patch()
    model, loop = torch.nn.Linear(2, 2), []
    loop.append(functools.partial(len, loop))
    result = gathered({"model": model, "parameters": list(model.parameters())})[1]
    assert result["model"].weight is result["parameters"][0]
    result = gathered(loop)[1]
    assert result[0].args[0] is result


@pytest.mark.parametrize(("allow_pickle", "options"), [(False, {}), (True, {"weights_only": True})])
def test_pickle_can_be_refused(rank, allow_pickle, options):
    drop_in.patch(allow_pickle=allow_pickle)
    assert gathered(rank, **options) == [0, 1, 2]
    with all_fail(drop_in.communicator(), dictcomm.InvalidArgumentError, [1], "value[0] is of type test_patch.Plain"):
        gathered([Plain(0) if rank == 1 else None], **options)


def test_only_under_the_patch_does_a_tensor_keep_its_format_and_attributes(rank):
    image = torch.arange(24.0).reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).T)
    weight.shard = ("rows", rank)
    plain = drop_in.all_gather([image, weight])[1]
    assert (plain[0].is_contiguous(), vars(plain[1])) == (True, {})
    drop_in.patch(allow_pickle=False)
    kept = gathered([image, weight])[1]
    assert graph(kept) == graph([image, weight])
    assert [kept[0].stride()[1:], kept[1].stride()] == [image.stride()[1:], weight.stride()]
    assert vars(kept[1]) == {"shard": ("rows", 1)}


def test_detr_may_name_its_argument(rank):
    assert drop_in.reduce_dict(input_dict={"a": torch.tensor(float(rank))}, average=False) == {"a": 3}


@pytest.mark.parametrize("module", [drop_in, dist])
def test_calls_work_inside_torch_compile(rank, module):
    drop_in.patch(allow_pickle=False)

    @torch.compile(backend="eager")
    def step(x):
        results = make_all_calls(module, rank, x + 1)
        return drop_in.reduce_dict({"x": x * 2})["x"] + results[0][2][1] + drop_in.all_gather(x)[1]

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert [step(torch.tensor(float(rank + more))).item() for more in (0, 1)] == [2 + 3 + 1, 4 + 4 + 2]


def test_one_ranks_bad_list_is_an_error_on_all_that_take_part(rank):
    comm = drop_in.communicator()
    with all_fail(comm, dictcomm.InvalidArgumentError, [0], "must be a list of 3"):
        drop_in.scatter_object_list([None], [1, 2])
    with all_fail(comm, dictcomm.InvalidArgumentError, [2], "scatter_object_output_list"):
        drop_in.scatter_object_list([] if rank == 2 else [None], [1, 2, 3])
    if rank < 2:
        with pytest.raises(dictcomm.CallMismatchError, match="a list of 2"):
            drop_in.send_object_list([1, 2], 1) if rank == 0 else drop_in.recv_object_list([None], 0)
    with pytest.raises(dictcomm.InvalidArgumentError, match="src or group_src must be given"):
        drop_in.recv_object_list([None])
