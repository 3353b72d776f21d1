import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md", ROOT / "docs/python.md")
BLOCKS = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
assert BLOCKS


@pytest.mark.parametrize("index", range(len(BLOCKS)))
def test_a_block_runs_on_two_ranks(index):
    assert subprocess.check_output(["dictcomm", "run", "-n", "2", sys.executable, "-c", BLOCKS[index]], timeout=60)
