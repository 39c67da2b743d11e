"""Proving that ranks agree, with one short message each unless they do not."""

import hashlib
import json
import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from odc.comm import Group
from odc.sharding.fsdp2 import Unit

_MOST_NAMED = 3


def find_difference(group: Group, facts: Mapping[str, Any]) -> str | None:
    """Name a rank whose `facts` are not those of most ranks, and how they differ, in a clause. Collective."""
    texts = {name: _as_text(value) for name, value in facts.items()}
    digests = group.exchange(hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest())
    usual = digests.index(Counter(digests).most_common(1)[0][0])
    if not (odd := [rank for rank, digest in enumerate(digests) if digest != digests[usual]]):
        return None
    everyone = group.exchange(texts if group.rank in (usual, odd[0]) else None)
    ours, theirs = everyone[usual], everyone[odd[0]]
    differences = [
        f"{name} is {theirs.get(name, 'absent')} on rank {odd[0]} "
        f"but {ours.get(name, 'absent')} on rank {usual}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    others = f" ({len(odd)} ranks differ from rank {usual})" if len(odd) > 1 else ""
    return "; ".join(differences[:_MOST_NAMED]) + others


def versions() -> dict[str, str]:
    """Builds of one release for different devices count as equal."""
    return {
        "the version of ODC": sys.modules["odc"].__version__,  # To import it would invert the layers.
        "the version of torch": torch.__version__.partition("+")[0],
    }


def layout_of(units: list[Unit]) -> dict[str, str]:
    """Peers address each other's memory by their own layout, so any difference would corrupt it."""
    facts = {}
    for number, unit in enumerate(units):
        for place, parameter in enumerate(unit.parameters):
            sharded: Any = parameter.sharded
            facts[f"parameter {place} of unit {number}"] = (
                f"{parameter.name} (shape {list(sharded.shape)}, {sharded.dtype} computed in "
                f"{parameter.compute_dtype}, {sharded.placements}, requires_grad={sharded.requires_grad})"
            )
        facts[f"the gradient divide factor of {unit.name}"] = str(unit.divide_factor)
    return facts


def _as_text(value: Any) -> str:
    """An object's address and a set's order differ between processes, and mean nothing."""

    def plain(each: Any) -> Any:
        return sorted(map(repr, each)) if isinstance(each, set | frozenset) else repr(each)

    text = value if isinstance(value, str) else json.dumps(value, default=plain, skipkeys=True)
    return re.sub(r" at 0x[0-9a-f]+", "", text)
