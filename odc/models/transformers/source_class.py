"""The class that a model's folder was saved from, whose names its export and its adapters must have.

It is usually the class that trains. But of some vision-language models, such as Qwen3.5, transformers offers
the text model as a class of its own, in which the same parameters have other names.
"""

import inspect
from pathlib import Path
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from odc.models.lora import Site
from odc.models.names import Names
from odc.models.transformers.network import HeadTap, drop_towers, expert_stacks, model_around
from odc.models.transformers.weights import ConvertedFolder
from odc.models.weights.exporting import Tensors
from odc.models.weights.loading import Header
from odc.models.weights.shards import Shard

PREFIX = "network."
"""What the names of `Wrapped`'s parameters have before those of its network."""


class SourceClass:
    """Reads, stores and names the parameters of `network` as its source's class does.

    `values` is the config as its file has it, and `config` as transformers has read it.
    """

    def __init__(self, values: dict[str, Any], config: Any, network: Any, tap: HeadTap) -> None:
        self._values, self._network, self._whole = values, network, network
        self._adopted: ConvertedFolder | None = None
        self._moved: dict[str, str] = {}
        towers = network.towers
        if (whole := model_around(type(network), config)) is not None:
            self._whole = whole
            towers = drop_towers(whole)
            self._moved = {
                _text_model_path(network): _text_model_path(whole),
                tap.path: _path_of(whole.get_output_embeddings(), whole),
            }
        embedding = f"{_path_of(network.get_input_embeddings(), network)}.weight"
        head = {f"{tap.path}.{name}": f"{tap.path}.{name}" for name, _ in tap.named_parameters()}
        ends = {embedding: embedding} | ({f"{tap.path}.weight": embedding} if tap.tied else {}) | head
        self._tie = (self._name_of(f"{tap.path}.weight"), self._name_of(embedding)) if tap.tied else None
        self._state = self._renamed(network.state_dict())
        has_whole_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None) is not None
        has_no_causal_class = has_whole_class and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        self.names = Names(
            {PREFIX + name: [self._name_of(name)] for name, _ in network.named_parameters()},
            {self._name_of(name): PREFIX + ours for name, ours in ends.items()},
            towers,
            type(self._whole) if self._moved or has_no_causal_class else None,
        )

    def sites(self, unit_paths: list[str]) -> list[Site]:
        """Where LoRA can go in these units."""
        sites = []
        for path in unit_paths:
            unit = self._network.get_submodule(path)
            for name, layer in unit.named_modules(prefix=path):
                # Some routers subclass Linear, but return more than its output.
                if isinstance(layer, nn.Linear | Conv1D) and "Router" not in type(layer).__name__:
                    conv1d = isinstance(layer, Conv1D)
                    outputs, inputs = (layer.weight.T if conv1d else layer.weight).shape
                    sites.append(
                        Site(self._name_of(name), PREFIX + name, range(outputs), inputs, conv1d, conv1d)
                    )
            for name, stack in expert_stacks(unit, path).items():
                module = name.rpartition(".")[0]
                transposed = getattr(self._network.get_submodule(module), "is_transposed", False)
                experts, outputs, inputs = (stack.mT if transposed else stack).shape
                sites.append(
                    Site(
                        self._name_of(name),
                        PREFIX + module,
                        range(outputs),
                        inputs,
                        False,
                        transposed,
                        experts,
                    )
                )
        return sites

    def open(self, folder: Path) -> ConvertedFolder:
        """Raises UsageError unless the folder's weights fit."""
        return ConvertedFolder(folder, self._whole, self._state, self._tie, self.names.is_in_tower)

    def adopt_names(self, folder: Path) -> list[Header]:
        self._adopted = self.open(folder)
        return self._adopted.carried

    def read_into(self, shards: dict[str, Shard], folder: Path) -> None:
        self.open(folder).read_into(self._renamed(shards))

    def stored_tensors(self, tensors: Tensors) -> Tensors:
        """As the adopted folder stores them. Without one, as `save_pretrained` would."""
        if self._adopted is None:
            return revert_weight_conversion(self._whole, self._renamed(tensors))
        return self._adopted.stored_tensors(self._renamed(tensors))

    def documents(self) -> dict[str, Any]:
        """The config stays as it was written, since older releases of transformers misread newer ones'."""
        kind = type(self._whole)
        config = self._values | {"architectures": self._values.get("architectures") or [kind.__name__]}
        code = Path(inspect.getfile(kind)).parent.glob("*.py") if kind.is_custom_code() else ()
        return {"config.json": config} | {file.name: file for file in code if file.name != "__init__.py"}

    def _renamed(self, values: dict[str, Any]) -> dict[str, Any]:
        return {self._name_of(name.removeprefix(PREFIX)): value for name, value in values.items()}

    def _name_of(self, name: str) -> str:
        """The source class's name for the network's `name`."""
        for ours, theirs in self._moved.items():
            if name.startswith(f"{ours}."):
                return theirs + name.removeprefix(ours)
        return name


def _text_model_path(network: Any) -> str:
    return _path_of(network.get_input_embeddings(), network).rpartition(".")[0]


def _path_of(module: nn.Module, root: nn.Module) -> str:
    return next(path for path, each in root.named_modules() if each is module)
