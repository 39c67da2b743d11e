"""What work costs on a GPU, beyond its FLOPs. docs/balancing.md says where the figures come from."""

from odc.balance import CostModel
from odc.balance.cost import GPU_ATTENTION_RATE
from odc.models import LanguageModel
from odc.training.world import World

_OVERHEAD_TOKENS = 1024
"""A microbatch copies every weight and gradient a few times, whatever its size."""
_HOST_S = 0.015
"""What a host takes to queue one layer of a part, forward and backward."""


def priced(cost: CostModel, model: LanguageModel, world: World) -> CostModel:
    """`cost`, with what the user left open filled in for this model on these devices."""
    if world.device.type != "cuda":
        return cost.for_model(model.flops.crossover)
    queued_meanwhile = _HOST_S * len(model.units()) * world.flops_per_s / model.flops.per_token
    cost = cost.for_model(model.flops.crossover * GPU_ATTENTION_RATE)
    return cost.for_device(overhead_tokens=_OVERHEAD_TOKENS, least_part_tokens=round(queued_meanwhile))
