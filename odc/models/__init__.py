"""Causal language models over packed samples, with Hugging Face weights in and out."""

from odc.models import families  # noqa: F401  (registers them)
from odc.models.attention import Kernel
from odc.models.base import MODELS, LanguageModel, ModelFamily
from odc.models.lora import Lora
from odc.models.packing import Packed, Segments, pack
from odc.models.presets import PRESETS
from odc.models.replica import Replica
from odc.models.sampling import Rollout, Sampler
from odc.models.source import ModelSource

__all__ = [
    "MODELS",
    "PRESETS",
    "Kernel",
    "LanguageModel",
    "Lora",
    "ModelFamily",
    "ModelSource",
    "Packed",
    "Replica",
    "Rollout",
    "Sampler",
    "Segments",
    "pack",
]
