"""Training with a sample for each turn."""

import numpy as np

from tests.data.helpers import byte_level, tokenizer_of, turns
from tests.objectives.helpers import assert_resumes, changed, inputs_of
from tests.training.reference import write_rows


def test_a_shuffled_run_keeps_turns_together_and_resumes_inside_a_conversation(ranks, tmp_path, values):
    tokenizer_of(byte_level()).save(tmp_path / "tokenizer")
    write_rows(tmp_path / "train.jsonl", [{"messages": turns(*[f"{row}", "yes"] * 3)} for row in range(3)])
    values["model"] = {"preset": "tiny", "tokenizer": str(tmp_path / "tokenizer")}
    values = changed(values, data={"turns": "each", "shuffle": True}, train={"global_batch_size": 4})
    order = np.concatenate([inputs_of(values).batches(step) for step in (1, 2, 3)])
    assert (order % 3).tolist() == [0, 1, 2] * 3
    assert order.tolist() != list(range(9))
    assert_resumes(ranks(2), tmp_path, values, after=[1])
