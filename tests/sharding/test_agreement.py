"""`attach` proves that the ranks agree, and names the tensors that nothing keeps equal."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import odc
from tests.sharding.test_gradients import DEVICES
from tests.sharding.toy import twins


def disagreeing(case, options):
    is_odd = dist.get_rank() == 0
    dtype = torch.float16 if is_odd and case == "dtype" else torch.bfloat16
    model, _ = twins(mp_policy=MixedPrecisionPolicy(dtype))
    if is_odd and case == "factor":
        model.set_gradient_divide_factor(7.0)
    if is_odd and case == "hook":
        model.mix.bias.register_post_accumulate_grad_hook(lambda _: None)
    version = "0.0.1" if is_odd and case == "version" else odc.__version__
    with mock.patch("odc.__version__", version), pytest.raises(odc.UsageError) as caught:
        odc.attach(model, **(options if is_odd else {}))
    return str(caught.value)


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        ("", {"reduce": "sum"}, "reduce is sum on rank 0 but mean on rank 1"),
        ("", {"transport": "collective"}, "Collective()"),
        ("", {"deterministic": True}, "deterministic is true on rank 0"),
        ("dtype", {}, "computed in torch.float16"),
        ("factor", {}, "is 7.0 on rank 0"),
        ("version", {}, "the version of ODC is 0.0.1 on rank 0"),
        ("hook", {}, "mix.bias has a post-accumulate-grad hook"),
    ],
)
def test_what_one_rank_has_differently_is_refused_on_all(ranks, case, options, words):
    for message in ranks(3).run(disagreeing, case, options):
        assert words in message


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("table", torch.ones(4))
        self.register_buffer("cache", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.cache += 1
        if self.training:
            self.seen += len(x)
        return x * self.table


def warnings_of(case, device):
    torch.manual_seed(dist.get_rank() if case == "other seed" else 0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Counting().train(case == "changing buffer"))
    if case == "batch norm":
        model.append(nn.BatchNorm1d(4))
    if case == "other buffer":
        model[2].table += dist.get_rank()
    model[1].requires_grad_(case != "frozen")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    fully_shard(model.to(device)[0], mesh=mesh)
    if case != "unsharded root":
        is_ignored = case in ("ignored", "frozen", "other seed")
        fully_shard(model, mesh=mesh, ignored_params={model[1].weight} if is_ignored else None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with odc.attach(model) as engine:
            for _ in range(2):
                with engine.step():
                    model(torch.randn(3, 4, device=device)).sum().backward()
    return [
        str(each.message) for each in caught if "ranks" in str(each.message) or "drift" in str(each.message)
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("ignored", "No fully_shard call manages 1.weight,"),
        ("unsharded root", "No fully_shard call manages 1.weight, 1.bias,"),
        ("other seed", "models differ: the unsharded parameter 1.weight"),
        ("batch norm", "running_var of 3 follow"),
        ("other buffer", "the buffer 2.table"),
        ("changing buffer", "A step changed the buffers 2.seen."),
    ],
)
def test_tensors_that_would_differ_between_ranks_are_named_once(ranks, device, case, words):
    for (message,) in ranks(3, device).run(warnings_of, case, device):
        assert words in message


@pytest.mark.parametrize(("size", "case"), [(3, "constant buffers"), (3, "frozen"), (1, "ignored")])
def test_tensors_that_stay_equal_are_not(ranks, size, case):
    assert ranks(size).run(warnings_of, case, "cpu") == [[]] * size
