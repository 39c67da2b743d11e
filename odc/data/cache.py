"""Folders that are built once, by whichever process comes first, and then shared."""

import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock

from odc.errors import UsageError

# A waiter has to outlast the tokenizing of a very large corpus. A builder that dies frees the lock.
LOCK_TIMEOUT_S = 4 * 3600.0
_HASHED_BYTES = 64 * 2**20
_MANIFEST = "manifest.json"
_BLOCK = 2**16
_SAMPLED_BLOCKS = 256

logger = logging.getLogger("odc.data")


def cached(cache_dir: str | None, name: str, key: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills, for a JSON-able `key`. It is built again if it is damaged."""
    root = _root(cache_dir)
    # This package's source is part of every key, so no upgrade or edit of a fork meets stale rows.
    source = [
        hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(Path(__file__).parent.glob("*.py"))
    ]
    digest = hashlib.sha256(json.dumps([key, source], sort_keys=True).encode()).hexdigest()
    folder = root / f"{name}-{digest[:32]}"
    if _is_whole(folder):
        return folder
    lock = folder.with_suffix(".lock")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock, timeout=LOCK_TIMEOUT_S):
            if not _is_whole(folder):
                if folder.exists():
                    logger.warning("The cache entry %s is damaged, and is being built again.", folder)
                _publish(folder, build)
    except filelock.Timeout:
        raise UsageError(
            f"Another process has held {lock} for {LOCK_TIMEOUT_S:g} s. Stop it, or change data.cache_dir."
        ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot write the cache in {root}: {error.strerror or error}. "
            "Set data.cache_dir to a writable folder with room."
        ) from None
    return folder


def file_identity(file: Path) -> list[Any]:
    """Changes when the file does. Every rank asks, so only a small file is read through."""
    status = file.stat()
    if status.st_size > _HASHED_BYTES:
        # The change time moves even when a tool puts the modification time back.
        return [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    with file.open("rb") as stream:
        return [file.name, hashlib.file_digest(stream, "sha256").hexdigest()]


def _root(cache_dir: str | None) -> Path:
    if cache_dir is not None:
        return Path(cache_dir).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "odc"


def _publish(folder: Path, build: Callable[[Path], None]) -> None:
    staging = folder.with_suffix(".partial")
    for leftover in (staging, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    staging.mkdir()
    try:
        build(staging)
        manifest = {file.name: _describe(file) for file in staging.iterdir()}
        (staging / _MANIFEST).write_text(json.dumps(manifest))
        for file in staging.iterdir():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _describe(file: Path) -> dict[str, int]:
    status = file.stat()
    return {
        "size": status.st_size,
        "changed": status.st_ctime_ns,
        "checksum": _checksum(file, sampled=False),
        "sampled_checksum": _checksum(file, sampled=True),
    }


def _is_whole(folder: Path) -> bool:
    """Cleaners of scratch space remove single files, and a crash can leave zeros in place of their bytes."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        return bool(manifest) and all(_is_intact(folder / name, about) for name, about in manifest.items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # The manifest can be damaged too.
        return False


def _is_intact(file: Path, about: dict[str, int]) -> bool:
    """Every rank asks, so a large file is read through only if something has written to it since."""
    status = file.stat()
    sampled = status.st_size > _HASHED_BYTES and status.st_ctime_ns == about["changed"]
    expected = about["sampled_checksum" if sampled else "checksum"]
    return status.st_size == about["size"] and _checksum(file, sampled) == expected


def _checksum(file: Path, sampled: bool) -> int:
    """The CRC of a file, or of evenly spaced blocks from its first to its last."""
    size, checksum = file.stat().st_size, 0
    starts: Iterable[int] = range(0, size, _BLOCK)
    if sampled and size > _SAMPLED_BLOCKS * _BLOCK:
        starts = ((size - _BLOCK) * index // (_SAMPLED_BLOCKS - 1) for index in range(_SAMPLED_BLOCKS))
    with file.open("rb") as stream:
        for start in starts:
            checksum = zlib.crc32(os.pread(stream.fileno(), _BLOCK, start), checksum)
    return checksum
