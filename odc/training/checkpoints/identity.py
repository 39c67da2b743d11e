"""What must stay the same for a run to be the same run."""

import json
from dataclasses import asdict
from typing import Any

import torch

from odc.comm import Group
from odc.errors import UsageError
from odc.models.weights.shards import Shard
from odc.training.config.tree import Config, without_passwords
from odc.training.inputs import Inputs

_FIXED = ("data.shuffle", "train.global_batch_size", "train.seed", "optim.type", "model.router_loss")
_INCIDENTAL = ("transformers_version", "_name_or_path")
_CONTENTS = {
    "data": "the training samples differ (data.path, its rows, the tokenizer or another data key)",
    "weights": "the weights in model.path differ",
    "parameters": "the model has other parameters, or trains others",
}
_BLOCK = 2**20
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def fingerprint(shard: Shard) -> int:
    """A checksum of values and their places. Those of a tensor's shards add up to the whole's, modulo 2^64.

    It is part of the format. It catches accidents, not forgeries, and is quick enough for every save.
    """
    values = shard.local.reshape(-1)
    first = shard.rows.start * (len(values) // max(len(shard.rows), 1))
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for start in range(0, len(values), _BLOCK):
        bits = values[start : start + _BLOCK].float().view(torch.int32)
        mixed = (torch.arange(len(bits), device=values.device) + (first + start + 1)) * _GOLDEN
        total += (((mixed ^ (mixed >> 32)) | 1) * bits).sum()
    return int(total) % 2**64


def fingerprints(shards: dict[str, Shard], group: Group) -> dict[str, str]:
    """Of the whole tensors, on any number of ranks. Collective."""
    # Every rank has the whole of a buffer, which must count once.
    mine = [fingerprint(s) if s.group is not None or group.rank == 0 else 0 for s in shards.values()]
    everyone = group.exchange(mine)
    return {name: f"{sum(parts) % 2**64:016x}" for name, *parts in zip(shards, *everyone, strict=True)}


def identity_of(
    config: Config, inputs: Inputs, parameters: dict[str, Any], weights: dict[str, str]
) -> dict[str, Any]:
    """`weights` has the fingerprints of what came from model.path. No path counts, so files may move."""
    values, adapters = config.to_dict(), inputs.model.adapters
    lora = asdict(adapters.options) if adapters else {}
    identity = {
        **{key: value for key, value in flatten(values).items() if key in _FIXED},
        **{
            f"objective.{key}": value
            for key, value in values["objective"].items()
            if key not in config.objective.incidental
        },
        **{f"model.lora.{key}": value for key, value in lora.items() if key != "merge"},
        "model": model_config_of(inputs),
        "parameters": parameters,
        "weights": weights,
        "data": inputs.train.fingerprint,
    }
    if inputs.sources > 1:
        identity["data.path's mixture"] = ", ".join(map(str, inputs.shares or ())) or "without weights"
    return without_passwords(as_json(identity))


def model_config_of(inputs: Inputs) -> dict[str, Any]:
    """The model's config.json, without the keys that only say where and when it was written."""
    return {key: value for key, value in inputs.source.config.items() if key not in _INCIDENTAL}


def check_identity(saved: dict[str, Any], now: dict[str, Any], what: object) -> None:
    """A key that only one side has is an option of another release, and is passed over."""
    saved = without_passwords(saved)  # Release 0.1.0 kept them.
    for key in saved.keys() & {"parameters", "weights"}:  # Release 0.1.0 also held vision towers.
        saved = saved | {key: {name: each for name, each in saved[key].items() if name in now["parameters"]}}
    changes = [_change(key, saved[key], now[key]) for key in now if saved.get(key, now[key]) != now[key]]
    if changes:
        raise UsageError(
            f"{what} is from another run: {'; '.join(changes[:3])}. Undo that to resume, or name another "
            "output."
        )


def _change(key: str, before: Any, now: Any) -> str:
    if key == "model":
        keys = [each for each in before | now if before.get(each, ...) != now.get(each, ...)]
        return f"the model's config differs in {', '.join(keys[:3])}"
    return _CONTENTS.get(key) or f"{key} was {json.dumps(before)} and is now {json.dumps(now)}"


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def as_json(value: Any) -> Any:
    """As it would come back from a file."""
    return json.loads(json.dumps(value, default=str))
