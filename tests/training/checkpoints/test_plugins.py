"""What plugins bring to a run survives it and a resume: their rates, their feeds' state, their names."""

import dataclasses
import functools
import signal
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from odc.errors import printable
from odc.objectives import Feed
from odc.objectives.sft import Sft, SftFeed
from odc.training import Config, Optimizer, train
from odc.training.optim import OptimOptions
from tests.training.checkpoints.helpers import assert_same_weights, changed, crashed_copy, finish, run
from tests.training.checkpoints.test_resuming import signal_rank_1
from tests.training.reference import read_metrics, write_rows


class OwnRates(torch.optim.SGD):
    """Its second group learns ten times as slowly. As torchao's do, it may insist on tensors as its rates."""

    def __init__(self, groups, lr, tensors):
        super().__init__(groups, lr)
        self.tensors, self.used = tensors, []
        for group, share in zip(self.param_groups, (1, 0.1), strict=False):
            group["lr"] = torch.tensor(lr * share) if tensors else lr * share

    def step(self):
        assert all(isinstance(group["lr"], torch.Tensor) == self.tensors for group in self.param_groups)
        self.used = [float(group["lr"]) for group in self.param_groups]
        super().step()


def check_rates(trainer, step):
    if step:
        share = [0.5, 1, 1, 2 / 3, 1 / 3][step - 1]
        assert trainer.optimizer.used == pytest.approx([0.3 * share, 0.03 * share])


@pytest.mark.parametrize("tensors", [False, True])
def test_the_schedule_scales_an_optimizers_own_rates(ranks, tmp_path, values, tensors):
    schedule = {"lr": 0.3, "warmup_steps": 2, "schedule": "linear"}
    values["optim"] = {"type": f"{__name__}.OwnRates", "tensors": tensors, **schedule}
    finish(ranks(2), values, after_step=check_rates)
    for step in (1, 3):
        output = crashed_copy(tmp_path / "out", tmp_path / str(step), step)
        finish(ranks(2), changed(values, output=output), after_step=check_rates)
        assert_same_weights(output / "final", tmp_path / "out/final")


class Cursor(Feed):
    """It counts its batches itself, and names a metric with markup and an escape code."""

    def __init__(self, task):
        self.inner, self.made = SftFeed(task), 0

    def batch(self, step):
        self.made += 1
        return self.inner.batch(self.made)

    def is_ready(self, step):
        return True

    def held_out(self, rows):
        batch = self.inner.held_out(rows)
        batch.facts = {"[/b]:smile:$x$\x1b[2J": (1.0, 1.0)}
        return batch

    def state_dict(self):
        return {"made": self.made}

    def load_state_dict(self, state):
        self.made = state["made"]


@dataclasses.dataclass(frozen=True)
class WithCursor(Sft):
    def feed(self, task, services):
        return Cursor(task)


def run_with_cursor(values, **hooks):
    config = dataclasses.replace(Config.from_dict(values), objective=WithCursor())
    with mock.patch.object(Config, "from_dict", return_value=config):
        return run(values, **hooks)


def test_a_feed_with_state_resumes_with_the_batches_of_an_unbroken_run(ranks, tmp_path, values):
    ranks(2).run(run_with_cursor, values)
    crashed = crashed_copy(tmp_path / "out", tmp_path / "crashed", 2)
    stopped = changed(values, output=tmp_path / "stopped", checkpoint={"every": 0})
    said = ranks(2).run(
        run_with_cursor, stopped, after_step=functools.partial(signal_rank_1, signal.SIGTERM)
    )[0]
    assert "Stopped after step 2" in said
    for output in (crashed, tmp_path / "stopped"):
        assert "after step 2" in ranks(2).run(run_with_cursor, changed(values, output=output))[0]
        assert_same_weights(output / "final", tmp_path / "out/final", atol=2e-6)


def test_users_text_stays_text(ranks, tmp_path, values):
    rows = write_rows(tmp_path / "named.jsonl", [{"input_ids": [1, 2, 3], "[/i]\x1b[31m": 0}])
    output = tmp_path / "[red]\x1b]0;title\x07"
    values = changed(values, data={"path": rows, "eval_path": rows}, train={"steps": 1}, output=output)
    said = ranks(1).run(run_with_cursor, values)[0]
    assert not {"\x1b", "\x07"} & set(said)
    for text in (r"[/i]\x1b[31m", r"[red]\x1b]0;title\x07", r"eval/[/b]:smile:$x$\x1b[2J 1.0000"):
        assert text in said
    (events,) = (output / "tensorboard").iterdir()
    copy = events.rename(tmp_path / events.name)  # TensorBoard's reader would take the path for a pattern.
    assert r"eval/[/b]:smile:$x$\x1b[2J" in EventAccumulator(str(copy)).Reload().Tags()["scalars"]


def test_only_what_a_terminal_acts_on_is_spelled_out():
    assert printable("é 你\ta\n\r\x9b\u202e\udcff") == "é 你\ta\n" + r"\r\x9b\u202e\udcff"


class Unregistered(Optimizer):
    def build(self, groups, lr):
        return torch.optim.SGD(groups, lr)


def train_with_an_instance(values):
    return train(dataclasses.replace(Config.from_dict(values), optimizer=Unregistered()))


def test_an_entry_that_is_not_registered_trains_and_is_recorded(ranks, values):
    folder = ranks(2).run(train_with_an_instance, changed(values, train={"steps": 1}))[0]
    assert len(read_metrics(folder)) == 1
    assert f"{__name__}.Unregistered" in (folder / "config.yaml").read_text()


class WithoutRate(Optimizer):
    def build(self, groups, lr):
        return torch.optim.AdamW(groups)


def test_an_optimizer_that_was_given_no_rate_takes_the_configs():
    optimizer = OptimOptions(WithoutRate(), lr=0.25).build(torch.nn.Linear(2, 2).parameters())
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.25]
