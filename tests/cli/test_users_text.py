"""Markup, escape codes and dollar signs in a name are shown, not obeyed."""

import os
import subprocess
import sys

import pytest
from matplotlib.text import Text

from odc.balance.simulate.drawing import literal

NAME = "_[red]:smile:$\\nope{$\x1b[2J"
SHOWN = "_[red]:smile:$\\nope{$\\x1b[2J"
PLUGIN = f"""
from dataclasses import dataclass
from odc.balance import POLICIES

@POLICIES.register({NAME!r})
@dataclass(frozen=True)
class Odd(POLICIES.entries()["lb-mini"]):
    {NAME!r}
"""


@pytest.fixture
def odc(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)

    def run(*arguments, code=0):
        command = [sys.executable, "-m", "odc", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"})
        assert done.returncode == code, done.stderr
        assert "\x1b" not in done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_errors(odc, tmp_path):
    assert SHOWN in odc("plan", tmp_path / NAME, code=2)
    assert SHOWN in odc("plan", "aime-like", NAME, code=2)


def test_plans_tables_and_pictures(odc, tmp_path):
    lengths = tmp_path / (NAME + os.fsdecode(b"\xff"))
    lengths.write_text("5\n7\n")
    common = [lengths, "--ranks", 2, "--steps", 1, "--plugin", tmp_path / "plugin.py", "--policy", NAME]
    assert odc("plan", *common).count(SHOWN) == 2
    printed = odc("simulate", *common, "--sweep", "length", "--output", tmp_path / NAME)
    assert f"{SHOWN}/sweeps.png" in printed
    assert f"{SHOWN}, odc" in printed


def test_the_list_of_entries(odc, tmp_path):
    assert odc("list", "--plugin", tmp_path / "plugin.py").count(SHOWN) == 2


@pytest.mark.parametrize("text", ["$a$", "\\$a$", "a$", "$$"])
def test_matplotlib_draws_dollar_signs(text):
    assert Text()._preprocess_math(literal(text)) == (text, False)
