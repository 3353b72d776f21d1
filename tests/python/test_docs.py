import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md", ROOT / "docs/python.md", ROOT / "docs/python-values.md", ROOT / "docs/recovery.md")
# Each block of Python, and the output that follows it before any other block.
EXAMPLE = re.compile(r"```python\n(.*?)```(?:(?:(?!```).)*```output\n(.*?)```)?", re.DOTALL)
EXAMPLES = [example for page in PAGES for example in EXAMPLE.findall(page.read_text())]
assert EXAMPLES


@pytest.mark.parametrize("index", range(len(EXAMPLES)))
def test_on_two_ranks_a_block_prints_what_the_page_says(index, tmp_path):
    code, output = EXAMPLES[index]
    assert output, "the page must show this block's output"
    subprocess.check_call(["dictcomm", "run", "-n", "2", "--log-dir", tmp_path, sys.executable, "-c", code], timeout=60)
    assert (tmp_path / "rank-0.stdout").read_text() == output
