"""A checkpoint as a Hugging Face folder, in one process. No import path that it names is followed."""

import dataclasses
import tempfile
from pathlib import Path

import torch

from odc.data import load_tokenizer
from odc.errors import OdcError, UsageError
from odc.launch.terminal import warn
from odc.models import MODELS, LanguageModel, Lora, ModelSource
from odc.models.base import ORIGIN
from odc.models.weights.shards import shards_of
from odc.models.weights.source_folder import SourceFolder
from odc.registry import validate
from odc.training.checkpoints.folder import TOKENIZER
from odc.training.checkpoints.identity import fingerprint
from odc.training.checkpoints.reading import Checkpoint
from odc.training.checkpoints.tokenizer_files import add_tokenizer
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
    model = _build(checkpoint, merge, base, trust_remote_code)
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


def _build(checkpoint: Checkpoint, merge: bool | None, base: str | None, is_trusted: bool) -> LanguageModel:
    saved = checkpoint.state["model"]
    family, origin = MODELS.create(saved["type"], "model.type"), base or saved["origin"]
    if getattr(family, "trust_remote_code", False) and not is_trusted:
        raise UsageError(f"The model needs the code in {origin}. If you trust it, add --trust-remote-code.")
    model = ModelSource(saved["config"] | ({ORIGIN: origin} if origin else {}), None).build(family)
    model.origin, model.generation_config = origin, saved["generation_config"]
    if saved["lora"]:
        options = {"experts": False} | saved["lora"]  # The targets of release 0.1.0 never reached them.
        lora = validate(Lora, options | ({} if merge is None else {"merge": merge}), "model.lora")
        if not (lora.merge or saved["omitted"]):
            raise UsageError("The adapter's base exists only in this checkpoint. Add --merge.")
        model.add_lora(lora)
    elif merge is not None:
        raise UsageError("--merge and --adapter are for runs with model.lora, and this one had none.")
    return model.to_empty(device="cpu")


def _fill(model: LanguageModel, checkpoint: Checkpoint, base: str | None) -> None:
    shards, omitted = shards_of(model), checkpoint.state["model"]["omitted"]
    # Release 0.1.0 also held vision towers.
    is_in_tower = model.transformers_names().is_in_tower
    parameters = checkpoint.state["identity"]["parameters"]
    shapes = {name: shape for name, (shape, _) in parameters.items() if not is_in_tower(name)}
    if shapes != {name: list(shard.shape) for name, shard in shards.items()}:
        raise UsageError(f"The weights of {checkpoint.folder} do not fit the model that its config builds.")
    if checkpoint.state["model"]["folder"]:
        _take_source(model, checkpoint, base)
    for name, shard in shards.items():
        if name not in omitted:
            checkpoint.read_rows(f"model/{name}", shard.rows, shard.local)


def _take_source(model: LanguageModel, checkpoint: Checkpoint, base: str | None) -> None:
    """Give `model` what no checkpoint holds: its source's files, names, and frozen and carried tensors."""
    saved = checkpoint.state["model"]
    is_whole = model.adapters is None or model.adapters.options.merge
    has_more = saved["omitted"] or saved.get("carries") or model.transformers_names().towers
    try:
        folder = _base_folder(checkpoint, base)
        if is_whole:
            model.load(folder)
            _check_base(model, checkpoint, folder)
        else:  # An adapter alone needs no frozen weight, and memory that is never touched costs nothing.
            model.check(folder)
        model.source = SourceFolder.of(folder, model.adopt_names(folder) if is_whole else None)
    except UsageError as error:
        if is_whole and (has_more or base is not None):
            raise
        warn(f"{error} This export has all trained weights, but not that model's other files.")


def _check_base(model: LanguageModel, checkpoint: Checkpoint, folder: Path) -> None:
    shards, omitted = shards_of(model), checkpoint.state["model"]["omitted"]
    at_start = {name: {"fingerprint": each} for name, each in checkpoint.state["identity"]["weights"].items()}
    for name, expected in (omitted or at_start).items():
        if name not in shards:  # A tower's, from release 0.1.0.
            continue
        local = shards[name].local.to(_dtype(expected.get("dtype", "float32")))
        if fingerprint(dataclasses.replace(shards[name], local=local)) != int(expected["fingerprint"], 16):
            raise UsageError(
                f"{folder} is not the model that was trained on: {name} differs. Name that with --base."
            )


def _base_folder(checkpoint: Checkpoint, base: str | None) -> Path:
    before = checkpoint.state["model"]["folder"]
    if base is None and not Path(before).is_dir():
        raise UsageError(
            f"{checkpoint.folder} was trained from the model in {before}, which is gone. Name that model "
            "with --base."
        )
    folder = ModelSource.from_path(base or before).folder
    assert folder is not None
    return folder


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise UsageError(f"The checkpoint names the dtype {name!r}, which PyTorch does not have.")
    return dtype
