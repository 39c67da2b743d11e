"""The entries of `optim.type`."""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import nn
from torch.distributed.tensor import DTensor

from odc.errors import UsageError
from odc.models import LanguageModel
from odc.registry import Registry
from odc.training.adamw import ShardedAdamW
from odc.training.local_shards import Groups, OnLocalShards
from odc.training.muon import Matrix, ShardedMuon, block_matrices
from odc.training.optimizer_trial import blocks_of_state, takes_dtensors

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_TRIAL_LR = 1e-2  # Large enough that the weights' rounding does not hide a difference.


class Optimizer(ABC):
    """An entry of `optim.type`: its options, and how to build the torch optimizer from them."""

    @abstractmethod
    def build(self, groups: Groups, lr: float) -> torch.optim.Optimizer:
        """`groups` hold DTensors, and each has its `weight_decay`."""

    def _build_for(self, model: LanguageModel, groups: Groups, lr: float) -> torch.optim.Optimizer:
        """For one that must know where in the model each parameter is."""
        return self.build(groups, lr)

    def first_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The step in which one that cannot work here says so."""
        optimizer.step()

    def _state_tensors(self) -> int:
        """How many tensors of a parameter's size it is known to keep, for estimating a checkpoint's size."""
        return 0


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


class _Optimizers(Registry[Optimizer]):
    """Besides a registered name, `type` may be the import path of an optimizer class."""

    def create(self, choice: Any, where: str = "", siblings: type | None = None) -> Optimizer:
        path = choice.get("type") if isinstance(choice, Mapping) else None
        if not (isinstance(path, str) and is_import_path(path)):
            return super().create(choice, where, siblings)
        imported = Imported(path, {key: value for key, value in choice.items() if key != "type"})
        # To fail now, if at all.
        imported.build([{"params": [nn.Parameter(torch.zeros(1, 1))]}], _TRIAL_LR)
        return imported

    def describe(self, entry: Optimizer) -> dict[str, Any]:
        return (
            {"type": entry.path, **entry.options} if isinstance(entry, Imported) else super().describe(entry)
        )


OPTIMIZERS: Registry[Optimizer] = _Optimizers("optimizer", Optimizer)


@OPTIMIZERS.register("adamw")
@dataclass(frozen=True)
class AdamW(Optimizer):
    """PyTorch's fused AdamW."""

    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    """At 0, a zero gradient would give a NaN weight."""

    def build(self, groups: Groups, lr: float) -> torch.optim.Optimizer:
        return ShardedAdamW(groups, lr, self.betas, self.eps, fused=True)

    def _state_tensors(self) -> int:
        return 2


@OPTIMIZERS.register("sgd")
@dataclass(frozen=True)
class Sgd(Optimizer):
    """Stochastic gradient descent."""

    momentum: Fraction = 0.0

    def build(self, groups: Groups, lr: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, lr, self.momentum)

    def _state_tensors(self) -> int:
        return int(self.momentum > 0)


@OPTIMIZERS.register("muon")
@dataclass(frozen=True)
class Muon(Optimizer):
    """Muon for the blocks' matrices, and AdamW for the other parameters."""

    momentum: Fraction = 0.95
    nesterov: bool = True
    ns_steps: Annotated[int, Field(ge=1, lt=100)] = 5
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """As in `torch.optim.Muon`. The default gives updates of AdamW's size, so that one rate serves both."""
    # The rest are for AdamW.
    adamw_lr: NonNegative | None = None
    """Its peak rate, if not `optim.lr`."""
    betas: tuple[Fraction, Fraction] = AdamW.betas
    eps: Positive = AdamW.eps

    def build(self, groups: Groups, lr: float) -> torch.optim.Optimizer:
        """Without a model to say where the blocks are, every parameter of two dimensions gets Muon."""
        parameters = (p for group in groups for p in group["params"] if p.ndim == 2)
        return self._build(groups, lr, [Matrix(p, range(p.shape[0])) for p in parameters])

    def _build_for(self, model: LanguageModel, groups: Groups, lr: float) -> torch.optim.Optimizer:
        return self._build(groups, lr, block_matrices(model))

    def _build(self, groups: Groups, lr: float, matrices: list[Matrix]) -> torch.optim.Optimizer:
        if not matrices:
            raise UsageError("optim.type=muon, but no matrix of the blocks is trained. Set it to adamw.")
        muon = {key: getattr(self, key) for key in ("momentum", "nesterov", "ns_steps", "adjust_lr_fn")}
        adamw = {"betas": self.betas, "eps": self.eps, "maximize": False, "fused": True}
        options = {
            True: muon | {"lr": lr},
            False: adamw | {"lr": lr if self.adamw_lr is None else self.adamw_lr},
        }
        taken = {matrix.parameter for matrix in matrices}
        divided = [
            group | options[is_muon] | {"params": [p for p in group["params"] if (p in taken) == is_muon]}
            for group in groups
            for is_muon in options
        ]
        return ShardedMuon([group for group in divided if group["params"]], matrices)

    def _state_tensors(self) -> int:
        return 1


@dataclass(frozen=True)
class Imported(Optimizer):
    """An optimizer class named by its import path."""

    path: str
    options: dict[str, Any]

    def build(self, groups: Groups, lr: float) -> torch.optim.Optimizer:
        """On the DTensors if it can take them, and otherwise on their local shards. Collective."""
        first, on_trial = groups[0]["params"][0], partial(self._make, lr=_TRIAL_LR)
        if not isinstance(first, DTensor) or takes_dtensors(on_trial, first):
            return self._make(groups, lr)
        with self._explaining_failure():
            blocks = blocks_of_state(on_trial, first.device)
        if blocks is None:
            raise UsageError(
                f"optim.type={self.path!r} needs whole matrices and cannot take DTensors, but each rank has "
                "only some rows. Choose an optimizer that updates each weight by itself, or optim.type=muon."
            )
        return OnLocalShards(partial(self._make, lr=lr), groups, blocks)

    def _make(self, groups: Groups, lr: float) -> torch.optim.Optimizer:
        try:
            cls = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"optim.type={self.path!r} cannot be imported: {error}.") from None
        if not (inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer)):
            raise UsageError(f"optim.type={self.path!r} is not a subclass of torch.optim.Optimizer.")
        try:
            return cls(groups, lr=lr, **self.options)  # type: ignore[call-arg]
        except Exception as error:  # Optimizers refuse with errors of every class.
            raise UsageError(f"optim.type={self.path!r} refuses its options: {error}.") from None

    def first_step(self, optimizer: torch.optim.Optimizer) -> None:
        with self._explaining_failure():
            optimizer.step()

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise UsageError(
                f"optim.type={self.path!r} failed in its first step. It must work on dense gradients, and "
                f"need no closure: {error}"
            ) from None
