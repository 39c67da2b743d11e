"""What the trainer records, and how it behaves when ranks are slow or numbers go wrong."""

import contextlib
import dataclasses
import io
import json
import math
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from odc import OdcError, UsageError
from odc.balance import Plan, Policy
from odc.launch.world import World
from odc.training import Config, train
from odc.training.inputs import load_inputs
from odc.training.trainer import MOST_SKIPS_IN_A_ROW, Trainer
from tests.training.reference import make_rows, read_metrics, write_rows
from tests.training.test_parity import run


@pytest.fixture
def values(tmp_path):
    return {
        "model": {"preset": "tiny"},
        "data": {"path": write_rows(tmp_path / "rows.jsonl", make_rows([60] + [12] * 7)), "shuffle": False},
        "train": {"steps": 3, "global_batch_size": 8, "microbatch_tokens": 60, "device": "cpu"},
        "optim": {"type": "sgd", "lr": 0.1},
        "output": str(tmp_path / "out"),
    }


def trainer_for(config):
    return Trainer(config, load_inputs(config), World.form(config.train.device, 60))


@pytest.mark.parametrize("transport", ["auto", "collective"])
def test_the_output_folder(ranks, tmp_path, values, transport):
    values["data"]["eval_path"] = values["data"]["path"]
    values["train"]["eval_every"] = 2
    ranks(2).run(run, values | {"comm": {"transport": transport}})
    out = tmp_path / "out"

    lines = read_metrics(out)
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert ["eval/loss" in line for line in lines] == [False, True, True]
    assert lines[1]["eval/loss"] == pytest.approx(lines[2]["train/loss"], rel=1e-5)
    for line in lines:
        assert line["train/tokens"] == 144 - 8
        assert line["perf/tokens_per_s"] * line["time/step_s"] == pytest.approx(144)
        assert 0 <= line["perf/idle"] < 1
        assert 0 < line["perf/idle_predicted"] < 0.5
    assert [line["train/lr"] for line in lines] == pytest.approx([0.1, 0.075, 0.025])

    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(
        [line["train/loss"] for line in lines]
    )
    assert {"rank_busy_s/1", "rank_idle/1", "rank_microbatches/1"} <= set(board.Tags()["scalars"])
    assert [image.step for image in board.Images("timeline")] == [3]

    tokens = Counter()
    for event in json.loads((out / "trace.json").read_text()):
        if event["ph"] == "X":
            tokens[event["args"]["step"]] += event["args"]["tokens"]
    assert tokens == {1: 144, 2: 144, 3: 144}


def refusal(values):
    with pytest.raises(UsageError) as caught:
        train(Config.from_dict(values))
    return str(caught.value)


def test_a_used_folder_is_refused_and_left_alone(ranks, tmp_path, values):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/metrics.jsonl").write_text("mine")
    assert all("already holds metrics.jsonl" in message for message in ranks(2).run(refusal, values))
    assert [(file.name, file.read_text()) for file in (tmp_path / "out").iterdir()] == [
        ("metrics.jsonl", "mine")
    ]


def test_a_refused_run_leaves_no_folder(ranks, tmp_path, values):
    assert "speeds" in ranks(2).run(refusal, values | {"balance": {"speeds": [1, 2, 3]}})[0]
    assert not (tmp_path / "out").exists()


@dataclasses.dataclass(frozen=True)
class AllOnOne(Policy):
    """One sample a microbatch, all on one rank; with `rank=None`, wrongly, on the rank that plans."""

    rank: int | None

    def plan(self, workload):
        owner = dist.get_rank() if self.rank is None else self.rank
        everything = [[sample] for sample in range(len(workload.lengths))]
        return Plan.of(everything if rank == owner else [] for rank in range(workload.ranks))


def with_disagreeing_plans(values):
    config = dataclasses.replace(Config.from_dict(values), policy=AllOnOne(None))
    with trainer_for(config) as trainer, pytest.raises(UsageError, match="different plans"):
        next(trainer.steps())


def test_ranks_that_plan_differently_never_update(ranks, values):
    ranks(2).run(with_disagreeing_plans, values)


def stealing_from_a_stalled_rank(values):
    """Rank 1 has all the work, and stalls in its first microbatch until rank 0 has begun the other seven."""
    config = dataclasses.replace(Config.from_dict(values), policy=AllOnOne(1))
    with trainer_for(config) as trainer:
        begun, token = [], torch.zeros(1)

        def pace(*_):
            begun.append(True)
            if dist.get_rank() == 1 and len(begun) == 1:
                dist.send(token, 0)
                dist.recv(token, 0)
            if dist.get_rank() == 0 and len(begun) == 1:
                dist.recv(token, 1)
            if dist.get_rank() == 0 and len(begun) == 7:
                dist.send(token, 1)

        if config.balance.steal:
            trainer.model.register_forward_pre_hook(pace)
        result = next(trainer.steps())
        spans = Counter((span.rank, span.stolen) for span in result.timeline.spans)
        return spans, [parameter.grad.to_local().cpu() for parameter in trainer.model.parameters()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_idle_rank_steals_and_the_gradient_is_unchanged(ranks, values, device):
    values["train"] |= {"device": device, "dtype": "fp32"}
    plain = ranks(2, device).run(stealing_from_a_stalled_rank, values)
    stolen = ranks(2, device).run(stealing_from_a_stalled_rank, values | {"balance": {"steal": True}})
    assert plain[0][0] == {(1, False): 8}
    assert stolen[0][0] == {(0, True): 7, (1, False): 1}
    for (_, expected), (_, got) in zip(plain, stolen, strict=True):
        assert all((a - b).norm() <= 1e-5 * b.norm() for a, b in zip(got, expected, strict=True))


def with_a_slow_gpu(values):
    """Rank 1's host is as quick as ever, and would claim all eight if it did not follow its GPU."""
    config = dataclasses.replace(Config.from_dict(values), policy=AllOnOne(1))
    with trainer_for(config) as trainer:
        steps, finished = trainer.steps(), []
        next(steps)

        def begin(*_):
            assert all(event.query() for event in finished[:-1])
            torch.cuda._sleep(200_000_000 * dist.get_rank())

        trainer.model.register_forward_pre_hook(begin)
        trainer.model.register_forward_hook(
            lambda *_: finished.append(torch.cuda.current_stream().record_event())
        )
        return sum(span.stolen for span in next(steps).timeline.spans)


@pytest.mark.gpu
def test_claims_follow_the_gpu(ranks, values):
    values["train"] |= {"device": "cuda"}
    assert ranks(2, "cuda").run(with_a_slow_gpu, values | {"balance": {"steal": True}})[0] > 0


def with_overflows(values):
    with trainer_for(Config.from_dict(values)) as trainer:
        factor = [1.0]
        trainer.model.register_forward_hook(lambda _, __, output: output * factor[0])
        steps, moved = trainer.steps(), []
        for overflows in [False, True, False] + [True] * (MOST_SKIPS_IN_A_ROW - 1):
            factor[0] = math.inf if overflows and dist.get_rank() == 1 else 1.0
            before = [parameter.to_local().clone() for parameter in trainer.model.parameters()]
            assert ("train/skipped" in next(steps).metrics) == overflows
            after = [parameter.to_local() for parameter in trainer.model.parameters()]
            moved.append(not all(map(torch.equal, before, after)))
        with pytest.raises(OdcError, match="in a row had a non-finite gradient"):
            next(steps)
        return moved


def test_a_non_finite_gradient_on_one_rank_reaches_no_weights(ranks, values):
    values["train"]["steps"] = 20
    for moved in ranks(2).run(with_overflows, values):
        assert moved == [True, False, True] + [False] * (MOST_SKIPS_IN_A_ROW - 1)


def test_an_imported_optimizer_that_cannot_step_is_named(ranks, values):
    values["optim"] = {"type": "torch.optim.SparseAdam"}
    assert "'torch.optim.SparseAdam' failed in its first step" in ranks(1).run(refusal, values)[0]


def warnings_of(values):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        run(values)
    return said.getvalue()


def test_a_run_that_ends_diverged_says_so(ranks, values):
    values["optim"]["lr"], values["train"]["clip_norm"] = 1e38, None
    assert "may have diverged" in ranks(1).run(warnings_of, values)[0]


def test_a_rank_that_is_slow_between_steps_is_waited_for(ranks, tmp_path, values):
    values["optim"] = {"type": "tests.cli.faults.Faulty", "faults": [4]}
    ranks(2).run(run, values | {"comm": {"timeout_s": 3}})
    assert len(read_metrics(tmp_path / "out")) == 3
