"""The config's `optim` section: the learning-rate schedule, and the parameters' groups."""

import inspect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from odc.errors import UsageError
from odc.models import LanguageModel
from odc.models.weights.shards import shards_of
from odc.sharding.fsdp2 import local_shard
from odc.training.local_shards import Groups
from odc.training.optimizers import NonNegative, Optimizer


@dataclass(frozen=True)
class OptimOptions:
    """The `optim:` section of a config."""

    type: Any
    """The `Optimizer`, with the section's other keys as its options."""
    lr: NonNegative = 1e-5
    weight_decay: NonNegative = 0.0
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The warm-up as a share of the run's steps."""
    min_lr: NonNegative = 0.0
    """The rate that a schedule falls towards."""
    decay_ratio: Annotated[float, Field(gt=0, le=1)] = 0.1
    """Under `wsd`, the share of the run's steps in which the rate falls."""

    def __post_init__(self) -> None:
        if self.warmup_steps and self.warmup_ratio:
            raise UsageError(
                f"optim.warmup_steps={self.warmup_steps} and optim.warmup_ratio={self.warmup_ratio} are both "
                "set. Set one of them to 0."
            )
        if self.min_lr > self.lr:
            raise UsageError(f"optim.min_lr={self.min_lr} is above optim.lr={self.lr}. Lower it.")

    def lr_at(self, step: int, steps: int) -> float:
        """The rate for `step` of `steps`, counted from 1. No step has a rate of zero."""
        return self.lr * self._share_at(step, steps)

    def lr_scheduler(self, optimizer: torch.optim.Optimizer, first: int, steps: int) -> LambdaLR:
        """For the steps from `first` on. It scales each group's own rate."""
        return LambdaLR(optimizer, lambda done: self._share_at(min(first + done, steps), steps))

    def _share_at(self, step: int, steps: int) -> float:
        warmup = self.warmup_steps or _steps_in(self.warmup_ratio, steps)
        if step <= warmup:
            return step / warmup
        stable = max(warmup, steps - _steps_in(self.decay_ratio, steps)) if self.schedule == "wsd" else warmup
        if step <= stable or self.schedule == "constant":
            return 1.0
        done = (step - 1 - stable) / (steps - stable)
        left = (1 + math.cos(math.pi * done)) / 2 if self.schedule == "cosine" else 1 - done
        lowest = self.min_lr and self.min_lr / self.lr
        return lowest + (1 - lowest) * left

    def build(
        self, parameters: Iterable[nn.Parameter], model: LanguageModel | None = None
    ) -> torch.optim.Optimizer:
        """For `parameters`, which are of `model`. A plugin that keeps its class's default rate gets `lr`."""
        entry: Optimizer = self.type
        build = entry.build if model is None else partial(entry._build_for, model)
        optimizer = build(self.groups(parameters), self.lr)
        unset = getattr(inspect.signature(type(optimizer)).parameters.get("lr"), "default", None)
        if all(isinstance(group["lr"], float) and group["lr"] == unset for group in optimizer.param_groups):
            for group in optimizer.param_groups:
                group["lr"] = self.lr
        return optimizer

    def groups(self, parameters: Iterable[nn.Parameter]) -> Groups:
        """Matrices decay; biases and norms do not."""
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        groups: Groups = [
            {"params": [p for p in trainable if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]


def _steps_in(ratio: float, steps: int) -> int:
    """Rounded up, but 0.07 of 100 is not to become 8."""
    return math.ceil(round(ratio * steps, 6))


def local_gradients(model: nn.Module) -> list[torch.Tensor]:
    """This rank's shards. No two ranks hold the same element, so their squared norms add up."""
    return [local_shard(parameter.grad) for parameter in model.parameters() if parameter.grad is not None]


@torch.no_grad()
def first_non_finite(model: nn.Module, dtype: torch.dtype) -> str | None:
    """The name of a trained parameter whose values on this rank are not all finite once cast to `dtype`."""
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    shards = {name: s.local for name, s in shards_of(model).items() if name in trained and s.local.numel()}
    extremes = [torch.stack(shard.aminmax()).to(dtype) for shard in shards.values()]
    finite = torch.stack(extremes).isfinite().all(dim=1).tolist() if extremes else []
    return next((name for name, is_finite in zip(shards, finite, strict=True) if not is_finite), None)
