"""Streams Parquet, from a process of its own whose memory is capped."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from odc.data import parquet_decoder
from odc.data.rows import MAX_ROW_SIZE, TOO_LARGE, Row, RowError, check_depth
from odc.errors import UsageError

DECODER_MEMORY = 640 * 2**20
DECODER_MEMORY_PER_BYTE = 12
"""One page may hold a thousand long samples, and is decoded whole, so a larger file gets more memory."""


def read_parquet(file: Path, gzipped: bool) -> Iterator[Row]:
    number = 1
    try:
        for cells, size in _decoded(file, gzipped):
            if size > MAX_ROW_SIZE:
                raise RowError(TOO_LARGE)
            check_depth(cells)
            values = {column: _without_nulls(cell) for column, cell in cells.items()}
            yield Row(values, f"{file}, row {number}", size)
            number += 1
    except RowError as error:
        raise UsageError(f"{file}, row {number}: {error}") from None


def _decoded(file: Path, gzipped: bool) -> Iterator[tuple[dict[str, Any], int]]:
    memory = DECODER_MEMORY + DECODER_MEMORY_PER_BYTE * file.stat().st_size
    arguments = [file, "gzip" if gzipped else "plain", memory, MAX_ROW_SIZE]
    with subprocess.Popen(
        [sys.executable, "-P", parquet_decoder.__file__, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Arrow's own allocators reserve far more address space than they use.
        env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"},
    ) as decoder:
        assert decoder.stdout is not None
        try:
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # The exit code tells why it ended.
                while isinstance(batch := pickle.load(decoder.stdout), list):
                    yield from batch
                raise UsageError(f"Cannot read {file} as Parquet: {batch}")
            code = decoder.wait()
        finally:
            decoder.kill()
    if code == parquet_decoder.OUT_OF_MEMORY:
        raise RowError(
            f"decoding the rows from here on passes the limit of {memory // 2**20:,} MiB of memory for a "
            f"file of this size. Split any row of over {MAX_ROW_SIZE:,} characters, or save the file with "
            "smaller row groups."
        )
    if code:
        raise UsageError(f"Cannot read {file} as Parquet: its decoder ended with code {code}. Is it damaged?")


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all objects in its column, which would leak into tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(each) for each in value]
    return value
