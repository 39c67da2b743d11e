"""The models of the benchmark against transformers: published widths, and as many layers as fit 80 GB."""

from typing import Any, NamedTuple

from odc.models import PRESETS
from tools.bench.cases import VOCABULARY


class Shape(NamedTuple):
    on_gpu: dict[str, Any]
    on_cpu: str
    """The tiny model that stands in for it: a preset, or one of tools/zoo.py."""
    attentions: tuple[str, ...] = ("sdpa", "varlen")
    """The peer's back ends that give the right result, with the best for samples of equal lengths first."""
    on_slices: dict[str, Any] | None = None
    """The changes that halve its widths, for the benchmark of training."""
    rehearses: bool = False
    """Whether one layer has all its kernels, and is so small that all sides can run it at once."""
    peer_tokens: int | None = None
    """The peer's microbatches, where larger ones would make it checkpoint, which costs more."""


DEFAULT_SHAPE = "qwen2.5-1.5b"
SHAPES = {
    DEFAULT_SHAPE: Shape(PRESETS[DEFAULT_SHAPE], "tiny", rehearses=True),
    # As many layers as fit 141 GB without recomputation.
    "qwen2.5-7b": Shape(
        PRESETS["qwen2.5-7b"] | {"num_hidden_layers": 20}, "tiny", rehearses=True, peer_tokens=8192
    ),
    "qwen3-30b-a3b": Shape(
        {
            "model_type": "qwen3_moe",
            "num_hidden_layers": 3,
            "vocab_size": 151_936,
            "hidden_size": 2048,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
        },
        "qwen3_moe",
        on_slices={
            "hidden_size": 1024,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "moe_intermediate_size": 384,
        },
    ),
    "qwen3.5-2b": Shape(
        {
            "model_type": "qwen3_5_text",
            "num_hidden_layers": 8,
            "vocab_size": 248_320,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "tie_word_embeddings": True,
        },
        "qwen3_5",
        attentions=("sdpa",),  # Packed, the peer's recurrent state would leak between samples.
        on_slices={
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "linear_num_key_heads": 8,
            "linear_num_value_heads": 8,
        },
    ),
    "gemma3-4b": Shape(
        {
            "model_type": "gemma3_text",
            "num_hidden_layers": 6,
            "vocab_size": 262_208,
            "hidden_size": 2560,
            "intermediate_size": 10_240,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "sliding_window": 1024,
        },
        "gemma3_text",
        attentions=("varlen", "sdpa"),  # SDPA takes a window as a mask, and computes all that it hides.
    ),
    "gpt-oss-20b": Shape(
        {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
        "gpt_oss",
        attentions=("varlen",),  # SDPA has no sinks.
    ),
}


REHEARSAL = {"num_hidden_layers": 1, "vocab_size": 1024}
HALVED = [name for name, shape in SHAPES.items() if shape.on_slices]
HALVED_LAYERS = 4  # Qwen3.5 repeats its kinds of layer in fours.


def config_of(name: str, **changes: Any) -> Any:
    """The transformers config of a shape, or of a tiny model that stands in for one."""
    from transformers import AutoConfig

    from tools import zoo

    if name in zoo.ARCHITECTURES:
        return zoo.make_config(name, **changes).get_text_config()
    values = SHAPES[name].on_gpu if name in SHAPES else PRESETS[name] | {"model_type": "qwen2"}
    return AutoConfig.for_model(**values | changes)


def halved(name: str, layers: int, device_type: str) -> dict[str, Any]:
    """The config's `model` section for the benchmark of training. It fits a slice at `--scale 0.5`.

    A CPU gets the tiny stand-in.
    """
    shape = SHAPES[name]
    changes = {"num_hidden_layers": layers, **(shape.on_slices or {})}
    name, changes = (shape.on_cpu, {}) if device_type == "cpu" else (name, changes)
    return {"preset": as_preset(config_of(name, vocab_size=VOCABULARY, **changes))}


def as_preset(config: Any) -> str:
    """A name under which this process's `model.preset` gives that config."""
    PRESETS["benchmark"] = config.to_dict()
    return "benchmark"
