"""The tensors of which every rank has its own copy: buffers, and parameters that FSDP2 does not manage.

Neither FSDP2 nor ODC keeps them equal. A program may do so itself between steps, so ODC leaves them alone,
and names those that will drift apart.
"""

import warnings
import zlib
from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from odc.comm import Group
from odc.sharding.agreement import find_difference

_MOST_NAMED = 5
_BUFFER_ADVICE = "Average or broadcast them between steps, or put their modules in eval mode."


def check_replicated(model: nn.Module, group: Group) -> None:
    """Warn of the copies that differ, or that will. Collective."""
    parameters = {name: p for name, p in model.named_parameters() if not isinstance(p, DTensor)}
    if difference := find_difference(group, _checksums("the unsharded parameter", parameters.items())):
        _warn(
            f"The ranks' models differ: {difference}. Build the model from the same seed or weights on every "
            "rank, or broadcast its unsharded parameters before the first step."
        )
    elif trainable := [name for name, parameter in parameters.items() if parameter.requires_grad]:
        _warn(
            f"No fully_shard call manages {_some(trainable)}, as happens with ignored_params or an unsharded "
            "root. Each rank gets only the gradient of its own microbatches, so the copies will drift apart. "
            "Shard them, freeze them, or all-reduce their gradients after each step."
        )
    saved = [(name, module.get_buffer(key)) for name, module, key in _saved_buffers(model)]
    if difference := find_difference(group, _checksums("the buffer", saved)):
        _warn(f"The ranks' buffers differ: {difference}. Broadcast them if that is not intended.")
    if norms := [name for name, module in model.named_modules() if _tracks_statistics(module)]:
        _warn(
            f"The BatchNorm or InstanceNorm buffers running_mean and running_var of {_some(norms)} follow "
            f"each rank's own microbatches, so they will differ between ranks. {_BUFFER_ADVICE}"
        )


class BufferWatch:
    """Notices buffers that a step writes to. It reads version counters, so it never waits for a GPU."""

    def __init__(self, model: nn.Module) -> None:
        self._buffers = [each for each in _saved_buffers(model) if not _tracks_statistics(each[1])]
        self._before: list[tuple[int, int]] = []

    def begin(self) -> None:
        self._before = self._versions()

    def warn_of_changes(self) -> None:
        """Warns at most once in an engine's life."""
        states = zip(self._buffers, self._before, self._versions(), strict=True)
        if changed := [name for (name, _, _), before, now in states if before != now]:
            self._buffers = []
            _warn(
                f"A step changed the buffers {_some(changed)}. Each rank changes its own copy, so they may "
                f"now differ between ranks. {_BUFFER_ADVICE}"
            )

    def _versions(self) -> list[tuple[int, int]]:
        tensors = [module._buffers.get(key) for _, module, key in self._buffers]
        return [(id(each), 0 if each is None or each.is_inference() else each._version) for each in tensors]


def checksum(tensor: torch.Tensor) -> str:
    """Describes a tensor by its shape, its dtype and a checksum of its bytes."""
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{list(tensor.shape)} of {tensor.dtype} with checksum {zlib.crc32(data.data):08x}"


def _checksums(kind: str, tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, str]:
    """Tensor subclasses, such as quantised weights, and sparse tensors have no plain bytes to compare."""
    return {
        f"{kind} {name}": checksum(tensor)
        for name, tensor in tensors
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not (tensor.is_meta or tensor.is_quantized)
    }


def _saved_buffers(model: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """The full name, module and key of each buffer in the state dict. The others are usually caches."""
    return [
        (f"{prefix}.{key}".lstrip("."), module, key)
        for prefix, module in model.named_modules()
        for key, _ in module.named_buffers(recurse=False)
        if key not in module._non_persistent_buffers_set
    ]


def _tracks_statistics(module: nn.Module) -> bool:
    return module.training and bool(getattr(module, "track_running_stats", False))


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
