"""Frameworks that call torch's object collectives themselves give the same results under the patch."""

import os
import pickle
import subprocess
from pathlib import Path

import pytest

from checks import TORCHRUN, graph

SAVING = {"gather_object", "scatter_object_list", "broadcast_object_list"}
# With the functions that dictcomm must have carried.
USES = {
    "checkpoint": SAVING,
    "async_checkpoint": SAVING,
    "failing_checkpoint": SAVING,
    "load_from_rank_0": {"broadcast_object_list"},
    "zero_redundancy": {"broadcast_object_list"},
    "accelerate_gathers": {"all_gather_object"},
    "accelerate_dispatch": {"broadcast_object_list"},
    "lightning_fit": {"broadcast_object_list"},
    "mean_average_precision": {"all_gather_object"},
    "mmengine_results": {"all_gather_object"},
}


def launch(use, folder, setting):
    folder.mkdir()
    command = [*TORCHRUN, "--nproc-per-node=2", Path(__file__).with_name("framework_uses.py"), use, folder]
    environment = {**os.environ, "DICTCOMM_PATCH_TORCH": setting}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200, check=False)


def outcomes(use, folder, setting):
    job = launch(use, folder, setting)
    assert job.returncode == 0, job.stderr
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


def check(use, folder, setting, carried):
    stock, patched = outcomes(use, folder / "stock", ""), outcomes(use, folder / "patched", setting)
    for (expected, no_calls), (result, calls) in zip(stock, patched, strict=True):
        assert graph(result) == graph(expected)
        assert no_calls is None
        assert calls.keys() >= carried
    print(use, patched[0][1])


@pytest.mark.parametrize("use", USES)
def test_a_use_needs_no_pickle(use, tmp_path):
    check(use, tmp_path, "strict", USES[use])


def test_mmengines_instances_need_pickle(tmp_path):
    check("mmengine_instances", tmp_path, "1", {"all_gather_object"})
    refused = launch("mmengine_instances", tmp_path / "strict", "strict")
    assert "InstanceData, which dictcomm cannot send" in refused.stderr
