"""Low-rank adapters (arXiv 2106.09685) that compute, and are saved, as PEFT's are."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from odc.errors import UsageError, suggest
from odc.limits import MAX_FACTOR, MAX_LORA_RANK, check_limit
from odc.models.weights.shards import Shard


@dataclass(frozen=True)
class Lora:
    """Freezes the model, and adds `alpha / rank * B @ A` to the weight of each targeted layer."""

    rank: int = 16
    alpha: float = 32.0
    targets: tuple[str, ...] | None = None
    """Ends of transformers' module names, such as `q_proj`. By default, every linear layer of the blocks."""
    merge: bool = False
    """Whether `export` writes a whole model with merged weights, rather than an adapter."""

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise UsageError(f"model.lora.rank={self.rank}: it must be at least 1.")
        if not 0 < self.alpha < math.inf:
            raise UsageError(f"model.lora.alpha={self.alpha}: it must be a positive number.")
        check_limit("model.lora.rank", self.rank, MAX_LORA_RANK)
        check_limit("model.lora.alpha", self.alpha, MAX_FACTOR)
        if self.targets is not None and (isinstance(self.targets, str) or not self.targets):
            raise UsageError(
                f"model.lora.targets={self.targets!r}: list some layers, as in [q_proj, v_proj], or leave "
                "it out to adapt them all."
            )


@dataclass(frozen=True)
class Site:
    """A linear layer as transformers knows it, and where it is in our model."""

    name: str
    module: str
    """The path of the module that computes it."""
    outputs: range
    """Which of that module's outputs: a fused projection has several sites."""
    inputs: int
    conv1d: bool
    """Whether transformers keeps its weight as (inputs, outputs)."""
    transposed: bool
    """Whether our module does."""


class Adapter(nn.Module):
    def __init__(self, site: Site, options: Lora) -> None:
        super().__init__()
        self.site, self.scale = site, options.alpha / options.rank
        self.a = nn.Parameter(torch.empty(options.rank, site.inputs, device="meta"))
        self.b = nn.Parameter(torch.empty(len(site.outputs), options.rank, device="meta"))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return F.linear(F.linear(inputs, self.a) * self.scale, self.b)


class Adapters:
    """All of a model's adapters. Each is a child of its layer, so it is sharded with the layer's unit."""

    def __init__(self, model: nn.Module, sites: list[Site], options: Lora) -> None:
        self.options, self.enabled = options, True
        self._targets = sorted(set(options.targets or (site.name.rpartition(".")[2] for site in sites)))
        self._adapters: dict[str, Adapter] = {}
        model.requires_grad_(False)
        for site in _targeted(sites, self._targets):
            layer: Any = model.get_submodule(site.module)
            if not hasattr(layer, "lora"):
                layer.lora = nn.ModuleList()
                layer.register_forward_hook(self._add_to_output)
            self._adapters[f"{site.module}.lora.{len(layer.lora)}"] = adapter = Adapter(site, options)
            layer.lora.append(adapter)
        self.stored_names = {
            f"{path}.{matrix}": f"base_model.model.{adapter.site.name}.lora_{matrix.upper()}.weight"
            for path, adapter in self._adapters.items()
            for matrix in "ab"
        }
        """PEFT's name for each parameter."""

    def initialize(self, shards: dict[str, Shard], seed: int) -> None:
        """A is normal, with the variance of PEFT's uniform draw. B is zero, so the model starts unchanged."""
        for path, adapter in self._adapters.items():
            shards[f"{path}.a"].draw_normal((3 * adapter.site.inputs) ** -0.5, seed, adapter.site.name)
            shards[f"{path}.b"].local.zero_()

    def parameters_on(self, weights: list[str]) -> list[str]:
        """The names of the adapters' parameters that merge into any of `weights`."""
        paths = (path for path, each in self._adapters.items() if f"{each.site.module}.weight" in weights)
        return [f"{path}.{matrix}" for path in paths for matrix in "ab"]

    def merge(self, tensors: dict[str, torch.Tensor]) -> None:
        """Take the adapters out of `tensors`, and add each to its weight there."""
        for path, adapter in self._adapters.items():
            if f"{path}.a" in tensors:
                site = adapter.site
                weight = tensors[f"{site.module}.weight"]
                rows = (weight.T if site.transposed else weight)[site.outputs.start : site.outputs.stop]
                rows.add_(tensors.pop(f"{path}.b") @ tensors.pop(f"{path}.a"), alpha=adapter.scale)

    def peft_config(self, base: str | None) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.options.rank,
            "lora_alpha": self.options.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": self._targets,
            "fan_in_fan_out": any(each.site.conv1d for each in self._adapters.values()),
        }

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


def _targeted(sites: list[Site], targets: list[str]) -> list[Site]:
    def matches(site: Site, target: str) -> bool:
        return f".{site.name}".endswith(f".{target}")

    for target in targets:
        if not any(matches(site, target) for site in sites):
            known = {site.name.rpartition(".")[2] for site in sites}
            raise UsageError(
                f"model.lora.targets: the blocks have no linear layer {target!r}. {suggest(target, known)}"
            )
    return [site for site in sites if any(matches(site, target) for target in targets)]
