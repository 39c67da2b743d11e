"""Causal language models over packed samples, with Hugging Face weights in and out."""

from odc.kernels.attention import Kernel
from odc.kernels.head import Head
from odc.kernels.layout import Segments
from odc.models import families  # noqa: F401  (registers them)
from odc.models.base import MODELS, LanguageModel, ModelFamily
from odc.models.capabilities import Capabilities, FlopCounts
from odc.models.lora import Lora, Site
from odc.models.packing import Packed, pack
from odc.models.presets import PRESETS
from odc.models.replica import Replica
from odc.models.sampling import Rollout, Sampler
from odc.models.source import ModelSource
from odc.models.weights.shards import Shard

__all__ = [
    "MODELS",
    "PRESETS",
    "Capabilities",
    "FlopCounts",
    "Head",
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
    "Shard",
    "Site",
    "pack",
]
