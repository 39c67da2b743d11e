"""Each architecture of tools/zoo.py, packed, split and with shared prefixes, equals plain transformers."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode

from odc.models import ModelSource, pack
from odc.models.transformers.shape import unit_paths
from tests.models import helpers
from tests.schedule.helpers import check_step, samples_of, scheduled
from tests.schedule.test_stock_models import Haphazard
from tools import zoo

WHOLE = {"glm_moe_dsa": "_attention layers"}
_WINDOWS = ["sliding_attention", "full_attention"]
CHANGES = {
    # What the zoo's two layers, and samples this short, would not reach.
    "llama4_text": {
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 8,
        "floor_scale": 5,
        "attn_scale": 0.5,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": _WINDOWS * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "final_logit_softcapping": 2.0,
    },
    "deepseek_v3": {"v_head_dim": 4},
}

# Its own rounding, as a test below shows.
TOLERANCES = {"gemma4_text": 4e-5}


def make_reference(name):
    """Every weight matters, and a recurrent state lasts for the length of a sample."""
    model = zoo.build(name, **CHANGES.get(name, {}))
    model.set_attn_implementation("eager")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
            if path.endswith("A_log"):
                parameter.sub_(5)
    return model.train()


def twins(name, device="cpu", change=lambda model: None):
    reference = make_reference(name).to(device)
    change(reference)
    model, mesh = copy.deepcopy(reference), init_device_mesh(device, (dist.get_world_size(),))
    reference.set_experts_implementation("eager")
    for path in unit_paths(model):
        fully_shard(model.get_submodule(path), mesh=mesh)
    return fully_shard(model, mesh=mesh), reference


def with_prefixes():
    """A tree that forks twice, with a sample that is all prefix, and a sample by itself."""
    first, second, third, fourth = samples_of(52, 30, 21, 6, seed=2)

    def after(length, rest):
        return {key: [*first[key][:length], *rest[key]] for key in first}

    return [first, after(19, second), after(33, third), after(19, samples_of(0)[0]), fourth]


# At a GPU's prices, a recurrent model's tree would stay whole.
@mock.patch("odc.schedule.scheduler.flops_per_s", mock.Mock(return_value=0.0))
def in_every_way(name, device="cpu", recompute=False):
    model, reference = twins(name, device)
    check = partial(check_step, model, reference, tolerance=TOLERANCES.get(name, 1e-5))
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with scheduled(model, 64 if name in WHOLE else 48, share_prefixes=name not in WHOLE) as scheduler:
        if name in WHOLE:
            check(scheduler, samples_of(57, 9, 4))
            return scheduler.capabilities.whole_because
        split = check(scheduler, samples_of(77, 9, 1, 4, 12))
        scheduler.microbatch_tokens = 80  # The tree stays one only if a rank can hold its targets.
        shared = check(scheduler, with_prefixes())
    assert not any("forward" in vars(module) for module in model.modules())
    return bool(split.plan.splits and shared.plan.splits and shared.shared)


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_loss_and_gradients_equal_those_of_one_sample_at_a_time(ranks, name):
    outcome = ranks(3).run(in_every_way, name)[0]
    assert WHOLE[name] in outcome if name in WHOLE else outcome is True


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3_next", "gemma4_text", "gpt_oss", "llama4_text"])
def test_recomputation_repeats_the_exchanges(ranks, name, device):
    assert ranks(2, device).run(in_every_way, name, device, recompute=True)[0] is True


class InFp64(TorchFunctionMode):
    """Models go to fp32 for their norms and their softmax, whatever they run in. Inside, they go to fp64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widened, args), **{key: widened(each) for key, each in (kwargs or {}).items()})


def test_gemma_4s_wider_tolerance_is_for_its_own_rounding(tmp_path):
    """Plain transformers in fp32 is about 1.5e-5 from itself in fp64, and in fp64 ODC equals it."""
    (reference := make_reference("gemma4_text")).save_pretrained(tmp_path)
    model = helpers.materialize(ModelSource.from_path(str(tmp_path)))
    samples = helpers.samples_of(77, 9, 4, 12)

    def gradients(network, logits):
        network.zero_grad()
        logits.log_softmax(-1)[:, 7].sum().backward()
        return [network.get_parameter(name).grad.clone() for name, _ in reference.named_parameters()]

    def both():
        theirs = gradients(reference, helpers.run_reference(reference, samples)[0])
        return theirs, gradients(model.network, model(pack(samples, helpers.CPU), logits=True))

    def distance(found, exact):
        return max((a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True))

    theirs, ours = both()
    reference.double(), model.double()
    with InFp64():
        exact, ours_exact = both()
    assert distance(ours_exact, exact) < 1e-11
    assert 5e-6 < distance(theirs, exact) < TOLERANCES["gemma4_text"]
    assert distance(ours, exact) < 2 * distance(theirs, exact)


def on_random_layouts(name, trained=""):
    def freeze(model):
        for path, parameter in model.named_parameters():
            parameter.requires_grad_(trained in path)

    model, reference = twins(name, change=freeze)
    with scheduled(model, 1000, policy=Haphazard()) as scheduler:
        steps = [samples_of(*lengths) for lengths in ((7, 30), (3, 2, 70, 5))]
        return all(check_step(model, reference, scheduler, each).plan.splits for each in steps)


@pytest.mark.parametrize(
    ("name", "trained"), [("qwen3_5", ""), ("qwen3_5", "A_log"), ("gpt_oss", ""), ("llama4_text", "")]
)
def test_any_cut_gives_the_same(ranks, name, trained):
    assert ranks(3).run(on_random_layouts, name, trained)[0]


def on_one_rank():
    model, reference = twins("qwen3_next")
    with scheduled(model, 1000, share_prefixes=True) as scheduler:
        return check_step(model, reference, scheduler, with_prefixes()).shared


def test_a_recurrence_shares_prefixes_without_peers(ranks):
    assert ranks(1).run(on_one_rank)[0] > 0.3


def with_compiled_blocks():
    model, reference = twins("qwen3_5")
    for path in unit_paths(model):
        model.get_submodule(path).compile(backend="aot_eager")
    with scheduled(model, 48) as scheduler:
        return check_step(model, reference, scheduler, samples_of(77, 9)).plan


def test_compiled_blocks_split_with_a_recurrence(ranks):
    assert ranks(2).run(with_compiled_blocks)[0].splits
