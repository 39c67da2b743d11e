"""What the trainers' dealer does beside giving the stock result."""

import gc
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard

from odc.integrations.batches import Batch
from odc.integrations.dealer import Dealer
from tests.integrations.helpers import COST, EAGER, WORDS


def log_probs(model, microbatch):
    return {"log_probs": microbatch.log_probs()}


def losses_in_a_step(dealer, ids):
    """Trains on batches of these ids, and counts the calls of the loss."""
    calls = []
    batches = [Batch.of_rows(each, each) for each in ids]
    dealer.run(batches, log_probs, lambda _, outputs: calls.append(outputs["log_probs"].sum().backward()))
    return len(calls)


@pytest.mark.parametrize("shares", [False, True])
def test_batches_stay_whole_unless_taking_them_apart_gains(folders, shares):
    model = transformers.AutoModelForCausalLM.from_pretrained(folders["llama"])
    ids = torch.randint(WORDS, (4, 4, 32), generator=torch.Generator().manual_seed(0))
    ids[:, :, 0] = torch.arange(16).view(4, 4)
    if shares:  # Each batch has one answer to each of four prompts.
        ids[:, :, :24] = ids[0, :, :24].clone()
    calls = losses_in_a_step(dealer := Dealer(model, {"cost": COST}, torch.float32), ids)
    assert calls > 4 if shares else calls == 4
    assert (dealer.step.shared > 0) == shares


def shared_mappings():
    return len(re.findall(" rw-s ", Path("/proc/self/maps").read_text()))


def mappings_around_closing(folder):
    model = fully_shard(transformers.AutoModelForCausalLM.from_pretrained(folder))
    dealer, ids = Dealer(model, EAGER, torch.float32), torch.arange(WORDS)[None, None]
    gc.collect()
    gc.disable()
    try:
        counts = [shared_mappings()]
        losses_in_a_step(dealer, ids[..., : 2 if torch.distributed.get_rank() else None])
        assert dealer.step.plan.splits
        model.zero_grad()
        counts.append(shared_mappings())
        dealer.close()
        return [*counts, shared_mappings()]
    finally:
        gc.enable()


def test_closing_releases_the_windows_without_a_garbage_collection(ranks, folders):
    for before, attached, closed in ranks(2).run(mappings_around_closing, folders["llama"]):
        assert closed == before < attached
