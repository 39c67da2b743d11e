"""Where a model comes from: a folder, the Hugging Face Hub or a preset."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from odc.errors import UsageError, suggest
from odc.limits import MAX_PARAMETERS, check_limit, check_model_sizes
from odc.models.base import MODELS, ORIGIN, LanguageModel, ModelFamily
from odc.models.gpt.architecture import GPT2_KEYS
from odc.models.hf_config import UNQUANTISE, read_json
from odc.models.hub import is_local, local_folder
from odc.models.lora import Lora
from odc.models.names import freeze_parameters
from odc.models.presets import PRESETS, SIZED_BY_TOKENIZER
from odc.models.weights.exporting import ADAPTER_CONFIG
from odc.models.weights.source_folder import SourceFolder

TOKENIZER_FILES = [
    "tokenizer.*",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_HUB_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model*-of-*.safetensors",
    *TOKENIZER_FILES,
    "*processor_config.json",
    "LICENSE*",
    "*.py",  # An export needs the code that its config's `auto_map` names.
    ADAPTER_CONFIG,
]


@dataclass(frozen=True)
class ModelSource:
    """A Hugging Face config, and the folder with its weights. No folder means random weights."""

    config: dict[str, Any]
    folder: Path | None
    hub_id: str | None = None

    def __post_init__(self) -> None:
        check_model_sizes(self.config)

    @classmethod
    def from_path(cls, path: str) -> Self:
        """A folder, or else a hub id, whose configs, tokenizer, code and safetensors files are downloaded."""
        folder = local_folder(path, "model.path", _HUB_FILES)
        if not (folder / "config.json").exists():
            remedy = "Name a Hugging Face model's folder."
            if (folder / ADAPTER_CONFIG).exists():
                remedy = "It is an adapter: set model.lora.path to it, and model.path to its base."
            elif any(folder.glob("*.gguf")):
                remedy = f"GGUF files cannot be trained. {UNQUANTISE}"
            raise UsageError(f"model.path={path!r} has no config.json. {remedy}")
        return cls(read_json(folder / "config.json"), folder, None if is_local(path) else path)

    @classmethod
    def from_preset(cls, name: str, vocab_size: int | None = None, **config_overrides: Any) -> Self:
        """A preset that fits a tokenizer of `vocab_size` tokens. A published shape only ever grows to it."""
        if name not in PRESETS:
            raise UsageError(f"model.preset: unknown preset {name!r}. {suggest(name, PRESETS)}")
        config = dict(PRESETS[name])
        if vocab_size is not None and (name in SIZED_BY_TOKENIZER or vocab_size > config["vocab_size"]):
            config["vocab_size"] = vocab_size
        spellings = GPT2_KEYS if config["model_type"] == "gpt2" else {}
        for key, value in config_overrides.items():
            if key not in config and key not in spellings:
                raise UsageError(
                    f"The preset {name!r} has no key {key!r}. {suggest(key, [*config, *spellings])}"
                )
            config[spellings.get(key, key)] = value
        return cls(config, None)

    def build(
        self, family: ModelFamily | None = None, lora: Lora | None = None, freeze: Sequence[str] = ()
    ) -> LanguageModel:
        """The model in fp32 on the meta device, once the folder's weights are known to fit it.

        `freeze` has shell-style patterns for the parameters that are not to train.
        """
        if lora is not None and freeze:
            raise UsageError(
                "model.freeze and model.lora are both set, but LoRA already freezes the model. Leave "
                "model.freeze out, and choose the adapted layers with model.lora.targets."
            )
        if lora is not None and lora.path is not None and self.folder is None:
            raise UsageError("model.lora.path needs the adapter's base as model.path, and not a preset.")
        if lora is not None and not lora.merge and self.folder is None:
            raise UsageError(
                "A preset's random weights are saved nowhere, so an adapter alone could not be loaded. "
                "Set model.lora.merge=true, or name a saved model with model.path."
            )
        family = family or MODELS.create("auto")
        origin = None if self.folder is None else self.hub_id or str(self.folder)
        with torch.device("meta"):
            model = family.build(self.config | {ORIGIN: origin} if origin else self.config).float()
        check_limit("The model's parameters", sum(p.numel() for p in model.parameters()), MAX_PARAMETERS)
        model.origin = origin
        if self.folder is not None:
            model.source = SourceFolder.of(self.folder, model.adopt_names(self.folder))
            if (generation := self.folder / "generation_config.json").exists():
                model.generation_config = read_json(generation)
        if lora is not None:
            model.add_lora(lora)
        if freeze:
            freeze_parameters(model, model.transformers_names(), freeze)
        return model
