"""Resolves the config's `auto` values for the devices: kernels, microbatches, recomputation, splits."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from odc.errors import UsageError
from odc.kernels.fused import ops
from odc.launch.world import World
from odc.models.recompute import Fused, Recompute
from odc.training.config.tree import Config
from odc.training.inputs import Inputs, may_split

# Fewer tokens than this leave a microbatch bound by launches and gathers.
_LEAST_MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
# Each microbatch adds to every gradient, so larger ones cost less for each token.
_AMPLE_MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_BYTES_PER_TRAINED_PARAMETER = 12  # Its gradient and two moments, besides the fp32 weight and its copy.
_ACTIVATION_SHARE = 0.6  # Of the memory that the state leaves. The rest covers buffers and fragmentation.
_INBOX_SAMPLES = 6  # The exchange's two slots, each for the keys of up to two samples, with room to grow.
_FUSED_SHARE = 0.85  # The same, for an estimate that counts the buffers.


@dataclass(frozen=True)
class DeviceSettings:
    """What the config's `auto` values come to on a run's devices."""

    dtype: torch.dtype
    microbatch_tokens: int
    recompute: bool = False
    """Whether every block is recomputed in backward."""
    fused: Fused | None = None
    packing_tokens: int | None = None
    """How far short samples are packed, if that is less than `microbatch_tokens`."""
    max_split_ranks: int = 1
    """How many ranks can share a sample."""
    casts_once: bool = False
    """Whether a lone rank keeps all weights in `dtype` through a step, and not a unit's at a time."""
    sampling_bytes: float = math.inf
    """What is left between steps, beside a whole copy of the model."""

    @classmethod
    def of(cls, config: Config, inputs: Inputs, world: World) -> "DeviceSettings":
        """Collective."""
        settings = cls._for_training(config, inputs, world)
        copy = sum(parameter.numel() for parameter in inputs.model.parameters()) * settings.dtype.itemsize
        free = world.memory_bytes - _state_bytes(settings, config, inputs, world)
        free -= 0 if config.objective.keeps_whole_model else copy
        return dataclasses.replace(settings, sampling_bytes=_FUSED_SHARE * free)

    @classmethod
    def _for_training(cls, config: Config, inputs: Inputs, world: World) -> "DeviceSettings":
        train, device = config.train, world.device
        in_bf16 = train.dtype == "bf16" or (train.dtype == "auto" and device.type == "cuda")
        tokens = train.microbatch_tokens
        if tokens == "auto":
            tokens = max(inputs.longest, _LEAST_MICROBATCH_TOKENS[device.type])
        max_split_ranks = world.group.size if may_split(config, inputs.model) else 1
        draft = cls(torch.bfloat16 if in_bf16 else torch.float32, tokens, max_split_ranks=max_split_ranks)
        within = _fused_within if _takes_fused(config, inputs, world) else _plain_within
        free = world.memory_bytes - _state_bytes(draft, config, inputs, world)
        settings, has_room = within(free, draft, config, inputs, device)
        if not config.sharding.stays_in_hosts(world.group.size, world.ranks_per_host):
            # Each microbatch moves the model over the network, so the fewest are best.
            stays_whole = config.policy_is_auto and inputs.longest <= settings.microbatch_tokens
            return dataclasses.replace(
                settings, packing_tokens=None, max_split_ranks=1 if stays_whole else max_split_ranks
            )
        if world.group.size > 1:
            return settings
        if has_room and not config.lockstep:
            return dataclasses.replace(settings, casts_once=True)
        copy = sum(parameter.numel() for parameter in inputs.model.parameters()) * settings.dtype.itemsize
        return within(free + copy, draft, config, inputs, device)[0]

    @contextmanager
    def explain_out_of_memory(self) -> Iterator[None]:
        """Inside, running out of GPU memory is the user's to fix, and the error says how."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            first = "Lower" if self.recompute else "Set train.recompute=true, or lower"
            longer = (
                "Longer samples are then split"
                if self.max_split_ranks > 1
                else "Lower data.max_length to match"
            )
            raise UsageError(
                f"The GPU ran out of memory. {first} train.microbatch_tokens (now {self.microbatch_tokens}). "
                f"{longer}. More ranks or model.lora also leave more room."
            ) from error


def _takes_fused(config: Config, inputs: Inputs, world: World) -> bool:
    choice, has_them = config.train.kernels, inputs.model.has_fused_kernels
    if choice == "fused" and not has_them:
        reason = inputs.model.unpacked_because or "its family has none"
        raise UsageError(f"This model cannot take fused kernels: {reason}. Set train.kernels=plain.")
    if choice == "plain" or not has_them or world.device.type != "cuda":
        return choice == "fused"
    if obstacle := next(filter(None, world.group.exchange(ops.obstacle_on(world.device))), None):
        problem = f"The fused kernels need Triton, a C compiler and Python's headers: {obstacle}"
        if choice == "fused":
            raise UsageError(f"{problem} Install what is missing, or set train.kernels=plain.")
        if world.group.rank == 0:
            logging.getLogger("odc").warning(f"{problem} This run takes the slower, plain ones.")
    return obstacle is None


def _plain_within(
    free_bytes: float, draft: DeviceSettings, config: Config, inputs: Inputs, _: torch.device
) -> tuple[DeviceSettings, bool]:
    """The settings, and whether they are known to leave room."""
    activations = draft.microbatch_tokens * inputs.model.activations_per_token * draft.dtype.itemsize
    has_room, choice = activations <= _ACTIVATION_SHARE * free_bytes, config.train.recompute
    return dataclasses.replace(draft, recompute=not has_room if choice == "auto" else choice), has_room


def _fused_within(
    free_bytes: float, draft: DeviceSettings, config: Config, inputs: Inputs, device: torch.device
) -> tuple[DeviceSettings, bool]:
    train, footprint = config.train, inputs.model.footprint(device, draft.dtype)
    budget = _FUSED_SHARE * free_bytes - footprint.head
    tokens, packing, most = draft.microbatch_tokens, None, footprint.tokens_within(budget, Recompute.BLOCK)
    if train.microbatch_tokens == "auto":
        # A long sample must recompute, but short ones need not be packed until they do.
        ample = min(footprint.tokens_within(budget), _AMPLE_MICROBATCH_TOKENS[device.type])
        packing = max(ample, _LEAST_MICROBATCH_TOKENS[device.type])
        if inputs.longest > most:
            part = footprint.tokens_within(budget, Recompute.BLOCK, part_of=inputs.longest)
            tokens = max(part, math.ceil(inputs.longest / draft.max_split_ranks))
        tokens = max(tokens, packing)
    fused = Fused(budget if train.recompute == "auto" else math.inf, config.objective.weighs_tokens_equally)
    return DeviceSettings(
        draft.dtype, tokens, train.recompute is True, fused, packing, draft.max_split_ranks
    ), tokens <= most


def _state_bytes(draft: DeviceSettings, config: Config, inputs: Inputs, world: World) -> float:
    """What a rank holds between microbatches."""
    model, size, ranks = inputs.model, draft.dtype.itemsize, world.group.size
    count = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    replica = count * size if inputs.train.kind == "prompts" and config.objective.keeps_whole_model else 0
    integers = trained * 8 if config.train.deterministic and ranks > 1 and not config.lockstep else 0
    sums = integers or trained * 4
    stores = 1 + config.train.staleness
    extra = config.sharding.extra_bytes(stores * count * size, stores * sums, ranks, world.ranks_per_host)
    sharded = (4 + size) * count + _BYTES_PER_TRAINED_PARAMETER * trained + integers
    # A single rank keeps older weights in fp32, and no further sums.
    sharded += (stores - 1) * (4 * trained + (count * size + integers) * (ranks > 1))
    keys = (
        _INBOX_SAMPLES * inputs.longest * model.keys_and_values_per_token * size
        if draft.max_split_ranks > 1
        else 0
    )
    return sharded / ranks + extra + replica + keys
