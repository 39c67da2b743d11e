"""Where a run starts, given what its output folder holds."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from odc.comm import Group
from odc.errors import UsageError
from odc.training.checkpoints import Checkpoint, Contents, find_newest
from odc.training.checkpoints.folder import remove_partial, set_aside
from odc.training.checkpoints.identity import as_json, check_identity, flatten
from odc.training.config.tree import Config
from odc.training.records.progress import warn

_NOT_NEWS = ("checkpoint.resume", "output")


@dataclass(frozen=True)
class Start:
    folder: Path
    done: int = 0
    """The last step that need not be taken again."""
    notes: list[str] = field(default_factory=list)


def resume(
    folder: Path, final: dict[str, Any] | None, config: Config, steps: int, contents: Contents, group: Group
) -> Start | None:
    """Restore the newest whole checkpoint. None if the run has finished. Collective.

    `final` is what the folder says of its final/. Whatever is refused leaves the folder as it was.
    """
    root, leads = folder / "checkpoints", group.rank == 0
    if final:
        check_identity(final["identity"], contents.identity, folder / "final")
        _check_steps(folder / "final", final["step"], steps)
        if final["step"] == steps:
            if leads:
                print(f"{folder} has finished its {steps} steps. Raise train.steps to go on.", flush=True)
            return None
    checkpoint, damaged = find_newest(root, group, warn if leads else lambda _: None)
    if checkpoint is not None:
        check_identity(checkpoint.state["identity"], contents.identity, f"The checkpoint {checkpoint.folder}")
        _check_steps(checkpoint.folder, checkpoint.step, steps)
        contents.restore(checkpoint)
        start = Start(folder, checkpoint.step, _notes(checkpoint, config))
    elif final == {}:
        raise UsageError(
            f"output={folder} has no checkpoint to resume, and a final/ that run.json does not describe. "
            "Name another folder, or move that away."
        )
    else:
        expected = config.checkpoint.resume or (folder / "run.json").exists()
        start = Start(folder, notes=["no whole checkpoint was found: starting afresh"] if expected else [])
    group.exchange(None)  # Every rank has read what it needs.
    if leads:
        remove_partial(root)
        for each in damaged:
            set_aside(each)
    return start


def _check_steps(saved: Path, step: int, steps: int) -> None:
    if step > steps:
        raise UsageError(
            f"{saved} is from step {step}, but this run has only {steps}. Raise train.steps or train.epochs."
        )


def _notes(checkpoint: Checkpoint, config: Config) -> list[str]:
    before, now = flatten(checkpoint.state["config"]), flatten(as_json(config.to_dict()))
    changed = [key for key in now if before.get(key, now[key]) != now[key] and key not in _NOT_NEWS]
    return [
        f"after step {checkpoint.step}, from {checkpoint.folder}",
        *(f"with {key}={json.dumps(now[key])}, which was {json.dumps(before[key])}" for key in changed),
    ]
