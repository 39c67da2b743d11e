"""Whatever FSDP2 option is on, a step gives the gradient of one unsharded process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import Shard

import odc
from odc.sharding.hooks import HookedUnit
from tests.sharding.toy import assert_same, microbatch, twins

ACCUMULATORS = ["daemon", "direct"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
COUNTS = [5, 0, 1, 2]


def work(model, rank, step=0, counts=COUNTS, scale=1.0, before=lambda last: None):
    """Rank 0's last microbatch alone uses the rare parameters."""
    device = next(model.parameters()).device
    for index in range(counts[rank]):
        last = index == counts[rank] - 1
        before(last)
        (model(microbatch(rank, index, step, device), rare=rank == 0 and last) * scale).backward()


def everyone(reference, step=0, counts=COUNTS, divisor=None):
    size = dist.get_world_size()
    for rank in range(size):
        work(reference, rank, step, counts, 1 / (divisor or size))


def units(model):
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def train(device, options):
    model, reference = twins(device)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.3) for each in (model, reference)]
    with odc.attach(model, **options) as engine:
        for step in range(3):
            with engine.step():
                work(model, dist.get_rank(), step)
            everyone(reference, step, divisor=1 if options["reduce"] == "sum" else None)
            assert_same(model, reference)
            assert model.blocks[0].never.weight.grad is None
            norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, reference)]
            assert norms[0].to_local().item() == pytest.approx(norms[1].item(), rel=1e-5)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert_same(model, reference, "data")


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize("accumulate", ACCUMULATORS)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_gradients_and_updates(ranks, size, accumulate, reduce):
    ranks(size).run(train, "cpu", {"accumulate": accumulate, "reduce": reduce})


@pytest.mark.gpu
@pytest.mark.parametrize("accumulate", ACCUMULATORS)
def test_gradients_and_updates_on_a_gpu(ranks, accumulate):
    ranks(3, "cuda").run(train, "cuda", {"accumulate": accumulate, "reduce": "mean"})


def test_adds_larger_than_an_inbox(ranks):
    ranks(3).run(train, "cpu", {"accumulate": {"type": "daemon", "slot_bytes": 1}, "reduce": "sum"})


def with_option(device, option):
    build = {
        "checkpointing": {"reentrant": False},
        "reentrant checkpointing": {"reentrant": True},
        "no reshard after forward": {"reshard_after_forward": False},
        "root reshards": {"reshard_after_forward": True},
        "other shard dimension": {
            "shard_placement_fn": lambda p: Shard(1) if p.ndim == 2 and p.shape[1] == 12 else None
        },
    }
    model, reference = twins(device, **build.get(option, {}))
    divisor, before = None, lambda last: None
    if option == "sync on the last only":
        before = model.set_requires_gradient_sync
    if option == "no reshard after backward":
        model.set_reshard_after_backward(False)
    if option == "never the last backward":
        model.set_is_last_backward(False)
    if option == "prefetch that misses":
        model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1], model.optional])
    if option.startswith("divide factor"):
        divisor = 7.0
        for unit in units(model):
            unit.set_gradient_divide_factor(divisor)
            unit.set_force_sum_reduction_for_comms(option.endswith("forced sum"))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    with odc.attach(model) as engine:
        for step in range(2):
            with engine.step():
                work(model, dist.get_rank(), step, before=before)
                with torch.no_grad():
                    model(microbatch(0, 0, device=device))
            everyone(reference, step, divisor=divisor)
            assert_same(model, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "option",
    [
        "checkpointing",
        "reentrant checkpointing",
        "no reshard after forward",
        "root reshards",
        "no reshard after backward",
        "never the last backward",
        "other shard dimension",
        "prefetch that misses",
        "sync on the last only",
        "divide factor",
        "divide factor with forced sum",
    ],
)
def test_fsdp2_option(ranks, device, option):
    ranks(3, device).run(with_option, device, option)


def in_low_precision(device, dtype, reduce_dtype, sync_last_only):
    """The twin runs each microbatch in `dtype` and sums in fp32, so only the order of sums differs."""
    model, reference = twins(device, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype))
    low = twins(device, dtype)[1]
    size, mine = dist.get_world_size(), dist.get_rank()
    for rank in range(size):
        for index in range(COUNTS[rank]):
            low.zero_grad()
            # Newer FSDP2 sums a tied weight's two uses in fp32 in the backward that begins an accumulation.
            is_wide = (
                sync_last_only and 0 == index < COUNTS[rank] - 1 and hasattr(FSDPParam, "defers_grad_upcast")
            )
            low.embed.weight.grad_dtype = reduce_dtype if is_wide else dtype
            low(microbatch(rank, index, 0, device), rare=rank == index == 0).backward()
            for total, part in zip(reference.parameters(), low.parameters(), strict=True):
                if part.grad is not None:
                    total.grad = part.grad.float() / size + (0 if total.grad is None else total.grad)
    with odc.attach(model) as engine, engine.step():
        for index in range(COUNTS[mine]):
            model.set_requires_gradient_sync(not sync_last_only or index == COUNTS[mine] - 1)
            model(microbatch(mine, index, 0, device), rare=mine == index == 0).backward()
    assert model.embed.weight.grad.dtype == torch.float32
    assert_same(model, reference)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "reduce_dtype", "sync_last_only"),
    [
        (torch.bfloat16, None, False),
        (torch.bfloat16, torch.float32, False),
        (torch.bfloat16, torch.float32, True),
        (torch.float16, None, False),
    ],
)
def test_mixed_precision(ranks, device, dtype, reduce_dtype, sync_last_only):
    ranks(3, device).run(in_low_precision, device, dtype, reduce_dtype, sync_last_only)


def dtypes_of_reduces():
    model, _ = twins(mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with (
        mock.patch.object(HookedUnit, "_reduce", autospec=True, side_effect=HookedUnit._reduce) as reduce,
        odc.attach(model) as engine,
        engine.step(),
    ):
        work(model, dist.get_rank(), counts=[2, 1])
    return {(call.args[2].dtype, call.args[1].dtype) for call in reduce.call_args_list}


def test_gradients_travel_in_the_reduce_dtype_and_leave_fsdp2_no_output_to_cast(ranks):
    assert ranks(2).run(dtypes_of_reduces) == [{(torch.bfloat16, torch.float32)}] * 2


def with_bf16_parameters():
    model, reference = twins(dtype=torch.bfloat16)
    with odc.attach(model, reduce="sum") as engine, engine.step():
        work(model, dist.get_rank(), counts=[1, 0])
    everyone(reference, counts=[1, 0], divisor=1)
    assert_same(model, reference, tolerance=0)


def test_bf16_parameters_get_bf16_gradients(ranks):
    ranks(2).run(with_bf16_parameters)


def across_steps():
    model, reference = twins()
    rank, even = dist.get_rank(), [1, 1, 1]
    with odc.attach(model) as engine:
        model(microbatch(rank, 0, 9)).backward()  # Stock FSDP2, outside any step.
        for other in range(3):
            (reference(microbatch(other, 0, 9)) / 3).backward()
        for step, counts in enumerate([COUNTS, [0, 0, 0], [0, 2, 0], even]):
            model.mix.bias.grad = reference.mix.bias.grad = None
            with engine.step():
                work(model, rank, step, counts)
            everyone(reference, step, counts)
            assert_same(model, reference)
    assert_same(model, reference)


def test_steps_add_to_gradients_that_were_not_cleared(ranks):
    ranks(3).run(across_steps)


def evaluating(context):
    model, reference = twins()
    rank = dist.get_rank()
    with odc.attach(model) as engine:
        for step in range(2):
            with engine.step(), context():
                for index in range(COUNTS[rank]):
                    ids = microbatch(rank, index, step)
                    assert model(ids).item() == pytest.approx(reference(ids).item(), rel=1e-5)
            assert all(parameter.grad is None for parameter in model.parameters())
            with torch.no_grad():
                for parameter in (*model.parameters(), *reference.parameters()):
                    parameter.mul_(1.5)
                ids = microbatch(rank, 0)
                assert model(ids).item() == pytest.approx(reference(ids).item(), rel=1e-5)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_steps_without_gradients_see_the_current_weights(ranks, context):
    ranks(3).run(evaluating, context)


def collectively(reduce):
    model, reference = twins()
    with odc.attach(model, transport="collective", reduce=reduce) as engine:
        assert engine.lockstep
        with engine.step():
            model(microbatch(dist.get_rank(), 0)).backward()
    for rank in range(3):
        (reference(microbatch(rank, 0)) / (3 if reduce == "mean" else 1)).backward()
    assert_same(model, reference)


@pytest.mark.parametrize("reduce", ["mean", "sum"])
def test_the_collective_baseline(ranks, reduce):
    ranks(3).run(collectively, reduce)


def replicated():
    model, reference = twins(mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards")))
    with odc.attach(model, transport="collective", reduce="sum") as engine, engine.step():
        model(microbatch(dist.get_rank(), 0)).backward()
    for rank in range(2):
        reference(microbatch(rank, 0)).backward()
    torch.testing.assert_close(model.mix.weight.grad.to_local(), reference.mix.weight.grad)


def test_the_baseline_sums_over_replicas_of_one_shard(ranks):
    ranks(2).run(replicated)


def with_zeros_for_unused():
    model, reference = twins()
    model.set_reduce_scatter_unused_params(True)
    with odc.attach(model) as engine, engine.step():
        work(model, dist.get_rank())
    everyone(reference)
    for parameter in reference.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    assert_same(model, reference)


@pytest.mark.skipif(not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="a newer option")
def test_zeros_for_unused_parameters(ranks):
    ranks(3).run(with_zeros_for_unused)


def with_changed_frozen_weights(sharding, constant):
    model, reference = twins()
    with odc.attach(model, sharding=sharding, constant_frozen=constant) as engine:
        for step in range(2):
            with engine.step():
                work(model, dist.get_rank(), step)
            everyone(reference, step)
            assert_same(model, reference)
            with torch.no_grad():
                for parameter in (*model.parameters(), *reference.parameters()):
                    parameter.grad = None
                    parameter.mul_(1.1 if parameter.requires_grad or not constant else 1)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("sharding", ["full", {"type": "hybrid", "group_size": 2}], ids=["full", "hybrid"])
def test_frozen_weights_may_change_unless_promised_constant(ranks, sharding, constant):
    ranks(4).run(with_changed_frozen_weights, sharding, constant)


def published_bytes():
    model, _ = twins()
    with odc.attach(model, constant_frozen=True) as engine:
        store, totals = engine._exchange._store, []
        publish = store.publish
        store.publish = lambda unit, shard, *rest: (sizes.append(shard.nbytes), publish(unit, shard, *rest))
        for _ in range(2):
            sizes = []
            with engine.step():
                totals.append(sum(sizes))
    return totals[0] - totals[1], sum(p.to_local().nbytes for p in model.parameters() if not p.requires_grad)


def test_constant_frozen_weights_are_published_once(ranks):
    saved, frozen = ranks(2).run(published_bytes)[0]
    assert saved == frozen > 0


def freezing_later():
    model, reference = twins()
    with odc.attach(model) as engine:
        for each in (model, reference):
            each.blocks[1].up.requires_grad_(False)
        with engine.step():
            work(model, dist.get_rank())
    everyone(reference)
    assert_same(model, reference)


def test_a_parameter_frozen_after_attach(ranks):
    ranks(3).run(freezing_later)
