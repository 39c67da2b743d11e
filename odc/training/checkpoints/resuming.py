"""Where a run starts, given what its output folder holds."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from odc.comm import Group
from odc.errors import UsageError
from odc.launch import phases
from odc.launch.terminal import say, warn
from odc.training.checkpoints import Checkpoint, Contents, find_newest
from odc.training.checkpoints.final import Final
from odc.training.checkpoints.folder import STATE, newest_first, remove_partial, set_aside
from odc.training.checkpoints.identity import as_json, check_identity, flatten
from odc.training.config.tree import Config, without_passwords

_NOT_NEWS = ("checkpoint.resume", "output")


@dataclass(frozen=True)
class Start:
    folder: Path
    done: int
    """The last step that need not be taken again."""
    saves: int
    """How many checkpoints are due. If any is, one follows the last step, so that the run can be extended."""
    notes: list[str]


def as_resumed(config: Config) -> Config:
    """With `model.lora.experts=auto` turned off if the output's run has it off, as all of 0.1.0 do."""
    lora = config.model.lora
    if lora is None or lora.experts != "auto" or config.output is None:
        return config
    for folder in newest_first(Path(config.output, "checkpoints")):
        with suppress(OSError, ValueError, LookupError, TypeError):  # `resume` names what is damaged.
            if json.loads((folder / STATE).read_bytes())["identity"].get("model.lora.experts"):
                break
            return replace(config, model=replace(config.model, lora=replace(lora, experts=False)))
    return config


def resume(
    folder: Path, final: Final | None, config: Config, steps: int, contents: Contents, group: Group
) -> Start | None:
    """Restore the newest whole checkpoint. None if the run has finished. Collective.

    `final` is what rank 0 has found in final/. Whatever is refused leaves the folder as it was.
    """
    root, leads = folder / "checkpoints", group.rank == 0
    found = group.exchange(final and asdict(final))[0]
    final = Final(**found) if found else None
    if final and final.step is not None and final.identity is not None:
        check_identity(final.identity, contents.identity, folder / "final")
        _check_steps(folder / "final", final.step, steps)
        if final.step == steps and final.is_as_recorded:
            if leads:
                say(f"{folder} has finished its {steps} steps. Raise train.steps to go on.")
            return None
    checkpoint, damaged = find_newest(root, group, warn if leads else lambda _: None)
    if checkpoint is not None:
        check_identity(checkpoint.state["identity"], contents.identity, f"The checkpoint {checkpoint.folder}")
        _check_steps(checkpoint.folder, checkpoint.step, steps)
        phases.begin(f"Loading the checkpoint of step {checkpoint.step}")
        contents.restore(checkpoint)
        done, notes = checkpoint.step, _notes(checkpoint, config)
    elif final:
        raise UsageError(_why_not_afresh(folder, final))
    else:
        expected = config.checkpoint.resume or (folder / "run.json").exists()
        done, notes = 0, ["no whole checkpoint was found: starting afresh"] if expected else []
    if final and final.problem:
        notes.append(f"final/ is damaged or was changed, and will be exported again: {final.problem}")
    group.exchange(None)  # Every rank has read what it needs.
    if leads:
        remove_partial(root)
        shutil.rmtree(folder / "final.partial", ignore_errors=True)
        for each in damaged:
            set_aside(each)
    return Start(folder, done, _saves(config, done, steps), notes)


def _why_not_afresh(folder: Path, final: Final) -> str:
    """Training again from step 1 would end by replacing final/."""
    start = f"output={folder} has no checkpoint to resume, and"
    if final.step is None:
        return f"{start} a final/ that run.json does not describe. Name another folder, or move that away."
    if final.problem:
        return (
            f"{start} its final/ is damaged or was changed: {final.problem}. To train it again from step 1, "
            "name another output, or move final/ away."
        )
    return (
        f"{start} its final/ is the finished model of {final.step} steps. To train that model further, set "
        f"model.path={folder / 'final'} and name another output. A run with checkpoint.every or "
        "checkpoint.resume set keeps a checkpoint, and can be extended in place."
    )


def _saves(config: Config, done: int, steps: int) -> int:
    if done == steps:
        return 0
    if every := config.checkpoint.every:
        return (steps - 1) // every - done // every + 1
    return int(config.checkpoint.resume or done > 0)


def _check_steps(saved: Path, step: int, steps: int) -> None:
    if step > steps:
        raise UsageError(
            f"{saved} is from step {step}, but this run has only {steps}. Raise train.steps or train.epochs."
        )


def _notes(checkpoint: Checkpoint, config: Config) -> list[str]:
    before, now = (
        flatten(without_passwords(as_json(each))) for each in (checkpoint.state["config"], config.to_dict())
    )
    changed = [key for key in now if before.get(key, now[key]) != now[key] and key not in _NOT_NEWS]
    return [
        f"after step {checkpoint.step}, from {checkpoint.folder}",
        *(f"with {key}={json.dumps(now[key])}, which was {json.dumps(before[key])}" for key in changed),
    ]
