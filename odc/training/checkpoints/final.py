"""The finished model in final/: checking it against its record, and replacing it without loss."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from odc.errors import UsageError
from odc.models.hf_config import read_json
from odc.models.weights.exporting import ADAPTER_CONFIG, ADAPTER_FILE
from odc.models.weights.loading import stored_headers
from odc.training.checkpoints.folder import describe, first_mismatch


@dataclass(frozen=True)
class Final:
    """What is known of a final/ that exists."""

    step: int | None = None
    """None if run.json does not describe it."""
    identity: dict[str, Any] | None = None
    problem: str | None = None
    """How its files differ from those that were written."""

    @property
    def is_as_recorded(self) -> bool:
        return self.step is not None and self.problem is None


def record_of(folder: Path, step: int, identity: dict[str, Any]) -> dict[str, Any]:
    """What run.json says of the model in `folder`."""
    files = describe(folder, sorted(filter(Path.is_file, folder.rglob("*"))))
    return {"step": step, "identity": identity, "files": files}


def inspect_final(folder: Path, record: Any) -> Final | None:
    """None if there is no such folder. It reads every file."""
    if not folder.exists():
        return None
    match record:
        case {"step": int(step), "identity": dict(identity), "files": dict(files)}:
            try:
                return Final(step, identity, first_mismatch(folder, files))
            except (KeyError, TypeError):
                return Final()
        case {"step": int(step), "identity": dict(identity)}:
            return Final(step, identity, _unreadable_file(folder))
    return Final()


def keep_aside(folder: Path) -> Path:
    """Rename `folder` to the first free one of final.kept-1, final.kept-2, ..."""
    names = (folder.with_name(f"{folder.name}.kept-{number}") for number in itertools.count(1))
    return folder.rename(next(name for name in names if not name.exists()))


def _unreadable_file(folder: Path) -> str | None:
    """Release 0.1.0 recorded no checksums, so its models can only be checked for files that do not open."""
    is_adapter = any((folder / name).exists() for name in (ADAPTER_CONFIG, ADAPTER_FILE))
    try:
        for document in {folder / (ADAPTER_CONFIG if is_adapter else "config.json"), *folder.glob("*.json")}:
            read_json(document)
        if is_adapter:
            safe_open(folder / ADAPTER_FILE, "pt")
        else:
            list(stored_headers(folder))
    except (UsageError, SafetensorError, OSError) as error:
        return f"a file does not open ({str(error).removesuffix('.')})"
    return None
