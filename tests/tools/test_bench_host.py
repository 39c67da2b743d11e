import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="pins two ranks to cores")
@pytest.mark.slow
def test_the_command_times_every_variant(tmp_path):
    command = [sys.executable, "-m", "tools.bench_host", "--mode", "cpu", "--ranks", "2", "--layers", "1"]
    command += ["--repeats", "1", "--output", tmp_path / "out.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr

    seconds = json.loads((tmp_path / "out.json").read_text())["seconds"]
    assert {"Whole samples, daemon", "4 parts, daemon"} < seconds.keys()
    assert all(twice > 0 and once > 0 for [twice], [once] in seconds.values())
