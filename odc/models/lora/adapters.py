"""The adapters themselves: their parameters, their arithmetic, and merging them into the weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from odc.errors import UsageError
from odc.models.lora import peft_format
from odc.models.lora.options import Lora
from odc.models.lora.saved import SavedAdapter
from odc.models.lora.sites import Site, targeted
from odc.models.names import Names
from odc.models.weights.shards import Shard


class Adapter(nn.Module):
    """The matrices A and B of one site."""

    def __init__(self, site: Site, rank: int, scale: float) -> None:
        super().__init__()
        self.site, self.rank, self.scale = site, rank, scale
        shapes = site.shapes(rank)
        self.a = nn.Parameter(torch.empty(shapes["a"], device="meta"))
        self.b = nn.Parameter(torch.empty(shapes["b"], device="meta"))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return F.linear(F.linear(inputs, self.a) * self.scale, self.b)

    def added_to_experts(self, weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """`weight` with each expert's update. PEFT orders A's rows by expert, and B's columns by rank."""
        a, b = a.unflatten(0, (-1, self.rank)), b.unflatten(1, (self.rank, -1)).permute(2, 0, 1)
        factors = (a.mT, b.mT) if self.site.transposed else (b, a)
        return torch.baddbmm(weight, *factors, alpha=self.scale)


class Adapters:
    """All of a model's adapters. Each is a child of its layer, so it is sharded with the layer's unit."""

    def __init__(
        self, model: nn.Module, sites: list[Site], names: Names, options: Lora, saved: SavedAdapter | None
    ) -> None:
        self._sites, self._names, self.enabled = sites, names, True
        self.saved = saved
        """The adapter that training continues from."""
        self.options = options = saved.options if saved else options
        reached = [site for site in sites if options.experts or not site.experts]
        self._ranks = targeted(reached, options.targets, options.rank)
        self._adapters: dict[str, Adapter] = {}
        model.requires_grad_(False)
        for site, rank in self._ranks.items():
            layer: Any = model.get_submodule(site.module)
            if not hasattr(layer, "lora"):
                layer.lora = nn.ModuleList()
                if site.experts:
                    layer.forward = partial(self._run_experts, layer)
                else:
                    layer.register_forward_hook(self._add_to_output)
            adapter = Adapter(site, rank, options.alpha / options.rank)
            self._adapters[f"{site.module}.lora.{len(layer.lora)}"] = adapter
            layer.lora.append(adapter)
        keys = peft_format.matrix_keys(list(self._ranks))
        self.stored_names = {
            f"{path}.{matrix}": key
            for path, adapter in self._adapters.items()
            for matrix, key in keys[adapter.site].items()
        }
        """PEFT's name for each parameter of the adapters."""
        self.exported = {key: name for name, key in self.stored_names.items()}
        """Our parameter for each tensor of an exported adapter."""
        if options.embeddings:
            if not self._names.embeddings:
                raise UsageError("model.lora.embeddings=true, but this model family names no embeddings.")
            for name, ours in self._names.embeddings.items():
                model.get_parameter(ours).requires_grad_(True)
                self.exported[peft_format.PREFIX + name] = ours

    @property
    def can_give_reference(self) -> bool:
        """Whether turning the adapters off gives the model that training started from."""
        return self.saved is None and not self.options.embeddings

    def initialize(self, shards: dict[str, Shard], seed: int) -> None:
        """A is normal, with the variance of PEFT's uniform draw. B is zero, so the model starts unchanged."""
        if self.saved:
            self.saved.read_into({key: shards[name] for key, name in self.exported.items()})
            return
        for path, adapter in self._adapters.items():
            shards[f"{path}.a"].draw_normal((3 * adapter.site.inputs) ** -0.5, seed, adapter.site.name)
            shards[f"{path}.b"].local.zero_()

    def parameters_on(self, weights: list[str]) -> list[str]:
        """The names of the adapters' parameters that merge into any of `weights`."""
        paths = (path for path, each in self._adapters.items() if each.site.weight in weights)
        return [f"{path}.{matrix}" for path in paths for matrix in "ab"]

    def merge(self, tensors: dict[str, torch.Tensor]) -> None:
        """Take the adapters out of `tensors`, and add each to its weight there."""
        for path, adapter in self._adapters.items():
            if f"{path}.a" not in tensors:
                continue
            site, a, b = adapter.site, tensors.pop(f"{path}.a"), tensors.pop(f"{path}.b")
            weight = tensors[site.weight]
            if site.experts:
                tensors[site.weight] = adapter.added_to_experts(weight, a, b)
            else:
                rows = (weight.T if site.transposed else weight)[site.outputs.start : site.outputs.stop]
                rows.add_(b @ a, alpha=adapter.scale)

    def peft_config(self, base: str | None) -> dict[str, Any]:
        return peft_format.config_of(self.options, self._ranks, self._sites, self._names, base)

    def _add_to_output(self, layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        if not self.enabled:
            return output
        if len(layer.lora[0].site.outputs) == output.shape[-1]:
            return output + layer.lora[0](inputs[0])
        edges = [edge for each in layer.lora for edge in (each.site.outputs.start, each.site.outputs.stop)]
        sizes = [stop - start for start, stop in zip([0, *edges], [*edges, output.shape[-1]], strict=True)]
        # The odd parts have adapters. The even ones, often empty, lie between them.
        parts = list(output.split(sizes, -1))
        parts[1::2] = (part + each(inputs[0]) for part, each in zip(parts[1::2], layer.lora, strict=True))
        return torch.cat(parts, -1)

    def _run_experts(self, experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forward: Callable[..., Any] = partial(
            _run_updated if self.enabled else type(experts).forward, experts
        )
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # Autograd would otherwise keep the updated weights of every layer, unsharded, until backward.
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _run_updated(experts: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the experts' own code on a shallow copy of the module, in which the weights have their updates."""
    updated = copy.copy(experts)
    for each in experts.lora:
        vars(updated)[each.site.leaf] = each.added_to_experts(
            getattr(experts, each.site.leaf), each.a, each.b
        )
    return type(experts).forward(updated, *args, **kwargs)
