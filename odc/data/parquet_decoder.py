"""A script that decodes a Parquet file under a cap on memory, and writes its rows to standard output.

A few bytes of Parquet can stand for gigabytes: by compression, by a dictionary or by a run of equal values.
The file's metadata does not tell, and pyarrow has no limit of its own, so the operating system sets one.
The script imports nothing of ODC, so that it starts quickly. `read_parquet` runs it.
"""

import gzip
import pickle
import resource
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OUT_OF_MEMORY = 3
"""An exit code."""


def main(path: str, opener: str, memory: str, max_row_size: str) -> None:
    """Write pickles: a list of (values, size) for each batch, or at last the text of an error."""
    try:
        for batch in _batches(path, opener == "gzip", int(memory), int(max_row_size)):
            sys.stdout.buffer.write(pickle.dumps(batch))
            sys.stdout.buffer.flush()
    except MemoryError:
        sys.exit(OUT_OF_MEMORY)
    except Exception as error:  # A damaged file gives errors of Arrow, of codecs, of dates and more.
        sys.stdout.buffer.write(pickle.dumps(str(error) or type(error).__name__))


def _batches(path: str, gzipped: bool, memory: int, max_row_size: int) -> Iterator[list[tuple[Any, int]]]:
    import pyarrow.parquet

    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + memory
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (cap if hard == resource.RLIM_INFINITY else min(cap, hard), hard))
    with gzip.open(path) if gzipped else open(path, "rb") as raw:
        # Without these two options a whole row group is read at once, and that may be the whole file.
        file = pyarrow.parquet.ParquetFile(raw, pre_buffer=False, buffer_size=2**20)
        if repeated := [name for name, count in Counter(file.schema_arrow.names).items() if count > 1]:
            raise ValueError(f"the column {repeated[0]!r} appears twice. Rename one.")
        for group in range(file.num_row_groups):
            about = file.metadata.row_group(group)
            count = max(1, min(64, 2**22 * about.num_rows // max(1, about.total_byte_size)))
            for batch in file.iter_batches(count, row_groups=[group], use_threads=False):
                rows = (batch.slice(index, 1) for index in range(batch.num_rows))
                yield [_decode(row, max_row_size) for row in rows]


def _decode(row: Any, max_row_size: int) -> tuple[Any, int]:
    size = row.nbytes
    return (row.to_pylist(maps_as_pydicts="strict")[0] if size <= max_row_size else None), size


if __name__ == "__main__":
    main(*sys.argv[1:])
