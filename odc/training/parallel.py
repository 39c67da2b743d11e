"""Turns a model on the meta device into a sharded one with its weights."""

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from odc.comm.transport import Collective
from odc.models import LanguageModel
from odc.models.gpt import Gpt
from odc.training.alone import bypass_buffers
from odc.training.config import Config
from odc.training.fit import Fit
from odc.training.inputs import Inputs
from odc.training.world import World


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
    if fit.casts_once:
        bypass_buffers(model)
    return model
