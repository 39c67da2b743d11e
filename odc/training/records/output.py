"""The output folder: choosing it, holding it against other runs, and what it says of the run in it."""

import itertools
import json
import os
import uuid
from pathlib import Path
from typing import Any

import filelock

from odc.errors import OdcError, UsageError
from odc.launch.attempts import Job
from odc.launch.terminal import warn
from odc.training.checkpoints.final import inspect_final, keep_aside, record_of
from odc.training.records.files import replace_folder, replace_text, restore_folder
from odc.yaml_text import to_yaml

_RECORD, _LOCK = "run.json", ".lock"
_CONTENTS = ("config.yaml", "metrics.jsonl", "trace.json", "tensorboard", "checkpoints", "final", _RECORD)
_LOCK_WAIT_S = 1.0
_RESTART_LOCK_WAIT_S = 60.0  # torchrun gives the ranks of the attempt before 30 s to end.


def check_output(output: str | None, resume: bool, job: Job) -> Path:
    """The folder that a run would write to: by default, the first new one of runs/001, runs/002, ..."""
    if output is not None:
        try:
            folder = Path(output).expanduser()
        except RuntimeError:
            raise UsageError(f"output={output}: there is no such user. Your home is ~/.") from None
    elif resume:
        raise UsageError("checkpoint.resume=true needs the folder to resume in. Set output.")
    elif own := [folder for folder in Path("runs").glob("*") if _is_own(folder, job)]:
        folder = max(own, key=lambda folder: (folder / _RECORD).stat().st_mtime)
    else:
        folders = (Path("runs", f"{number:03}") for number in itertools.count(1))
        folder = next(folder for folder in folders if not os.path.lexists(folder))
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(f"output={folder}: {existing} is not a folder that you can write to.")
    if (folder / _LOCK).exists():
        _lock(folder, job).release()
    _check_unused(folder, resume, job)
    return folder


class Output:
    """The folder of a live run, which rank 0 holds until `close`."""

    def __init__(self, output: str | None, resume: bool, job: Job) -> None:
        self._job = job
        while True:
            self.folder = check_output(output, resume, job)
            try:
                # Of several runs that chose the same new number, one makes the folder.
                self.folder.mkdir(parents=True, exist_ok=bool(output) or _is_own(self.folder, job))
                break
            except FileExistsError:
                continue
            except OSError as error:
                raise UsageError(f"output={self.folder} cannot be written: {error.strerror}.") from None
        self._lock = _lock(self.folder, job)
        _check_unused(self.folder, resume, job)
        self._record = _read_record(self.folder)
        self.id = str(self._record.get("id") or uuid.uuid4().hex)
        """Names the run to experiment trackers, over all of its resumptions."""
        restore_folder(self.folder / "final")
        self.final = inspect_final(self.folder / "final", self._record.get("final"))
        """What final/ held when the run began, if it existed."""

    def begin(self, config: dict[str, Any]) -> None:
        self._write(_RECORD, json.dumps(self._record | {"job": self._job.name, "id": self.id}))
        self._write("config.yaml", to_yaml(config))

    def finish(self, model: Path, step: int, identity: dict[str, Any], is_doubtful: bool) -> None:
        """Make the folder `model` the run's final/.

        An earlier final/ is deleted only if it is known to be an earlier state of this run, and the new model
        is not doubtful. Any other is kept under a new name.
        """
        final = self.folder / "final"
        try:
            record = record_of(model, step, identity)
            if self.final and final.exists() and (is_doubtful or not self.final.is_as_recorded):
                warn(f"The earlier {final} is kept as {keep_aside(final)}.")
            replace_folder(model, final)
        except OSError as error:
            raise OdcError(f"Cannot move the model from {model} to {final}: {error.strerror}.") from None
        self._write(_RECORD, json.dumps({"job": self._job.name, "id": self.id, "final": record}))

    def close(self) -> None:
        self._lock.release()

    def _write(self, name: str, text: str) -> None:
        try:
            replace_text(self.folder / name, text)
        except OSError as error:
            raise UsageError(f"output={self.folder} cannot be written: {error.strerror}.") from None


def _check_unused(folder: Path, resume: bool, job: Job) -> None:
    used = next((name for name in _CONTENTS if os.path.lexists(folder / name)), None)
    if used and not (resume or _is_own(folder, job)):
        raise UsageError(
            f"output={folder} already holds {used}. Name another folder, remove that one, or set "
            "checkpoint.resume=true."
        )


def _is_own(folder: Path, job: Job) -> bool:
    """Whether an earlier attempt of this job wrote there. A restart may take no other used folder."""
    return job.restarted and job.name is not None and _read_record(folder).get("job") == job.name


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _lock(folder: Path, job: Job) -> filelock.BaseFileLock:
    """The kernel drops the lock however its process ends."""
    lock = filelock.FileLock(folder / _LOCK, thread_local=False)
    try:
        lock.acquire(_RESTART_LOCK_WAIT_S if job.restarted else _LOCK_WAIT_S)
    except filelock.Timeout:
        raise UsageError(
            f"output={folder} is in use by a live run. Stop that one, or name another folder."
        ) from None
    except (OSError, NotImplementedError) as error:
        warn(f"output={folder} cannot be locked ({error}). Start no second run there.")
    return lock
