"""A checkpoint as a Hugging Face folder, in one process. No import path that it names is followed."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import torch

from odc.data import Tokenizer, load_tokenizer
from odc.errors import OdcError, UsageError
from odc.models import MODELS, LanguageModel, Lora, ModelSource
from odc.models.base import ORIGIN
from odc.models.weights.shards import shards_of
from odc.registry import validate
from odc.training.checkpoints.folder import TOKENIZER
from odc.training.checkpoints.identity import fingerprint
from odc.training.checkpoints.reading import Checkpoint
from odc.training.optim import first_non_finite
from odc.training.records.files import replace_folder


def export_checkpoint(
    checkpoint: Checkpoint,
    target: Path,
    *,
    dtype: torch.dtype | None = None,
    merge: bool | None = None,
    base: str | None = None,
    trust_remote_code: bool = False,
) -> None:
    """`dtype` and `merge` are by default the run's. `base` stands for its model.path, if that has moved."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"{target} exists, and is not an empty folder. Name another, or remove it.")
    saved = checkpoint.state["model"]
    model = _build(saved, merge, base, trust_remote_code)
    _fill(model, checkpoint, base)
    dtype = dtype or _dtype(saved["dtype"])
    if name := first_non_finite(model, dtype):
        raise UsageError(
            f"{name} in {checkpoint.folder} is not finite in {dtype}. Export an earlier checkpoint."
        )
    words = checkpoint.folder / TOKENIZER
    tokenizer = load_tokenizer(str(words), "The checkpoint's tokenizer") if words.is_dir() else None
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as staging:
            partial = Path(staging, "model")
            model.export(partial, dtype)
            add_tokenizer(partial, tokenizer)
            replace_folder(partial, target)
    except OSError as error:
        raise OdcError(f"Cannot write the model to {target}: {error.strerror}.") from None


def add_tokenizer(folder: Path, tokenizer: Tokenizer | None) -> None:
    try:
        if tokenizer is not None:
            tokenizer.save(folder)
    except OdcError:
        raise
    except Exception as error:  # For a full disk, `tokenizers` raises a plain Exception.
        raise OdcError(f"Cannot write the model to {folder}: {error}") from error


def _build(saved: dict[str, Any], merge: bool | None, base: str | None, is_trusted: bool) -> LanguageModel:
    family, origin = MODELS.create(saved["type"], "model.type"), base or saved["origin"]
    if getattr(family, "trust_remote_code", False) and not is_trusted:
        raise UsageError(f"The model needs the code in {origin}. If you trust it, add --trust-remote-code.")
    model = ModelSource(saved["config"] | ({ORIGIN: origin} if origin else {}), None).build(family)
    model.origin, model.generation_config = origin, saved["generation_config"]
    if saved["lora"]:
        lora = validate(Lora, saved["lora"] | ({} if merge is None else {"merge": merge}), "model.lora")
        if not (lora.merge or saved["omitted"]):
            raise UsageError("The adapter's base exists only in this checkpoint. Add --merge.")
        model.add_lora(lora)
    elif merge is not None:
        raise UsageError("--merge and --adapter are for runs with model.lora, and this one had none.")
    return model.to_empty(device="cpu")


def _fill(model: LanguageModel, checkpoint: Checkpoint, base: str | None) -> None:
    shards, omitted = shards_of(model), checkpoint.state["model"]["omitted"]
    shapes = {name: shape for name, (shape, _) in checkpoint.state["identity"]["parameters"].items()}
    if shapes != {name: list(shard.shape) for name, shard in shards.items()}:
        raise UsageError(f"The weights of {checkpoint.folder} do not fit the model that its config builds.")
    # An adapter alone needs no frozen weight, and memory that is never touched costs nothing.
    if omitted and (model.adapters is None or model.adapters.options.merge):
        model.load(folder := _base_folder(checkpoint, base))
        for name, expected in omitted.items():
            trained = dataclasses.replace(
                shards[name], local=shards[name].local.to(_dtype(expected["dtype"]))
            )
            if fingerprint(trained) != int(expected["fingerprint"], 16):
                raise UsageError(
                    f"{folder} is not the model that was trained on: {name} differs. Name that with --base."
                )
    for name, shard in shards.items():
        if name not in omitted:
            checkpoint.read_rows(f"model/{name}", shard.rows, shard.local)


def _base_folder(checkpoint: Checkpoint, base: str | None) -> Path:
    before = checkpoint.state["model"]["folder"]
    if base is None and not Path(before).is_dir():
        raise UsageError(
            f"The frozen weights of {checkpoint.folder} were in {before}, which is gone. Name that model "
            "with --base."
        )
    folder = ModelSource.from_path(base or before).folder
    assert folder is not None
    return folder


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise UsageError(f"The checkpoint names the dtype {name!r}, which PyTorch does not have.")
    return dtype
