"""Times the Python package beside torch.distributed with Gloo and mpi4py, on 2 ranks under mpirun.

Contenders take turns in blocks. A call's time is the slower rank's, and includes freeing its result. Arguments
select the rows that have all of those words.
"""

import dataclasses
import datetime
import gc
import pathlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI
from mpi4py.util import pkl5

import dictcomm
import dictcomm.torch

Call = Callable[[], Any]

WORLD = MPI.COMM_WORLD
BLOCKS = 7
BLOCK_SECONDS = 0.15


@dataclasses.dataclass
class Sample:
    index: int
    name: str
    score: float
    tags: list[str]


def plain_objects(rank: int) -> dict[str, tuple[float, Any]]:
    """Each with its mark. All lack tensors, so that pickle is at its best."""
    random = np.random.default_rng(rank)
    ids, reals = random.integers(0, 1 << 30, 2_000_000).tolist(), random.random((100_000, 5)).tolist()
    results = [
        {"image_id": ids[index], "category_id": index % 80, "bbox": row[:4], "score": row[4]}
        for index, row in enumerate(reals)
    ]
    return {
        "2 million ints": (2, ids),
        "100,000 tuples": (2, [(ids[index], row[0], f"{index}.jpg") for index, row in enumerate(reals)]),
        "100,000 COCO results": (2, results),
        "1,000 dataclasses": (
            2,
            [Sample(ids[index], f"{index}.jpg", reals[index][0], ["val"]) for index in range(1000)],
        ),
        "100,000 strings": (1, [f"a caption of image {each}" for each in ids[:100_000]]),
        "100,000 integer keys": (1, dict(zip(ids, (row[0] for row in reals), strict=False))),
        "a set of 100,000 ints": (1, set(ids[:100_000])),
        "10,000 dates and paths": (
            1,
            [(datetime.datetime.fromtimestamp(each), pathlib.Path(f"data/{each}")) for each in ids[:10_000]],
        ),
        "16 MiB of bytes": (1, random.bytes(16 << 20)),
        "one int": (1, rank),
    }


def workload(name: str, rank: int, wrap: Callable[[Any], Any]) -> dict[Any, Any]:
    """The shapes of the C++ benchmark. Values are whole numbers, so that sums are exact."""
    random = np.random.default_rng(rank)

    def array(*shape: int, dtype: str = "f4") -> Any:
        return wrap(random.integers(1, 1024, shape).astype(dtype))

    if name == "losses":
        return {f"train-losses/mean/branch_{index:02}": array() for index in range(32)}
    if name == "eval":
        return {f"val-metrics/per-class/ap_{index:02}": array(5 + 3 * rank) for index in range(16)}
    if name == "features":
        return {f"features/level_{index}": array(4096 - index - rank, 512) for index in range(8)}
    counts = enumerate(random.integers(1, 101, 2500).tolist(), 2500 * rank)
    return {image: {"labels": array(n, dtype="i8"), "boxes": array(n, 4), "scores": array(n)} for image, n in counts}


def is_equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return list(a) == list(b) and all(is_equal(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(is_equal, a, b))
    return type(a) is type(b) and bool(np.array_equal(a, b) if hasattr(a, "dtype") else a == b)


def time_calls(call: Call, count: int) -> list[float]:
    times = np.empty(count)
    WORLD.Barrier()
    for index in range(count):
        start = time.perf_counter()
        call()
        times[index] = time.perf_counter() - start
    WORLD.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
    return list(times)


def compare(row: str, mark: float | None, expected: Any, ours: Call, peers: dict[str, Call]) -> None:
    """Prints a row against the fastest of the peers."""
    if not all(word in row for word in sys.argv[1:]):
        return
    calls = {"dictcomm": ours, **peers}
    wrong = WORLD.allreduce([name for name, call in calls.items() if not is_equal(call(), expected)])
    if wrong:
        raise SystemExit(f"{row}: wrong results from {wrong}")
    counts = {name: max(1, int(BLOCK_SECONDS / min(time_calls(call, 2)))) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(BLOCKS):
        for name, call in calls.items():
            times[name] += time_calls(call, counts[name])
    medians = {name: statistics.median(each) * 1e6 for name, each in times.items()}
    peer = min(peers, key=medians.__getitem__)
    ratio = medians[peer] / medians["dictcomm"]
    verdict = "" if mark is None else f"{mark:g}, {'met' if ratio >= mark else 'missed'}"
    if WORLD.rank == 0:
        print(
            f"| {row} | {medians['dictcomm']:,.1f} | {peer} | {medians[peer]:,.1f} | {ratio:.1f} | {verdict} |",
            flush=True,
        )


def gather_with(module: Any, mine: object) -> Call:
    def call() -> list[Any]:
        objects: list[Any] = [None] * WORLD.size
        module.all_gather_object(objects, mine)
        return objects

    return call


def stacked_reduce_dict(losses: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    names = sorted(losses)
    values = torch.stack([losses[name] for name in names])
    dist.all_reduce(values)
    return dict(zip(names, values / WORLD.size, strict=True))


def add_by_key(parts: list[dict[str, Any]]) -> dict[str, Any]:
    total = dict(parts[0])
    for part in parts[1:]:
        for key, value in part.items():
            total[key] = total.get(key, 0.0) + value
    return total


def compare_gathers(name: str, torch_mark: float, mpi_mark: float | None) -> None:
    tensors = [workload(name, rank, torch.from_numpy) for rank in range(WORLD.size)]
    mine = tensors[WORLD.rank]
    peer = {"torch": gather_with(dist, mine)}
    compare(f"`all_gather_object`, `{name}`", torch_mark, tensors, gather_with(dictcomm.torch, mine), peer)

    arrays = [workload(name, rank, np.asarray) for rank in range(WORLD.size)]
    mine, comm, large = arrays[WORLD.rank], dictcomm.torch.communicator(), pkl5.Intracomm(WORLD)
    peers: dict[str, Call] = {"mpi4py": lambda: WORLD.allgather(mine), "mpi4py, pkl5": lambda: large.allgather(mine)}
    compare(f"`all_gather`, `{name}` in NumPy", mpi_mark, arrays, lambda: comm.all_gather(mine), peers)


def compare_plain_objects() -> None:
    everyones = [plain_objects(rank) for rank in range(WORLD.size)]
    gc.freeze()  # or each collection would go through all the workloads
    for name, (mark, mine) in everyones[WORLD.rank].items():
        expected, peer = [each[name][1] for each in everyones], {"torch": gather_with(dist, mine)}
        compare(f"`all_gather_object`, {name}", mark, expected, gather_with(dictcomm.torch, mine), peer)


def compare_reductions() -> None:
    tensors = [workload("losses", rank, torch.tensor) for rank in range(WORLD.size)]
    mine, means = tensors[WORLD.rank], {key: total / WORLD.size for key, total in add_by_key(tensors).items()}
    peer: dict[str, Call] = {"torch, stacked": lambda: stacked_reduce_dict(mine)}
    compare("`reduce_dict`, `losses`", 10, means, lambda: dictcomm.torch.reduce_dict(mine), peer)

    floats = [workload("losses", rank, float) for rank in range(WORLD.size)]
    mine, comm = floats[WORLD.rank], dictcomm.torch.communicator()
    peers: dict[str, Call] = {
        "mpi4py, allgather": lambda: add_by_key(WORLD.allgather(mine)),
        "mpi4py, allreduce": lambda: WORLD.allreduce(mine, op=lambda a, b: add_by_key([a, b])),
    }
    compare("`all_reduce`, `losses` in floats", 4, add_by_key(floats), lambda: comm.all_reduce(mine), peers)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{WORLD.bcast(folder)}/store", rank=WORLD.rank, world_size=WORLD.size)
        if WORLD.rank == 0:
            print(f"torch {torch.__version__}, NumPy {np.__version__}, {MPI.get_vendor()}\n")
            print("| Call | dictcomm, µs | Peer | Peer, µs | Times faster | Mark |\n|---|--:|---|--:|--:|---|")
        compare_reductions()
        compare_gathers("eval", 30, 2)
        compare_gathers("detections", 15, None)
        compare_gathers("features", 15, None)
        compare_plain_objects()
        dist.destroy_process_group()
        WORLD.Barrier()


if __name__ == "__main__":
    main()
