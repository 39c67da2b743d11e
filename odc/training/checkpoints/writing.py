"""Writing tensors with `torch.distributed.checkpoint`, each rank its own rows.

`dcp.save` has the ranks send each other pickles. So its planner and its writer are driven from here instead:
each rank writes its tensors and a JSON list of them, and rank 0 makes the index from those lists.
"""

import json
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from odc.models.weights.shards import Shard


def write_tensors(folder: Path, shards: dict[str, Shard], rank: int, frugal: bool) -> list[Path]:
    """Returns this rank's files. Together, the ranks' shards must cover each tensor once.

    PyTorch keeps host copies of all of a file's tensors until it is closed, so `frugal` gives each a file.
    """
    # A rank may hold no rows of a small tensor. A tensor that has none is still written, once.
    chunks = {
        name: [name, str(s.local.dtype).removeprefix("torch."), s.shape, s.rows.start, s.local.shape]
        for name, s in shards.items()
        if s.rows or not s.shape or not s.shape[0]
    }
    writer = _Writer(folder, single_file_per_rank=not frugal, per_thread_copy_ahead=0)
    folder.mkdir(parents=True, exist_ok=True)
    plan = dcp.SavePlan([_write_item(*chunk) for chunk in chunks.values()])  # type: ignore[arg-type]
    plan = writer.prepare_global_plan([plan] * (rank + 1))[
        rank
    ]  # A plan's place in the list names its files.
    try:
        results = writer.write_data(plan, _Planner(shards)).wait()
    except RuntimeError as error:
        raise error.__context__ or error from None  # torch.save reports a full disk as "unexpected pos".
    places = {each.index.fqn: each.storage_data for each in results}
    listing = [[chunks[name], [at.relative_path, at.offset, at.length]] for name, at in places.items()]
    _listing_of(folder, rank).write_text(json.dumps(listing))
    return sorted(folder.glob(f"__{rank}_*.distcp"))


def write_index(folder: Path, ranks: int) -> None:
    """On one rank, once all have written their tensors."""
    plans, results = [], []
    for rank in range(ranks):
        if not (file := _listing_of(folder, rank)).exists():
            raise OSError(f"rank 0 cannot see the files of rank {rank}, so output is not shared by all hosts")
        written = [
            (_write_item(*chunk), _StorageInfo(*place)) for chunk, place in json.loads(file.read_text())
        ]
        plans.append(dcp.SavePlan([item for item, _ in written]))
        results.append([WriteResult(item.index, place.length, place) for item, place in written])
        file.unlink()
    _, metadata = _Planner({}).create_global_plan(plans)
    _Writer(folder).finish(metadata, results)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would put a pickled path of this machine in the checkpoint."""


class _Planner(dcp.DefaultSavePlanner):
    """For plain tensors, so that the writing thread never touches the mesh of the training thread."""

    def __init__(self, shards: dict[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._shards[write_item.index.fqn].local


def _listing_of(folder: Path, rank: int) -> Path:
    return folder / f"__{rank}.json"


def _write_item(name: str, dtype: str, shape: list[int], first_row: int, sizes: list[int]) -> dcp.WriteItem:
    offsets = torch.Size([first_row if axis == 0 else 0 for axis in range(len(shape))])
    chunk = ChunkStorageMetadata(offsets, torch.Size(sizes))
    data = TensorWriteData(chunk, TensorProperties(getattr(torch, dtype)), torch.Size(shape))
    return dcp.WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data)
