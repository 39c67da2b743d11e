"""Writing tensors with `torch.distributed.checkpoint`, each rank its own rows."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from odc.models.weights.shards import Shard


def write_tensors(
    folder: Path, shards: dict[str, Shard], group: dist.ProcessGroup, frugal: bool
) -> list[Path]:
    """Collective. Returns this rank's files. Together, the ranks' shards must cover each tensor once.

    PyTorch keeps host copies of all of a file's tensors until it is closed, so `frugal` gives each a file.
    """
    writer = _Writer(folder, single_file_per_rank=not frugal, per_thread_copy_ahead=0)
    try:
        dcp.save({}, storage_writer=writer, planner=_Planner(shards), process_group=group)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"rank {rank}: {cause}") from None
    return sorted(folder.glob(f"__{group.rank()}_*.distcp"))


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would put a pickled path of this machine in the checkpoint."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save reports a full disk as "unexpected pos", and ranks do not pass the context on.
            raise error.__context__ or error from None


class _Planner(dcp.DefaultSavePlanner):
    """For plain tensors, so that the writing thread never touches the mesh of the training thread."""

    def __init__(self, shards: dict[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards

    def create_local_plan(self) -> dcp.SavePlan:
        # A rank may hold no rows of a small tensor. A tensor that has none is still written, once.
        held = {name: s for name, s in self._shards.items() if s.rows or not s.shape or not s.shape[0]}
        return dcp.SavePlan([_write_item(name, shard) for name, shard in held.items()])

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._shards[write_item.index.fqn].local


def _write_item(name: str, shard: Shard) -> dcp.WriteItem:
    offsets = torch.Size([shard.rows.start if axis == 0 else 0 for axis in range(len(shard.shape))])
    chunk = ChunkStorageMetadata(offsets, shard.local.shape)
    data = TensorWriteData(chunk, TensorProperties(shard.local.dtype), torch.Size(shard.shape))
    return dcp.WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data)
