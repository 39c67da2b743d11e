"""Building a transformers model without its weights, and running it up to its head."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from odc.errors import UsageError
from odc.models.base import ORIGIN
from odc.models.hf_config import refuse_quantised
from odc.models.packing import Packed
from odc.models.transformers.attention import packed_inputs


def read_config(values: dict[str, Any], trust_remote_code: bool) -> Any:
    refuse_quantised(values)
    model_type = values.get("model_type")
    if values.get("auto_map") and trust_remote_code and ORIGIN in values:
        return _tied_as_source(AutoConfig.from_pretrained(values[ORIGIN], trust_remote_code=True))
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return _tied_as_source(CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(values)))
    if values.get("auto_map"):
        raise UsageError(
            f"model_type={model_type!r} needs the Python code that comes with the model. If you have read "
            "and trust it, set model.type to {type: transformers, trust_remote_code: true}."
        )
    raise UsageError(
        f"The model's config has model_type={model_type!r}, which transformers does not know. "
        "Check it, or upgrade transformers."
    )


def _tied_as_source(config: Any) -> Any:
    """Make a text model that is built alone tie its head as the vision-language model around it does.

    That may follow the top of the config, as Qwen3.5 does, or `text_config`, as Llama 4 does.
    """
    text = config.get_text_config()
    differs = getattr(config, "tie_word_embeddings", False) != getattr(text, "tie_word_embeddings", False)
    built = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if differs and built and (whole := model_around(built, config)) is not None:
        text.tie_word_embeddings = whole.get_output_embeddings().weight is whole.get_input_embeddings().weight
    return config


def model_around(built: type, config: Any) -> Any:
    """The vision-language model on the meta device, if the source is one and `built` only its text model."""
    whole_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if whole_class is None or built.__name__ in (whole_class.__name__, *(config.architectures or ())):
        return None
    with torch.device("meta"):
        return whole_class(copy.deepcopy(config))


def build_network(config: Any, trust_remote_code: bool, attention: str | None) -> Any:
    """Parameters are on the meta device. Buffers are real, since only a constructor knows their values.

    A vision-language model is built without its towers.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.device("cpu"), torch.random.fork_rng([]), register_module_parameter_registration_hook(to_meta):
        network = _auto_class(config, trust_remote_code).from_config(
            copy.deepcopy(config),
            attn_implementation=attention,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
        )
    network.towers = drop_towers(network)
    # The grouped kernel needs rows that start on 16-byte boundaries.
    if any(each.shape[1] % 8 or each.shape[2] % 8 for each in expert_stacks(network).values()):
        network.config._experts_implementation = "eager"
    return network.eval()


def _auto_class(config: Any, trust_remote_code: bool) -> Any:
    problem = "it has no class that predicts the next token"
    if getattr(config, "is_encoder_decoder", False):
        problem = "it is an encoder-decoder model"
    elif type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or (trust_remote_code and hasattr(config, "auto_map")):
        return AutoModelForCausalLM
    elif type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    raise UsageError(
        f"transformers cannot run model_type={config.model_type!r} as a causal language model: {problem}. "
        "Set model.path to a decoder-only model."
    )


def drop_towers(network: Any) -> tuple[str, ...]:
    """Remove the encoders and projectors that text never passes through, and return their attribute names."""
    if network.config.get_text_config() is network.config:
        return ()
    embedding, towers = network.get_input_embeddings(), []
    for parent in [each for each in network.modules() if embedding in each.modules()]:
        for name, child in list(parent.named_children()):
            is_tower = isinstance(child, PreTrainedModel) or _is_projector(name, child)
            if is_tower and embedding not in child.modules():
                setattr(parent, name, None)
                towers.append(name)
    return tuple(towers)


def _is_projector(name: str, module: nn.Module) -> bool:
    """Gemma 3n's `embed_vision` and `embed_audio` also embed tokens, so its text passes through them."""
    if name in ("embed_vision", "embed_audio"):
        return not any(isinstance(each, nn.Embedding) for each in module.modules())
    return name == "multi_modal_projector"


def expert_stacks(module: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    """The parameters that hold a matrix for each routed expert."""
    named = module.named_parameters(prefix)
    return {name: each for name, each in named if each.ndim == 3 and "experts" in name.split(".")}


class HeadTap(nn.Module):
    """Stands where the head was, and keeps its input in place of making logits.

    It has no weight if that is tied to the embedding, so there is no tie for sharding or `to_empty` to break.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        head = network.get_output_embeddings()
        if type(head) is not nn.Linear:
            raise UsageError(f"{type(network).__name__} cannot be trained: its head is not one linear layer.")
        self.path = next(name for name, module in network.named_modules() if module is head)
        self.tied = head.weight is network.get_input_embeddings().weight
        self.vocab_size, self.width = head.weight.shape
        # Some models read the dtype of their head's weight.
        self.weight = torch.empty(0, device="cpu") if self.tied else head.weight
        self.bias = head.bias
        self.answer: torch.Tensor | None = None
        """What to return as logits, to see what the model makes of them."""
        self._hidden: list[torch.Tensor] = []
        network.set_submodule(self.path, self)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        self._hidden.append(hidden)
        return hidden.new_empty(1, 0, self.vocab_size) if self.answer is None else self.answer.clone()

    def packed(self, network: Any, batch: Packed) -> torch.Tensor:
        network(**packed_inputs(batch))
        return self._hidden.pop()[0]

    def one_by_one(self, network: Any, batch: Packed) -> torch.Tensor:
        outputs = []
        for input_ids in batch.input_ids.split(batch.lengths):
            network(input_ids[None], use_cache=False)
            outputs.append(self._hidden.pop()[0])
        return torch.cat(outputs)
