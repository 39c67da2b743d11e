"""`odc train` or `odc compare` as a process: one that starts local ranks, or one that is a rank.

Imports are most of a start-up. So they come after the first line of output, and a process that only starts
ranks does so before it imports PyTorch. It leaves checking the config, the data and the model to the ranks.
"""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from odc.errors import UsageError
from odc.launch import phases
from odc.launch.agent import end_with_parent, run_ranks
from odc.launch.launchers import find_launcher, rank_and_size
from odc.launch.options import LaunchOptions, default_ranks
from odc.launch.terminal import drop_unwritable_output
from odc.registry import validate
from odc.training.compare.study import Study
from odc.training.config.text import read_arguments
from odc.yaml_text import to_yaml


def launch(arguments: Sequence[str], dry_run: bool = False, study: Study | None = None) -> int:
    """Run `odc train` with `arguments`, or with a `study` `odc compare`, and return its exit code."""
    launcher = find_launcher(os.environ)
    leads = launcher is None or rank_and_size(launcher, os.environ)[0] == 0
    with phases.announced() if leads and not dry_run else nullcontext():
        if launcher is not None:
            is_own = end_with_parent(launcher)
            phases.begin("Importing libraries")
            with _without_collecting():
                import torch

                torch.compiler.disable()  # It only imports the compiler, as any optimizer would later.
                from odc.training.rank import be_a_rank
            return be_a_rank(launcher, is_own, arguments, dry_run, study)
        values = read_arguments(arguments)
        if study:
            study.settings(values)  # A mistake in the flags is named before any rank starts.
        return _print_checked(values) if dry_run else _start_ranks(values, study)


def _print_checked(values: dict[str, Any]) -> int:
    from odc.training.config.tree import Config
    from odc.training.rank import check_run

    config = Config.from_dict(values)
    check_run(config, config.launch.ranks or default_ranks(config.train.device), show=True)
    return 0


def _start_ranks(values: dict[str, Any], study: Study | None) -> int:
    phases.begin("Starting the ranks")
    # A section that is not a mapping is left for the ranks to refuse.
    sections = {name: keys for name, keys in values.items() if isinstance(keys, Mapping)}
    options = validate(LaunchOptions, sections.get("launch", {}), "launch")
    ranks = options.ranks or default_ranks(sections.get("train", {}).get("device"))
    try:
        text = to_yaml(values)
    except TypeError as error:
        raise UsageError(f"A key in the config is not text ({error}). Put it in quotes.") from None
    phases.end()
    if study:
        code = run_ranks(text, ranks, 0, ["compare", *study.flags()])
    else:
        code = run_ranks(text, ranks, options.max_restarts)
    drop_unwritable_output()
    return code


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make a million objects that all stay, so the garbage collector is kept away from them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
