"""What users read: the stubs, the guide and the example."""

import os
import re
import subprocess
import sys

from cluster import ROOT, TARGET

LEDGER = """\
Statement of customer 3 for days 10 and 11, newest first:
  day 11  txn 3023  fee         0.03  SETTLED
  day 11  txn 3022  purchase  500.00  SETTLED
  day 10  txn 3021  fee         0.03  SETTLED
  day 10  txn 3020  purchase  500.00  SETTLED
50 purchases of XX0000000010
"""


def python(*arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    done = subprocess.run(command, env=environment, cwd=TARGET, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_stubs_match_the_module():
    assert "Success" in python("-m", "mypy.stubtest", "ringkv")


def test_the_guide_runs_from_top_to_bottom(lone):
    guide = (ROOT / "docs/python.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    assert blocks
    python("-c", "\n".join(blocks).replace("127.0.0.1:7400", lone.address))


def test_the_ledger_example_prints_what_the_rust_one_does(addr):
    for _ in range(2):
        assert python(ROOT / "client/python/examples/ledger.py", addr) == LEDGER
