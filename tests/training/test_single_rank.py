"""One rank, which goes round FSDP2's buffers, against stock FSDP2 on one rank."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from odc.training import Config
from odc.training.optim import local_gradients
from tests.training.reference import make_rows, write_rows
from tests.training.test_trainer import trainer_for


def gradients_and_gathers(values):
    def note(unit, _):
        gathers.append(isinstance(next(unit.parameters()), DTensor))

    with trainer_for(Config.from_dict(values)) as trainer:
        gathers = []
        trainer.model.units()[0].register_forward_pre_hook(note, prepend=True)
        return [[each.clone() for each in local_gradients(trainer.model)] for _ in trainer.steps()], gathers


@pytest.mark.parametrize("lora", [None, {"rank": 2, "merge": True}])
def test_bf16_gradients_are_summed_in_fp32_from_each_steps_weights(ranks, tmp_path, lora):
    values = {
        "model": {"preset": "tiny", "lora": lora},
        "data": {"path": write_rows(tmp_path / "rows.jsonl", make_rows([30] * 3))},
        "train": {"steps": 2, "microbatch_tokens": 30, "dtype": "bf16", "device": "cpu"},
        "optim": {"type": "sgd", "lr": 0.5},
        "balance": {"type": "local-sort"},
    }
    ((ours, gathers),) = ranks(1).run(gradients_and_gathers, values)
    ((stock, stock_gathers),) = ranks(1).run(
        gradients_and_gathers, values | {"comm": {"transport": "collective"}}
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert (gathers, stock_gathers) == ([True, False, False] * 2, [True] * 6)
