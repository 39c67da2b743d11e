"""Turns a model on the meta device into a sharded one with its weights, and fits the run to memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from odc.comm.transport import Collective
from odc.errors import UsageError
from odc.models import LanguageModel
from odc.models.fused.memory import Fused
from odc.models.gpt import Gpt
from odc.objectives.sft import Sft
from odc.training.alone import bypass_buffers
from odc.training.config import Config
from odc.training.inputs import Inputs
from odc.training.world import World

# Fewer tokens than this leave a microbatch bound by launches and gathers.
_LEAST_MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_BYTES_PER_TRAINED_PARAMETER = 12  # Its gradient and two moments, besides the fp32 weight and its copy.
_ACTIVATION_SHARE = 0.6  # Of the memory that the state leaves. The rest covers buffers and fragmentation.
_FUSED_SHARE = 0.85  # The same, for an estimate that counts the buffers.
# Each microbatch adds to every gradient, so larger ones cost less for each token.
_AMPLE_MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class Fit:
    """What the `auto` values of `train:` come to."""

    dtype: torch.dtype
    microbatch_tokens: int
    recompute: bool
    """Whether every block always does."""
    fused: Fused | None = None
    packing_tokens: int | None = None
    """Where that is less than `microbatch_tokens`, the most that samples are packed to."""

    @classmethod
    def of(cls, config: Config, inputs: Inputs, world: World) -> "Fit":
        train, model, device_type = config.train, inputs.model, world.device.type
        in_bf16 = train.dtype == "bf16" or (train.dtype == "auto" and device_type == "cuda")
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        tokens = train.microbatch_tokens
        if tokens == "auto":
            tokens = max(inputs.longest, _LEAST_MICROBATCH_TOKENS[device_type])
        state = _state_bytes(config, inputs, world, dtype)
        can_gain = device_type == "cuda" and isinstance(model, Gpt)
        if train.kernels == "fused" or (train.kernels == "auto" and can_gain):
            return cls._of_fused(config, model, world.device, dtype, tokens, world.memory_bytes - state)
        activations = tokens * model.activations_per_token * dtype.itemsize
        too_large = activations > _ACTIVATION_SHARE * (world.memory_bytes - state)
        return cls(dtype, tokens, too_large if train.recompute == "auto" else train.recompute)

    @classmethod
    def _of_fused(
        cls,
        config: Config,
        model: LanguageModel,
        device: torch.device,
        dtype: torch.dtype,
        tokens: int,
        free_bytes: float,
    ) -> "Fit":
        if not isinstance(model, Gpt):
            raise UsageError("Only the model family `gpt` has fused kernels. Set train.kernels=plain.")
        train, footprint = config.train, model.footprint(device, dtype)
        budget = _FUSED_SHARE * free_bytes - footprint.head
        packing = None
        if train.microbatch_tokens == "auto":
            # A long sample must recompute, but short ones need not be packed until they do.
            ample = min(footprint.tokens_within(budget), _AMPLE_MICROBATCH_TOKENS[device.type])
            packing = max(ample, _LEAST_MICROBATCH_TOKENS[device.type])
            tokens = max(tokens, packing)
        # Not a subclass, which might weigh its samples.
        equal_weights = type(config.objective) is Sft
        fused = Fused(budget if train.recompute == "auto" else math.inf, equal_weights)
        return cls(dtype, tokens, train.recompute is True, fused, packing)

    @contextmanager
    def naming_what_to_change(self) -> Iterator[None]:
        """Inside, running out of GPU memory is the user's to fix, and the error says how."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            first = "Lower" if self.recompute else "Set train.recompute=true, or lower"
            raise UsageError(
                f"The GPU ran out of memory. {first} train.microbatch_tokens (now {self.microbatch_tokens}) "
                "and, to match, data.max_length. More ranks or model.lora also leave more room."
            ) from error


def _state_bytes(config: Config, inputs: Inputs, world: World, dtype: torch.dtype) -> float:
    """What a rank holds between microbatches."""
    count = sum(parameter.numel() for parameter in inputs.model.parameters())
    trained = sum(parameter.numel() for parameter in inputs.model.parameters() if parameter.requires_grad)
    replica = count * dtype.itemsize if inputs.train.kind == "prompts" else 0
    ranks = world.group.size
    integers = trained * 8 if config.train.deterministic and ranks > 1 and not config.lockstep else 0
    sums = integers or trained * 4
    extra = config.sharding.extra_bytes(count * dtype.itemsize, sums, ranks, world.ranks_per_host)
    sharded = (4 + dtype.itemsize) * count + _BYTES_PER_TRAINED_PARAMETER * trained + integers
    return sharded / ranks + extra + replica


def shard_model(config: Config, inputs: Inputs, world: World, fit: Fit) -> LanguageModel:
    """Collective. No rank ever holds more than its shards."""
    model = inputs.model
    # ODC sums in fp32 whatever the wire carries. Collectives sum in the wire's dtype, so they get fp32.
    wire = torch.float32 if isinstance(config.transport, Collective) else fit.dtype
    precision = MixedPrecisionPolicy(fit.dtype, wire, cast_forward_inputs=False)
    for unit in (*model.units(), model):
        fully_shard(unit, mesh=world.mesh, mp_policy=precision)
    model.to_empty(device=world.device)
    model.recompute = fit.recompute
    if fit.fused is not None:
        assert isinstance(model, Gpt)
        model.fuse(fit.fused)
    with world.group.together():
        if inputs.source.folder is None:
            model.initialize(config.train.seed)
        else:
            model.load(inputs.source.folder, config.train.seed)
    if world.group.size == 1 and not config.lockstep:
        bypass_buffers(model)
    return model
