"""A checkpoint as files: its name, its manifest and the checks of both."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from odc.errors import UsageError
from odc.training.records.files import sync

FORMAT = 1
MANIFEST, STATE, INDEX, TOKENIZER = "manifest.json", "state.json", ".metadata", "tokenizer"

Files = dict[str, dict[str, Any]]
"""The `bytes` and `sha256` of each file, by its path within the checkpoint."""


class Damaged(UsageError):
    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {problem}.")


def path_of(root: Path, step: int) -> Path:
    return root / f"step-{step:06}"


def partial_of(folder: Path) -> Path:
    """The name that a checkpoint has while it is being written or removed."""
    return folder.with_name(f"{folder.name}.partial")


def newest_first(root: Path) -> list[Path]:
    found = [path for path in root.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)


def describe(folder: Path, files: Iterable[Path]) -> Files:
    return {str(f.relative_to(folder)): {"bytes": f.stat().st_size, "sha256": _sha256(f)} for f in files}


def commit(folder: Path, files: Files) -> None:
    """Mark the checkpoint whole: write its manifest, then give it its name."""
    partial = partial_of(folder)
    if unseen := [name for name in files if not (partial / name).is_file()]:
        raise OSError(f"rank 0 cannot see {unseen[0]}, so output is not shared by all hosts")
    (partial / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": files}, indent=1) + "\n")
    sync(*partial.rglob("*"), partial)
    partial.rename(folder)
    sync(folder.parent)


def prune(root: Path, keep: int) -> None:
    """Remove all but the newest `keep`, and what interrupted saves have left. No save may be under way."""
    for folder in newest_first(root)[keep:]:
        folder.rename(partial_of(folder))
    remove_partial(root)


def remove_partial(root: Path) -> None:
    for partial in root.glob("step-*.partial"):
        shutil.rmtree(partial, ignore_errors=True)


def set_aside(folder: Path) -> None:
    """Keep a damaged checkpoint for its owner to look at, under a name that neither loads nor counts."""
    while (aside := folder.with_name(f"{folder.name}.damaged")).exists():
        set_aside(aside)
    folder.rename(aside)


def read_manifest(folder: Path) -> Files:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_newer = manifest["format"] > FORMAT
        entries = {} if is_newer else manifest["files"]
        files = {name: {key: entry[key] for key in ("bytes", "sha256")} for name, entry in entries.items()}
    except OSError as error:
        raise Damaged(folder, f"{MANIFEST} cannot be read ({error.strerror})") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(folder, f"{MANIFEST} is not a manifest") from None
    if is_newer:
        raise UsageError(
            f"The checkpoint {folder} has format {manifest['format']}, and this release reads formats up to "
            f"{FORMAT}. Upgrade odc-train."
        )
    if not {STATE, INDEX} <= files.keys() or any(n.startswith("/") or ".." in Path(n).parts for n in files):
        raise Damaged(folder, f"{MANIFEST} does not list a checkpoint's files")
    return files


def verify(folder: Path, files: Files, part: int = 0, parts: int = 1) -> None:
    """Check one of `parts` shares of the files against the manifest."""
    if problem := first_mismatch(folder, {name: files[name] for name in sorted(files)[part::parts]}):
        raise Damaged(folder, problem)


def first_mismatch(folder: Path, files: Files) -> str | None:
    """How one of the files differs from its description, if any does."""
    for name, expected in files.items():
        try:
            if (size := (folder / name).stat().st_size) != expected["bytes"]:
                return f"{name} has {size} bytes, not {expected['bytes']}"
            if _sha256(folder / name) != expected["sha256"]:
                return f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
