"""What the trainer needs of a model, and the registry of model families."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from odc.errors import UsageError
from odc.kernels.head import Head
from odc.models.capabilities import Capabilities, FlopCounts
from odc.models.hf_config import with_dtype
from odc.models.lora import Adapters, Lora, SavedAdapter, Site
from odc.models.names import Names
from odc.models.packing import Packed
from odc.models.recompute import Footprint, Fused
from odc.models.routing import Routing
from odc.models.weights.exporting import ADAPTER_CONFIG, Tensors, export_adapter, export_model
from odc.models.weights.loading import Header
from odc.models.weights.shards import Shard, shards_of
from odc.models.weights.source_folder import SourceFolder
from odc.registry import Registry

ORIGIN = "_name_or_path"
"""The key under which a family's config has the hub id or folder that it came from, as in transformers."""


class TokenLimits(NamedTuple):
    """The most tokens that a run's microbatches hold, and that a split sample has (0 if none is split)."""

    microbatch: int
    split_sample: int


class LanguageModel(nn.Module, ABC):
    """A causal language model over packed samples.

    It is built on the meta device, sharded, given memory with `to_empty`, and then filled by `load`
    or `initialize`. These and `export` work on plain parameters too.
    """

    has_fused_kernels: bool = False
    """Whether it follows `fused`, and has a `footprint`."""
    fused: Fused | None = None
    """Set it to run on fused kernels. The parameters stay as they are."""
    can_be_recorded: bool = False
    """Whether sampling may record `hidden_states` in a CUDA graph. It must copy nothing from the host."""
    splits_samples: bool = False
    """Whether training may give it parts of samples, with `Packed.attention` to join them."""
    has_routers: bool = False
    """Whether it has experts, and reports its routers' choices to `routings`."""
    routings: list[Routing] | None = None
    """While this is a list, each forward pass with gradients adds to it."""

    vocab_size: int
    max_length: int | None
    """The longest sample that the model can take, where its positions set a limit."""
    flops: FlopCounts
    activations_per_token: int
    """About how many numbers forward keeps for backward, without recomputation."""
    keys_and_values_per_token: int
    """How many numbers a layer's keys and values have, where `splits_samples` holds."""
    whole_because: str = "its family does not set `splits_samples`"
    """Why samples are not split, if they are not."""
    unpacked_because: str | None = None
    """Why samples run one at a time, if they do. Each unit then runs, and is gathered, once a sample."""
    uncached_because: str | None = None
    """Why a key-value cache is not enough to sample from it, if it is not."""
    recompute: bool = False
    """Whether blocks drop their activations in forward and compute them again in backward."""
    draws_on_device: bool = False
    """Whether `initialize` draws on a GPU that holds the weights. That is quicker, and gives other values."""
    host_group: dist.ProcessGroup | None = None
    """The mesh's ranks over gloo, through which `export` then gathers. Over NCCL, the first gather makes new
    connections and allocates for them, which can fail when all training is done and nothing is saved yet."""
    generation_config: dict[str, Any] | None = None
    """The source's `generation_config.json`, which `export` passes on."""
    origin: str | None = None
    """The source's hub id or folder, which an exported adapter names as its base."""
    source: SourceFolder | None = None
    """The source's files and tensors, of which `export` copies those that the model does not hold."""
    adapters: Adapters | None = None
    hits: list[torch.Tensor] | None = None
    """While it is a list, `forward` appends to it whether each target was the likeliest token."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            keys_and_values_per_token=self.keys_and_values_per_token if self.splits_samples else 0,
            whole_because=self.whole_because,
            vocab_size=self.vocab_size,
            max_length=self.max_length,
            flops=self.flops,
        )

    def forward(self, batch: Packed, *, temperature: float = 1.0, logits: bool = False) -> torch.Tensor:
        """The fp32 log-probability of each of `batch.targets`, from logits divided by `temperature`.

        With `logits`, every token's logits instead, to compare with another implementation.
        """
        if not 0 < temperature < math.inf:
            raise UsageError(f"temperature={temperature}: it must be a positive number.")
        if self.max_length is not None and batch.longest_sample > self.max_length:
            raise UsageError(
                f"A sample has {batch.longest_sample} tokens, but the model has learned only "
                f"{self.max_length} positions. Set data.max_length to {self.max_length} or less."
            )
        hidden, head = self.hidden_states(batch), self.output_head().at_temperature(temperature)
        if logits:
            return head.logits(hidden)
        # Memory peaks in the head, so only this copy of the trained rows lives on.
        hidden = hidden.index_select(0, (batch.distinct or batch).rows)
        head = dataclasses.replace(head, may_overwrite=True)
        if (distinct := batch.distinct) is None:
            head = head if self.hits is None else dataclasses.replace(head, hits=self.hits)
            return head.log_probs(hidden, batch.targets)
        head = head if self.hits is None else dataclasses.replace(head, hits=[])
        log_probs = head.repeated_log_probs(hidden, distinct.targets, distinct.places)
        if self.hits is not None and head.hits:
            self.hits.append(torch.cat(head.hits)[distinct.places])
        return log_probs

    def add_lora(self, options: Lora) -> None:
        """Freeze the weights and add adapters, on the meta device and before sharding."""
        if self.adapters is not None or not all(parameter.is_meta for parameter in self.parameters()):
            raise UsageError("LoRA is added once, to a model that is still on the meta device.")
        sites, names, saved = self.linear_layers(), self.transformers_names(), None
        if options.path is not None:
            saved = SavedAdapter(options, sites, names, self)
            saved.check_base(self.origin, self.source)
        self.adapters = Adapters(self, sites, names, options, saved)

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Inside, the adapters add nothing, and gradients are off. Trained embeddings stay as they are."""
        if self.adapters is None:
            raise UsageError("The model has no adapters to turn off. Set model.lora.")
        before, self.adapters.enabled = self.adapters.enabled, False
        try:
            with torch.no_grad():
                yield
        finally:
            self.adapters.enabled = before

    def initialize(self, seed: int) -> None:
        """Draw random weights, which depend on `seed` and not on how the model is sharded."""
        shards = self._base_shards()
        if self.draws_on_device:
            shards = {
                name: dataclasses.replace(each, draws_on=each.local.device) for name, each in shards.items()
            }
        self.draw_weights(shards, seed)
        if self.adapters is not None:
            self.adapters.initialize(shards_of(self), seed)

    def load(self, folder: Path, seed: int = 0) -> None:
        """Read this rank's shards from a Hugging Face folder. Adapters are drawn from `seed`."""
        self.read_weights(self._base_shards(), folder)
        if self.adapters is not None:
            self.adapters.initialize(shards_of(self), seed)

    def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write a folder that transformers loads, or for unmerged adapters PEFT. Every rank calls it."""
        shards, adapters = shards_of(self), self.adapters
        if self.host_group is not None:
            shards |= {
                name: dataclasses.replace(shard, group=self.host_group)
                for name, shard in shards.items()
                if shard.group is not None
            }
        documents = (
            {} if self.generation_config is None else {"generation_config.json": self.generation_config}
        )
        if adapters is not None and not adapters.options.merge:
            stored = {key: shards[name] for key, name in adapters.exported.items()}
            documents[ADAPTER_CONFIG] = adapters.peft_config(self.origin)
            export_adapter(folder, stored, dtype, documents, self.source)
            return

        def convert(tensors: Tensors, dtype: torch.dtype) -> Tensors:
            if adapters is not None:
                adapters.merge(tensors)
            return self.stored_tensors(tensors, dtype)

        groups = self.export_groups(list(self._base_shards()))
        if adapters is not None:
            groups = [group + adapters.parameters_on(group) for group in groups]
        documents = self.documents() | documents
        config = {key: value for key, value in documents["config.json"].items() if key != ORIGIN}
        documents["config.json"] = with_dtype(config, str(dtype).removeprefix("torch."))
        gathered = [{name: shards[name] for name in group} for group in groups]
        export_model(folder, gathered, convert, dtype, documents, self.source)

    def footprint(self, device: torch.device, dtype: torch.dtype) -> Footprint:
        """Estimates the memory that microbatches take on fused kernels."""
        raise UsageError(f"{type(self).__name__} has no fused kernels. Set train.kernels=plain.")

    def preload_kernels(self, dtype: torch.dtype, limits: TokenLimits) -> None:
        """Load the GPU kernels that microbatches will need. By default they load as they are met."""

    def _base_shards(self) -> dict[str, Shard]:
        adapters = self.adapters.stored_names if self.adapters else {}
        return {name: shard for name, shard in shards_of(self).items() if name not in adapters}

    # The rest is for a family to provide. Names are those of `state_dict`, and never an adapter's.

    @abstractmethod
    def hidden_states(self, batch: Packed) -> torch.Tensor:
        """What the head takes, as (tokens, width). Attention goes through `batch.attend`."""

    @abstractmethod
    def output_head(self) -> Head:
        """The head, whose parameters belong to the root."""

    @abstractmethod
    def units(self) -> list[nn.Module]:
        """The modules to shard one by one, in running order. The root takes the parameters that remain."""

    @abstractmethod
    def linear_layers(self) -> list[Site]:
        """Where LoRA can go, with the sites of one module in the order of its outputs."""

    @abstractmethod
    def draw_weights(self, shards: dict[str, Shard], seed: int) -> None:
        """Fill `shards` for `initialize`."""

    @abstractmethod
    def check(self, folder: Path) -> None:
        """Raise UsageError unless the folder's weights fit. It reads no weight and needs no memory."""

    @abstractmethod
    def read_weights(self, shards: dict[str, Shard], folder: Path) -> None:
        """Fill `shards` for `load`."""

    @abstractmethod
    def documents(self) -> dict[str, Any]:
        """`config.json` and any other files to export, each as JSON content or as a Path to copy."""

    def adopt_names(self, folder: Path) -> list[Header] | None:
        """`check`, after which `stored_tensors` gives the folder's own keys. Returns its unused tensors."""
        self.check(folder)
        return None

    def transformers_names(self) -> Names:
        """What transformers calls the parameters, for `model.freeze` and for adapters."""
        return Names({name: [name] for name, _ in self.named_parameters()})

    def export_groups(self, names: list[str]) -> list[list[str]]:
        """The parameters that `stored_tensors` must be given together."""
        return [[name] for name in names]

    @abstractmethod
    def stored_tensors(self, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        """Whole parameters as a Hugging Face folder stores them."""


class ModelFamily(ABC):
    """Turns a Hugging Face `config.json` into a model."""

    @abstractmethod
    def build(self, config: dict[str, Any]) -> LanguageModel:
        """A model on the meta device. Raises UsageError, by name, for what it cannot run."""


MODELS: Registry[ModelFamily] = Registry("model family", ModelFamily)
