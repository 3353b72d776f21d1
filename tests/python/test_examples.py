import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from checks import TORCHRUN

EXAMPLES = Path(__file__).parents[2] / "examples/python"


def output_of(*command):
    return subprocess.check_output(command, text=True, timeout=200)


def test_the_trainer_learns_and_counts_each_image_once():
    output = output_of(*TORCHRUN, "--nproc-per-node=2", EXAMPLES / "train_ddp.py")
    totals = [float(total) for total in re.findall(r"total (\S+)", output)]
    assert totals[-1] < totals[0] / 3
    right, images = map(int, re.search(r"(\d+) of (\d+) test images", output).groups())
    assert images == 397
    assert right > 320


def test_training_goes_on_alike_from_the_checkpoint(tmp_path):
    output = output_of(*TORCHRUN, "--nproc-per-node=2", EXAMPLES / "checkpoint.py", tmp_path)
    first, restored = re.findall(r"(?:going on|restored): (\[.*\])", output)
    assert first == restored
    assert "scatter_object_list" in output


def test_the_sharded_evaluation_writes_more_than_its_limit(tmp_path):
    path = tmp_path / "masks.npy"
    output = output_of("dictcomm", "run", "-n", "4", sys.executable, EXAMPLES / "evaluate_sharded.py", path)
    assert np.array_equal(np.load(path, mmap_mode="r")[:, 0, 0], 1 + np.arange(4000) % 3)
    assert f"{1334 * 64 * 64}, {1333 * 64 * 64}, {1333 * 64 * 64}]" in output
    path.unlink()


def test_the_served_weights_get_better():
    output = output_of("dictcomm", "run", "-n", "3", sys.executable, EXAMPLES / "stream_weights.py")
    steps, losses = zip(*re.findall(r"step (\d+) .* of (\S+)", output), strict=True)
    assert steps == ("50", "100", "150", "200")
    assert float(losses[-1]) < float(losses[0]) / 2
