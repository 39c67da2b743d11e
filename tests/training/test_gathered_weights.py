"""A step gathers each block once where its microbatches leave room, and twice where they do not."""

import pytest
import torch

from odc.training import Config
from tests.sharding.test_gradients import DEVICES
from tests.training.checkpoints.helpers import changed
from tests.training.reference import make_rows, write_rows
from tests.training.test_trainer import trainer_for


def gathers_and_gradients(values):
    """For each step, whether a block was still gathered when the next one began its forward."""
    with trainer_for(Config.from_dict(values)) as trainer:
        first, second = trainer.model.units()
        kept, steps = set(), []
        second.register_forward_pre_hook(lambda *_: kept.add(not hasattr(first.mlp.up.weight, "placements")))
        for result in trainer.steps():
            gradients = [each.grad.to_local().cpu().clone() for each in trainer.model.parameters()]
            steps.append((set(kept), result.metrics.get("comm/weight_bytes"), gradients))
            kept.clear()
        return steps


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transport", ["auto", "collective"])
def test_only_steps_far_below_the_largest_so_far_keep_their_weights(
    ranks, tmp_path, model_folder, transport, device
):
    # In the second step only one rank's microbatch is large, and the last is nearly as large.
    rows = make_rows([30, 9, 250, 12, 20, 25, 3, 245])
    values = {
        "model": {"path": model_folder()},
        "data": {"path": write_rows(tmp_path / "rows.jsonl", rows), "shuffle": False},
        "train": {"global_batch_size": 2, "microbatch_tokens": 256, "kernels": "fused", "device": device},
        "balance": {"type": "lb-micro"},
        "comm": {"transport": transport},
        "optim": {"type": "sgd", "lr": 0.1},
        "output": str(tmp_path / "out"),
    }
    values = changed(values, train={"dtype": "fp32"})
    pool = ranks(2, device)
    lean = pool.run(gathers_and_gradients, changed(values, train={"recompute": True}))
    for ours, theirs in zip(pool.run(gathers_and_gradients, values), lean, strict=True):
        assert [kept for kept, _, _ in ours] == [{False}, {False}, {True}, {False}]
        assert [kept for kept, _, _ in theirs] == [{False}] * 4
        torch.testing.assert_close([step[2] for step in ours], [step[2] for step in theirs])
        if transport == "auto":
            assert ours[2][1] < 0.6 * theirs[2][1]
            assert ours[1][1] == theirs[1][1]
