"""dictcomm.torch beside torch's own functions, on 3 ranks under torchrun."""

import contextlib
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import dictcomm
import dictcomm.torch as drop_in
from checks import all_fail, assert_identical


@pytest.fixture(scope="module")
def ends(rank):
    return dist.new_group([0, 2])


def test_without_a_process_group_the_world_is_one():
    assert not dist.is_initialized()
    mine, objects = {"loss": torch.tensor(2.0)}, [None]
    with pytest.warns(RuntimeWarning, match="WORLD_SIZE=3"):
        drop_in.all_gather_object(objects, mine)
    assert_identical([objects, drop_in.all_gather(mine), drop_in.reduce_dict(mine)], [[mine], [mine], mine])
    with pytest.raises(dictcomm.InvalidArgumentError, match="register"):
        drop_in.all_gather(object())


SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=4)
NUMBERS = arrays.arrays(st.sampled_from(["?", "u1", "i4", "i8", "f2", "f4", "f8", "c8"]), SHAPES)
HASHABLE = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
LEAVES = st.one_of(
    HASHABLE,
    st.floats(),
    st.sets(HASHABLE),
    NUMBERS,
    NUMBERS.map(np.transpose),
    NUMBERS.map(torch.tensor),
    arrays.arrays("f4", SHAPES).map(lambda array: torch.tensor(array).bfloat16().requires_grad_()),
    st.sampled_from(["i2", "f4", "M8[s]"]).map(np.dtype).flatmap(arrays.from_dtype),
    arrays.arrays("U3", SHAPES),
)
KEYS = st.text() | st.integers() | st.integers(0, 9).map(np.int64)
OBJECTS = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner), max_leaves=12
)


# Every rank draws the same examples. Shrinking would put the ranks out of step.
@settings(
    max_examples=200, derandomize=True, phases=[Phase.generate], deadline=None, suppress_health_check=list(HealthCheck)
)
@given(objects=st.tuples(OBJECTS, OBJECTS, OBJECTS), root=st.sampled_from([0, 2]), in_group=st.booleans())
def test_random_objects_arrive_as_with_torch(rank, ends, objects, root, in_group):
    if in_group and rank == 1:
        return
    group, size = (ends, 2) if in_group else (None, 3)
    results = []
    for module in (drop_in, dist):
        everyone, gathered, shared = [None] * size, [None] * size if rank == root else None, [objects[rank], rank]
        module.all_gather_object(everyone, objects[rank], group=group)
        module.gather_object(objects[rank], gathered, dst=root, group=group)
        module.broadcast_object_list(shared, src=root, group=group)
        results.append([everyone, gathered, shared])
    assert_identical(*results)


def test_roots_may_be_counted_in_the_group_and_outsiders_are_warned(rank, ends):
    shared = [rank]
    with pytest.warns(match="not in the group") if rank == 1 else contextlib.nullcontext():
        drop_in.broadcast_object_list(shared, group=ends, group_src=1)
    assert shared == [1 if rank == 1 else 2]


def test_one_ranks_bad_list_is_an_error_on_all(rank):
    comm = drop_in.communicator()
    with all_fail(comm, dictcomm.InvalidArgumentError, [2], "test_drop_ins.py:", "[None] * 3"):
        drop_in.all_gather_object([None] * (2 if rank == 2 else 3), 1)
    with all_fail(comm, dictcomm.InvalidArgumentError, [1], "object_gather_list must be a list"):
        drop_in.gather_object(1, dst=1)
    with all_fail(comm, dictcomm.CallMismatchError, [2], "a list of 1", "a list of 2"):
        drop_in.broadcast_object_list([None] * (2 if rank == 2 else 1))
    with all_fail(comm, dictcomm.CallMismatchError, [2], "object_list must be a list"):
        drop_in.broadcast_object_list(None if rank == 2 else [None])


@pytest.mark.parametrize(
    "call",
    [
        lambda label: drop_in.reduce_dict({"loss": torch.tensor(1.0)}, label=label),
        lambda label: drop_in.all_gather(1, label=label),
        lambda label: drop_in.all_gather_object([None] * 3, 1, label=label),
        lambda label: drop_in.gather_object(1, [None] * 3 if dist.get_rank() == 0 else None, label=label),
        lambda label: drop_in.broadcast_object_list([1], label=label),
    ],
)
def test_a_label_shows_that_a_rank_has_skipped_a_step(rank, call):
    call("step/4")
    with all_fail(drop_in.communicator(), dictcomm.CallMismatchError, [1], '"0', '"1', "test_drop_ins.py:"):
        call(1 if rank == 1 else 0)


@pytest.mark.parametrize("others_have_stepped", [True, False])
def test_the_recipe_in_the_docs_leaves_optimizers_equal(rank, others_have_stepped):
    def trainer(rank):
        torch.manual_seed(rank)
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1 / (rank + 1), betas=(0.9 - rank / 10, 0.99))
        for _ in range(rank + 1 if others_have_stepped or rank == 0 else 0):
            step(model, optimizer)
        return model, optimizer

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()

    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    (recipe,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "optimizer" in block)
    (model, optimizer), expected = trainer(rank), trainer(0)
    exec(recipe, {"dictcomm": dictcomm, "model": model, "optimizer": optimizer})
    assert optimizer.param_groups[0]["lr"] == 0.1
    for pair in ((model, optimizer), expected):
        step(*pair)
    assert_identical([model.state_dict(), optimizer.state_dict()], [each.state_dict() for each in expected])


def test_closing_makes_the_next_call_connect_anew(rank):
    drop_in.communicator().abort("a test")
    drop_in.communicator().close()
    assert drop_in.all_gather(rank) == [0, 1, 2]


@pytest.mark.parametrize("average", [True, False])
def test_reduce_dict_matches_the_stacked_helper(rank, average):
    losses = {
        key: torch.tensor(3.0 * rank + len(key), requires_grad=True) * 1
        for key in ("giou", "ce", "box")[:: rank % 2 * 2 - 1]
    }
    stacked = torch.stack([losses[key].detach() for key in sorted(losses)])
    dist.all_reduce(stacked)
    expected = dict(zip(sorted(losses), stacked / 3 if average else stacked, strict=True))
    assert_identical(drop_in.reduce_dict(losses, average), expected)
    assert_identical(drop_in.reduce_dict(losses, avg=average), expected)


def test_reduce_dict_counts_a_missing_key_as_zero(rank):
    losses = [{"dn": torch.tensor(6.0), "box": torch.tensor(2.0), "lr": 0.75}, {"box": torch.tensor(4.0)}, {}][rank]
    expected = {"box": torch.tensor(2.0), "dn": torch.tensor(2.0), "lr": torch.tensor(0.25, dtype=torch.float64)}
    assert_identical(drop_in.reduce_dict(losses), expected)
    assert drop_in.reduce_dict(losses, missing="skip") == {"box": 3, "dn": 6, "lr": 0.75}
    with pytest.raises(dictcomm.MissingKeyError):
        drop_in.reduce_dict(losses, missing="error")


def evaluator(images):
    """Has evaluated these images of a seeded data set, whose detections are its boxes, jittered."""
    random = np.random.default_rng(0)
    boxes = [
        {
            "id": index + 1,
            "image_id": index % 41,
            "category_id": index % 3,
            "iscrowd": 0,
            "bbox": box,
            "area": box[2] * box[3],
        }
        for index, box in enumerate(random.uniform(5, 150, (200, 4)).tolist())
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(45)],
        "categories": [{"id": category} for category in range(3)],
        "annotations": boxes,
    }
    truth.createIndex()
    found = [
        {**box, "bbox": (box["bbox"] * random.uniform(0.85, 1.15, 4)).tolist(), "score": random.random()}
        for box in boxes
    ]
    evaluation = COCOeval(truth, truth.loadRes([box for box in found if box["image_id"] in images]), "bbox")
    evaluation.params.imgIds = list(images)
    evaluation.evaluate()
    return evaluation


def scores(evaluation):
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats


def test_a_coco_evaluation_gathered_from_two_ranks_gives_the_scores_of_one(rank, ends):
    if rank == 1:
        return
    evaluation = evaluator(range(rank // 2, 45, 2))
    images = evaluation.params.imgIds
    parts = drop_in.all_gather((images, np.asarray(evaluation.evalImgs).reshape(3, -1, len(images))), group=ends)
    images, order = np.unique(np.concatenate([part[0] for part in parts]), return_index=True)
    evaluation.evalImgs = list(np.concatenate([part[1] for part in parts], axis=2)[..., order].flat)
    evaluation.params.imgIds = evaluation._paramsEval.imgIds = list(images)
    expected = scores(evaluator(range(45)))
    assert 0.1 < expected[0] < 0.9
    assert_identical(scores(evaluation), expected)
