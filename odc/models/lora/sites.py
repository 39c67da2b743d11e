"""The places where adapters can go, and which of them a list of targets names."""

from collections.abc import Sequence
from dataclasses import dataclass

from odc.errors import UsageError, suggest

_FUSED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


@dataclass(frozen=True)
class Site:
    """A linear layer or a stack of experts as transformers knows it, and where it is in our model."""

    name: str
    """Transformers' name for the layer, or for the experts' parameter."""
    module: str
    """The path of the module that computes it."""
    outputs: range
    """Which of that module's outputs: a fused projection has several sites."""
    inputs: int
    conv1d: bool
    """Whether transformers keeps its weight as (inputs, outputs) in a `Conv1D`."""
    transposed: bool
    """Whether our module keeps it as (inputs, outputs)."""
    experts: int = 0
    """How many matrices are stacked. It is 0 for a linear layer."""

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def weight(self) -> str:
        """Our name for the parameter that the adapter adds to."""
        return f"{self.module}.{self.leaf if self.experts else 'weight'}"

    @property
    def halves(self) -> list[str]:
        """The names that the experts' gate and up projections would have if they were not fused."""
        is_fused = self.experts and self.leaf == _FUSED
        return [self.name.removesuffix(_FUSED) + half for half in _HALVES] if is_fused else []

    def shapes(self, rank: int) -> dict[str, tuple[int, int]]:
        """Of the matrices `a` and `b`. As in PEFT, the experts' lie side by side in one pair."""
        columns = rank * (self.experts or 1)
        return {"a": (columns, self.inputs), "b": (len(self.outputs), columns)}


def is_named(name: str, targets: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def targeted(sites: list[Site], targets: Sequence[str] | None, rank: int) -> dict[Site, int]:
    """The sites that `targets` name, each with its rank.

    As in PEFT, fused experts that are named by both of their halves get the ranks of both.
    """
    if targets is None:
        return {site: rank for site in sites if not site.experts}
    names = [name for site in sites for name in (site.name, *site.halves)]
    for target in targets:
        if not any(is_named(name, [target]) for name in names):
            known = {name.rpartition(".")[2] for name in names}
            raise UsageError(
                f"model.lora.targets: the blocks have no linear layer {target!r}. {suggest(target, known)}"
            )
    ranks = {}
    for site in sites:
        halves = [half for half in site.halves if is_named(half, targets)]
        if is_named(site.name, targets):
            ranks[site] = rank
        elif len(halves) == 1:
            raise UsageError(
                f"model.lora.targets names {halves[0]}, but the routed experts hold gate_proj and up_proj as "
                "one matrix. Name both, or leave the experts out with model.lora.experts=false."
            )
        elif halves:
            ranks[site] = 2 * rank
    return ranks


def shortest_names(chosen: list[str], others: list[str]) -> list[str]:
    """Targets that name all of `chosen` and none of `others`, each in as few dotted words as can."""
    taken = {ending for name in others for ending in _endings(name)}
    return sorted({next((each for each in _endings(name) if each not in taken), name) for name in chosen})


def _endings(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[start:]) for start in reversed(range(len(words)))]
