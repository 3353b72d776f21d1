import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/python/train_ddp.py"


def test_the_example_learns_and_counts_each_image_once():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = subprocess.check_output([*launcher, "--nproc-per-node=2", EXAMPLE], text=True, timeout=200)
    totals = [float(total) for total in re.findall(r"total (\S+)", output)]
    assert totals[-1] < totals[0] / 3
    right, images = map(int, re.search(r"(\d+) of (\d+) test images", output).groups())
    assert images == 397
    assert right > 320
