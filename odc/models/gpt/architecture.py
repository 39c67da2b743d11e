"""What a Hugging Face config says about a decoder's shape, in one vocabulary for every model type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from odc.errors import UsageError
from odc.models.capabilities import FlopCounts
from odc.models.gpt.rotary import Rotary
from odc.models.hf_config import Settings, bad_value, refuse_quantised

CLASS_NAMES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
"""The supported model types, and the transformers class of each."""

GPT2_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
"""GPT-2's own spelling of the usual keys."""

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    vocab_size: int
    layers: int
    width: int
    heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    activation: Callable[[torch.Tensor], torch.Tensor]
    gated: bool
    rms_norm: bool
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied: bool
    attention_scales: tuple[float, ...]
    """What each layer multiplies its attention scores by."""
    init_std: float
    residual_init_std: float
    """For the projections that write to the residual stream."""
    qk_norm: bool = False
    rotary: Rotary | None = None
    learned_positions: int | None = None
    padding_id: int | None = None
    """The token whose input embedding transformers leaves without a gradient."""

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "Architecture":
        """Raises UsageError, by name, for whatever would not compute what transformers does."""
        model_type = Settings(config).choice("model_type", CLASS_NAMES)
        refuse_quantised(config)
        return _gpt2(config) if model_type == "gpt2" else _llama_like(model_type, config)

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.head_size
        return self.heads * self.head_size, keys, keys

    @property
    def flops(self) -> FlopCounts:
        """The matrix products of causal attention, the projections and the head."""
        queries = self.qkv_sizes[0]
        block_rows = sum(self.qkv_sizes) + queries + (3 if self.gated else 2) * self.mlp_width
        weights = self.width * (self.layers * block_rows + self.vocab_size)
        return FlopCounts(per_token=6.0 * weights, per_token_squared=6.0 * self.layers * queries)


def _gpt2(config: Mapping[str, Any]) -> Architecture:
    # transformers reads the usual spelling too, for all but the MLP's width.
    usual = {own: config[key] for key, own in GPT2_KEYS.items() if key in config and own != "n_inner"}
    settings = Settings({**config, **usual})
    if settings.flag("add_cross_attention"):
        raise bad_value("add_cross_attention", True, "false, since there is no encoder")
    layers, width, heads = settings.count("n_layer"), settings.count("n_embd"), settings.count("n_head")
    if width % heads:
        raise bad_value("n_embd", width, f"a multiple of n_head={heads}")
    scale = (width // heads) ** -0.5 if settings.flag("scale_attn_weights", True) else 1.0
    by_depth = settings.flag("scale_attn_by_inverse_layer_idx")
    init_std = settings.number("initializer_range", 0.02)
    return Architecture(
        model_type="gpt2",
        vocab_size=settings.count("vocab_size"),
        layers=layers,
        width=width,
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        mlp_width=settings.count("n_inner", 4 * width),
        activation=_ACTIVATIONS[settings.choice("activation_function", _ACTIVATIONS, "gelu_new")],
        gated=False,
        rms_norm=False,
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        tied=settings.flag("tie_word_embeddings", True),
        attention_scales=tuple(scale / (layer + 1) if by_depth else scale for layer in range(layers)),
        init_std=init_std,
        residual_init_std=init_std / (2 * layers) ** 0.5,
        learned_positions=settings.count("n_positions", 1024),
    )


def _llama_like(model_type: str, config: Mapping[str, Any]) -> Architecture:
    settings = Settings(config)
    layers, width = settings.count("num_hidden_layers"), settings.count("hidden_size")
    heads = settings.count("num_attention_heads")
    key_heads = settings.count("num_key_value_heads", heads)
    if heads % key_heads:
        raise bad_value("num_key_value_heads", key_heads, f"a divisor of num_attention_heads={heads}")
    if model_type == "llama" and width % heads:
        raise bad_value("hidden_size", width, f"a multiple of num_attention_heads={heads}")
    if model_type != "llama":
        _refuse_sliding_windows(config, layers)
    vocab_size, padding_id = settings.count("vocab_size"), config.get("pad_token_id")
    if padding_id is not None and padding_id not in range(-vocab_size, vocab_size):
        raise bad_value("pad_token_id", padding_id, f"a token id below vocab_size={vocab_size}")
    head_size = settings.count("head_dim", 128 if model_type == "qwen3" else width // heads)
    attention_bias = model_type != "qwen2" and settings.flag("attention_bias")
    init_std = settings.number("initializer_range", 0.02)
    return Architecture(
        model_type=model_type,
        vocab_size=vocab_size,
        layers=layers,
        width=width,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        mlp_width=settings.count("intermediate_size"),
        activation=_ACTIVATIONS[settings.choice("hidden_act", _ACTIVATIONS, "silu")],
        gated=True,
        rms_norm=True,
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        qkv_bias=attention_bias or model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=model_type == "llama" and settings.flag("mlp_bias"),
        tied=settings.flag("tie_word_embeddings"),
        attention_scales=(head_size**-0.5,) * layers,
        init_std=init_std,
        residual_init_std=init_std,
        qk_norm=model_type == "qwen3",
        rotary=Rotary(config, head_size),
        padding_id=padding_id,
    )


def _refuse_sliding_windows(config: Mapping[str, Any], layers: int) -> None:
    if kinds := config.get("layer_types"):
        if other := [kind for kind in kinds if kind != "full_attention"]:
            raise UsageError(
                f"The model has {other[0]} layers (layer_types); only full_attention is supported."
            )
        return
    windowed = config.get("use_sliding_window") and config.get("sliding_window", 4096) is not None
    if windowed and (config.get("max_window_layers", 28) or 0) < layers:
        raise UsageError(
            "The model has sliding-window layers (use_sliding_window); only full attention is supported."
        )
