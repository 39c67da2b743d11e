"""Runs the trainer without its records, and the pieces of the implementations that it must equal."""

import pytest
import torch

from odc.launch.world import World
from odc.training import Config
from odc.training.inputs import load_inputs
from odc.training.trainer import Trainer
from tests.training.checkpoints.helpers import assert_same_weights, changed, crashed_copy, finish
from tests.training.reference import read_metrics

POLICIES = {
    "default": (3, {}),
    "one rank": (1, {}),
    "collective": (3, {"comm": {"transport": "collective"}}),
    "split-all": (3, {"balance": {"type": "split-all"}}),
    "lb-split": (3, {"balance": {"type": "lb-split", "cost": "fitted"}}),
    "stealing": (2, {"balance": {"type": "lb-mini", "steal": True}, "comm": {"accumulate": "direct"}}),
    "hybrid": (4, {"balance": {"type": "local-sort"}, "sharding": {"type": "hybrid", "group_size": 2}}),
}
"""A number of ranks, and sections of the config."""


def trainer_for(values):
    config = Config.from_dict(values)
    return Trainer(config, load_inputs(config), World.form(config.train.device, 60))


def run(values, export=None):
    """Each step's metrics."""
    with trainer_for(values) as trainer:
        history = [result.metrics for result in trainer.steps()]
    if export:
        trainer.model.export(export, torch.float32)
    return history


def inputs_of(values):
    return load_inputs(Config.from_dict(values))


def log_probs(model, ids, labels, temperature=1.0):
    """Of the trained tokens of one sample, from a transformers model."""
    ids, labels = torch.tensor(ids), torch.tensor(labels[1:])
    every = (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1)
    return every.gather(1, ids[1:, None])[labels != -100, 0]


def descend(model, loss, lr):
    """One step of SGD. Returns the gradient's norm."""
    model.zero_grad()
    loss.backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.optim.SGD(trained, lr).step()
    return torch.cat([parameter.grad.flatten() for parameter in trained]).norm().item()


def assert_metrics(got, section, expected):
    named = {f"{section}/{name}": torch.as_tensor(value).item() for name, value in expected.items()}
    assert {name: got[name] for name in named} == pytest.approx(named, rel=1e-5, abs=2e-6)


def assert_resumes(pool, tmp_path, values, after):
    """A run that is cut off after each of the steps `after` ends bit for bit as an unbroken one."""

    def numbers(output):
        lines = read_metrics(output)
        return [{k: v for k, v in line.items() if k.startswith(("train/", "eval/"))} for line in lines]

    values = changed(values, checkpoint={"every": 1, "keep": 9, "resume": True})
    # One microbatch on each of two ranks: the sum of more gradients would depend on their order of arrival.
    values = changed(values, train={"microbatch_tokens": 1000}, balance={"type": "lb-mini"})
    finish(pool, values)
    for step in after:
        output = crashed_copy(tmp_path / "out", tmp_path / f"after-{step}", step)
        assert f"after step {step}" in finish(pool, changed(values, output=output))
        assert numbers(output) == numbers(tmp_path / "out")
        assert_same_weights(output / "final", tmp_path / "out/final")
