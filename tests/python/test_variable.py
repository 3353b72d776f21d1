"""DICTCOMM_PATCH_TORCH, in programs that never mention dictcomm."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
try:
    dist.all_gather_object([None], len)
except Exception as error:
    print(type(error).__name__, end=" ")
print(sys.modules["dictcomm.torch"].patched_calls() if "dictcomm" in sys.modules else "absent")
"""


def run(value, first=""):
    environment = {key: each for key, each in {**os.environ, "DICTCOMM_PATCH_TORCH": value}.items() if each is not None}
    command = [sys.executable, "-c", first + PROGRAM]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100, check=False)


@pytest.mark.parametrize(
    ("value", "first", "output"),
    [
        (None, "", "absent"),
        ("0", "", "{}"),
        ("1", "", "{'all_gather_object': 1}"),
        (" Strict ", "", "InvalidArgumentError {'all_gather_object': 1}"),
        ("TRUE", "import dictcomm", "{'all_gather_object': 1}"),
        ("1", "import dictcomm.torch", "{'all_gather_object': 1}"),
    ],
)
def test_the_variable_decides(value, first, output):
    result = run(value, first)
    lines = [line for line in result.stdout.splitlines() if not line.startswith("[Gloo]")]  # torch 2.10 greets
    assert lines == [output], result.stderr


def test_another_value_is_named():
    result = run("stirct")
    assert result.returncode != 0
    assert "DICTCOMM_PATCH_TORCH is 'stirct'; it must be 1, strict or 0" in result.stderr
