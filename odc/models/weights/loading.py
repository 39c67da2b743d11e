"""Opening a folder of safetensors files, and the errors for one that does not fit its model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from odc.errors import UsageError
from odc.models.hf_config import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
CONSTANTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
"""Masks and tables that older releases of transformers saved beside the weights."""


@dataclass(frozen=True)
class Header:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def require_floats(self) -> None:
        if self.dtype not in _FLOAT_TYPES:
            raise UsageError(
                f"{self.file} stores {self.key} as {self.dtype}, and quantised weights cannot be "
                "trained. Set model.path to the unquantised release."
            )


def misfit(folder: Path, problem: str) -> UsageError:
    return UsageError(
        f"The weights in {folder} do not fit the model's config: {problem}. Check that "
        "config.json and the weights come from one causal language model."
    )


def broken_tie(folder: Path, head: str, embedding: str) -> UsageError:
    return UsageError(
        f"{folder} has an {head} that differs from {embedding}, though its config ties "
        "them. Set tie_word_embeddings to false in its config.json."
    )


def stored_headers(folder: Path) -> Iterator[Header]:
    for file in _weight_files(folder):
        with open_weights(file) as tensors:
            for key in tensors.keys():  # noqa: SIM118  (it is not iterable)
                view = tensors.get_slice(key)
                yield Header(file, key, tuple(view.get_shape()), view.get_dtype())


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if (index := folder / INDEX_FILE).exists():
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or any(Path(str(name)).name != name for name in files.values()):
            raise UsageError(f"{index} must have a weight_map from tensor names to files beside it.")
        return [folder / name for name in sorted(set(files.values()))]
    raise UsageError(
        f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Pickled weights (pytorch_model.bin) are "
        "never read, since they can run code: convert them with transformers' save_pretrained."
    )


@contextmanager
def open_weights(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{file} is missing or damaged ({error}). Copy or download it again.") from None


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
