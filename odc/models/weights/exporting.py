"""Writing a sharded model as a Hugging Face folder, a few parameters at a time."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file

from odc.errors import OdcError
from odc.models.weights.loading import INDEX_FILE, SINGLE_FILE
from odc.models.weights.shards import Shard

Tensors = dict[str, torch.Tensor]
Group = dict[str, Shard]
"""Parameters that are gathered and converted together."""

FILE_BYTES = 2**29
"""The most that a file holds, and so the writer's memory, unless one group is larger."""

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
_MESSAGE_BYTES = 4096


def export_model(
    folder: Path,
    groups: list[Group],
    convert: Callable[[Tensors], Tensors],
    dtype: torch.dtype,
    documents: dict[str, Any],
) -> None:
    """Write the converted weights, and `documents`. All ranks return, or raise, once that has ended."""
    # transformers would apply an adapter that was left beside the model.
    stale = [SINGLE_FILE, INDEX_FILE, "model-*-of-*.safetensors", ADAPTER_CONFIG, ADAPTER_FILE]
    _export(folder, _plan_files(groups, dtype), convert, documents, stale)


def export_adapter(folder: Path, shards: Group, dtype: torch.dtype, config: dict[str, Any]) -> None:
    """The same for a PEFT adapter, whose `shards` go by their stored names."""

    def convert(tensors: Tensors) -> Tensors:
        return {name: tensor.to(dtype) for name, tensor in tensors.items()}

    _export(folder, {ADAPTER_FILE: [shards]}, convert, {ADAPTER_CONFIG: config}, [])


def _export(
    folder: Path,
    files: dict[str, list[Group]],
    convert: Callable[[Tensors], Tensors],
    documents: dict[str, Any],
    stale: list[str],
) -> None:
    groups = [group for each in files.values() for group in each]
    gathered: Iterator[Any] = (
        {name: shard.gather(shard.local.dtype) for name, shard in group.items()} for group in groups
    )
    ranks = next((shard.group for group in groups for shard in group.values() if shard.group), None)
    failure = ""
    if ranks is None or ranks.rank() == 0:
        try:
            _write(folder, files, map(convert, gathered), documents, stale)
        except (OSError, SafetensorError) as error:
            failure = f"Cannot write the model to {folder}: {error}"
    # The other ranks only send. A writer that failed must still receive, or they would hang.
    for _ in gathered:
        pass
    if ranks is not None and ranks.size() > 1:
        device = next(shard.local.device for group in groups for shard in group.values() if shard.group)
        failure = _broadcast_text(failure, ranks, device)
    if failure:
        raise OdcError(failure)


def _broadcast_text(text: str, ranks: dist.ProcessGroup, device: torch.device) -> str:
    """The first rank's `text`. It travels as bytes, since `broadcast_object_list` would unpickle it."""
    data = text.encode(errors="backslashreplace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    wire = "cpu" if "gloo" in dist.get_backend_config(ranks) else device
    message = torch.tensor(list(data), dtype=torch.uint8, device=wire)
    dist.broadcast(message, group=ranks, group_src=0)
    return bytes(message.tolist()).decode(errors="replace").rstrip()


def _plan_files(groups: list[Group], dtype: torch.dtype) -> dict[str, list[Group]]:
    files: list[list[Group]] = []
    room = -1
    for group in groups:
        size = sum(math.prod(shard.shape) for shard in group.values()) * dtype.itemsize
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(group)
        room -= size
    if len(files) == 1:
        return {SINGLE_FILE: files[0]}
    return {f"model-{n:05}-of-{len(files):05}.safetensors": each for n, each in enumerate(files, 1)}


def _write(
    folder: Path,
    files: dict[str, list[Group]],
    converted: Iterator[Tensors],
    documents: dict[str, Any],
    stale: list[str],
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # An earlier export in this folder survives until the new one is whole.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary:
        staging = Path(temporary)
        for name, content in documents.items():
            if isinstance(content, Path):
                shutil.copyfile(content, staging / name)
            else:
                _write_json(staging / name, content)
        weight_map: dict[str, str] = {}
        total_size = 0
        for file, groups in files.items():
            tensors: Tensors = {}
            for _ in groups:
                # Copies, because safetensors refuses tensors that share memory.
                for name, tensor in next(converted).items():
                    tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
            save_file(tensors, staging / file, metadata={"format": "pt"})
            # safetensors makes files that only their owner can read, whatever the umask.
            shutil.copymode(staging / next(iter(documents)), staging / file)
            weight_map |= dict.fromkeys(tensors, file)
            total_size += sum(tensor.nbytes for tensor in tensors.values())
        if len(files) > 1:
            _write_json(
                staging / INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            )
        for path in [path for pattern in stale for path in folder.glob(pattern)]:
            path.unlink()
        for path in list(staging.iterdir()):
            path.replace(folder / path.name)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
