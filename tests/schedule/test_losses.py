"""What a loop can compute on its microbatches, beyond cross-entropy on logits."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from odc import UsageError
from odc.models import Capabilities, Kernel, pack
from tests.models.helpers import CPU, VOCAB, assert_near
from tests.schedule.helpers import (
    assert_same_gradients,
    check_step,
    log_probs_alone,
    samples_of,
    scheduled,
    train_step,
    twins,
)
from tests.sharding.test_gradients import DEVICES

LENGTHS = (57, 9, 4, 1, 44)


def per_sample_loss(name, device, **sharding):
    """A loss that is not linear in a sample's log-probability, and weighs tokens by sample and place."""
    (model, reference), samples = twins(name, device, **sharding), samples_of(*LENGTHS)
    with scheduled(model) as scheduler:
        with scheduler.step(samples) as step:
            results, counts = [], step.target_counts.to(device)
            for microbatch in step:
                places = zip(microbatch.samples.tolist(), microbatch.positions.tolist(), strict=True)
                assert microbatch.targets.tolist() == [samples[n]["labels"][place] for n, place in places]
                results.append(log_probs := microbatch.log_probs(temperature=0.8))
                means = microbatch.sample_sums(log_probs) / counts[microbatch.samples]
                (means.square() * log_probs * (1 + microbatch.samples)).sum().backward()
        in_order = step.in_order(results)
    expected = log_probs_alone(reference, samples, 0.8)
    sum(each.mean() ** 2 * each.sum() * (1 + n) for n, each in enumerate(expected) if len(each)).backward()
    assert_same_gradients(model, reference)
    for got, wanted in zip(in_order, expected, strict=True):
        assert_near(got, wanted)
    return step.plan


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "sharding"), [("gemma2", {}), ("llama", {"reshard_after_forward": True})])
def test_log_probabilities_sums_by_sample_and_results_in_order(ranks, name, sharding, device):
    assert ranks(3, device).run(per_sample_loss, name, device, **sharding)[0].splits


def pooling():
    (model, reference), rank = twins(), dist.get_rank()
    samples = [each | {"weight": 0.5 + n} for n, each in enumerate(samples_of(*LENGTHS))]
    own = [samples[:2], [], samples[2:]][rank]
    with scheduled(model) as scheduler:
        with scheduler.step(own, pooled=True) as step:
            weights, results = torch.tensor([float(each["weight"]) for each in step.samples]), []
            for microbatch in step:
                results.append(microbatch.log_probs())
                (results[-1] * weights[microbatch.samples]).sum().backward()
        for got, wanted in zip(step.in_order(results), log_probs_alone(reference, own), strict=True):
            assert_near(got, wanted)
        with pytest.raises(UsageError, match="Sample 0's text is not a number"):
            scheduler.step([{"input_ids": [1, 2], "text": "a"}] * (rank == 1), pooled=True)
    sum(each.sum() * (0.5 + n) for n, each in enumerate(log_probs_alone(reference, samples))).backward()
    assert_same_gradients(model, reference)


def test_ranks_that_each_hold_their_own_samples(ranks):
    ranks(3).run(pooling)


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCAB, 8), nn.Embedding(64, 8)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, VOCAB)

    def forward(self, batch):
        hidden = self.tokens(batch.input_ids) + self.places(batch.positions)
        mixed = batch.attend(Kernel(0, 0.5), *self.qkv(hidden).view(-1, 3, 2, 4).unbind(1))
        return self.head((hidden + mixed.flatten(1))[batch.rows])


def with_a_module_of_ones_own(capabilities, tokens):
    torch.manual_seed(0)
    reference, samples = Mine(), samples_of(*LENGTHS)
    model = fully_shard(copy.deepcopy(reference), mesh=init_device_mesh("cpu", (2,)))
    if capabilities:
        model.capabilities = capabilities
    with scheduled(model, tokens) as scheduler, scheduler.step(samples) as step:
        for microbatch in step:
            F.cross_entropy(model(**microbatch.inputs), microbatch.targets, reduction="sum").backward()
    whole = pack([(each["input_ids"], each["labels"]) for each in samples], CPU)
    F.cross_entropy(reference(whole), whole.targets, reduction="sum").backward()
    assert_same_gradients(model, reference)
    return step.plan


def test_a_module_of_the_users_own_splits_only_if_it_says_that_it_can(ranks):
    assert ranks(2).run(with_a_module_of_ones_own, Capabilities(keys_and_values_per_token=16), 40)[0].splits
    assert not ranks(2).run(with_a_module_of_ones_own, None, 60)[0].splits
    with pytest.raises(AssertionError, match="more than the model's `keys_and_values_per_token`"):
        ranks(2).run(with_a_module_of_ones_own, Capabilities(keys_and_values_per_token=1), 40)


def with_little_to_do():
    model, reference = twins()
    untrained = [
        {"input_ids": torch.arange(50), "labels": [-100] * 50},
        {"input_ids": []},
        {"input_ids": [7]},
    ]
    with scheduled(model) as scheduler:
        step, _ = train_step(model, scheduler, [])
        assert (step.trained_tokens, step.timeline.spans) == (0, ())
        assert all(parameter.grad is None for parameter in model.parameters())
        assert train_step(model, scheduler, untrained)[0].plan.splits
        assert not any(parameter.grad.to_local().any() for parameter in model.parameters())
        check_step(model, reference, scheduler, [{"input_ids": [3, 4, 5]}])


def test_no_samples_few_samples_and_no_trained_tokens(ranks):
    ranks(4).run(with_little_to_do)


def waiting_for_a_slow_peer(device):
    """Rank 1 stalls in the middle of its forward, for far longer than all the work takes."""
    model, _ = twins(device=device)
    with scheduled(model) as scheduler:
        train_step(model, scheduler, samples_of(70))

        def stall(*_):
            if dist.get_rank() == 1:
                torch.cuda._sleep(2_000_000_000) if device == "cuda" else time.sleep(1)

        model.model.layers[1].register_forward_pre_hook(stall)
        return train_step(model, scheduler, samples_of(70))[0].timeline


@pytest.mark.parametrize("device", DEVICES)
def test_a_wait_inside_a_split_is_idle(ranks, device):
    timeline = ranks(2, device).run(waiting_for_a_slow_peer, device)[0]
    waiting, stalled = timeline.spans
    # Both began with the step, so a span begins late by what it waited.
    assert (waiting.split, stalled.split) == (True, True)
    assert waiting.start > stalled.start
    assert timeline.busy[0] < timeline.busy[1] / 2
