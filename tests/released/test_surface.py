"""A program written against a release keeps working. Each JSON file is what surface.py printed there."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from odc import UsageError
from odc.balance import COST_MODELS, POLICIES
from odc.comm import ACCUMULATORS, TRANSPORTS
from odc.training import OPTIMIZERS, Config
from tests.released.surface import describe

RELEASES = {each.stem: json.loads(each.read_text()) for each in sorted(Path(__file__).parent.glob("*.json"))}


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture(scope="module")
def today():
    return describe()


def test_every_name_entry_option_and_flag_is_still_there(release, today):
    assert not set(release["names"]) - set(today["names"])


def test_every_call_takes_its_arguments_in_their_places_and_needs_no_more(release, today):
    for path, released in release["calls"].items():
        now = today["calls"][path]
        by_position = [[each.rstrip("=") for each in call if each[0] != "*"] for call in (released, now)]
        assert by_position[1][: len(by_position[0])] == by_position[0], path
        assert {each.strip("*=") for each in released} <= {each.strip("*=") for each in now}, path
        required = [{each.lstrip("*") for each in call if each[-1] != "="} for call in (released, now)]
        assert required[1] <= required[0], path


def test_a_plugin_has_no_new_method_to_write(release, today):
    for path, released in release["abstract"].items():
        assert set(today["abstract"][path]) <= set(released), path


def test_every_config_key_keeps_its_default_and_reads_back(release, today):
    def within(released, now):
        return {key: within(released[key], now[key]) for key in released} if type(released) is dict else now

    assert within(release["config"], today["config"]) == release["config"]
    assert json.loads(json.dumps(Config.from_dict(release["config"]).to_dict())) == today["config"]


def test_a_config_gives_and_takes_the_entries_that_it_names():
    config = Config.from_dict({"optim": {"lr": 0.5}, "balance": {"refine": False}})
    entries = {
        "optimizer": OPTIMIZERS.create("sgd"),
        "policy": POLICIES.create("lb-micro"),
        "cost": COST_MODELS.create("tokens"),
        "transport": TRANSPORTS.create("shm"),
        "accumulator": ACCUMULATORS.create("direct"),
        "schedule": dataclasses.replace(config.schedule, lr=0.25),
    }
    assert (config.schedule.lr, config.policy.refine, config.policy_is_auto) == (0.5, False, True)
    for name, entry in entries.items():
        assert getattr(dataclasses.replace(config, **{name: entry}), name) == entry
    arguments = [
        getattr(config, each.rstrip("=")) for each in RELEASES["0.1.0"]["calls"]["odc.training.Config"]
    ]
    assert Config(*arguments).to_dict() == config.to_dict()


def test_a_schedule_from_another_config_leaves_the_optimizer_alone():
    config, other = (Config.from_dict({"optim": each}) for each in ({"type": "sgd"}, {"lr": 0.5}))
    mixed = dataclasses.replace(config, schedule=other.schedule)
    assert (mixed.optimizer, mixed.schedule.lr) == (config.optimizer, 0.5)


class Floored(torch.optim.SGD):
    def __init__(self, params, lr, min_lr=0.125):
        super().__init__(params, lr)


@pytest.mark.parametrize("given", [{"min_lr": 0.5}, {}])
def test_an_optimizer_keeps_an_argument_whose_name_the_schedule_has_taken_since(given):
    config = Config.from_dict({"optim": {"type": f"{__name__}.Floored", "warmup_ratio": 0.25} | given})
    for each in (config, Config.from_dict(config.to_dict())):
        assert (each.optimizer.options, each.optim.min_lr, each.optim.warmup_ratio) == (given, 0, 0.25)


def test_a_plugin_keeps_a_name_that_is_built_in_since(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Mine(OPTIMIZERS.entries()["sgd"]):
        min_lr: float = 0.0

    monkeypatch.setattr(OPTIMIZERS, "_entries", OPTIMIZERS.entries())
    OPTIMIZERS.register("muon")(Mine)
    assert Config.from_dict({"optim": {"type": "muon", "min_lr": 0.5}}).optimizer == Mine(min_lr=0.5)
    for name in ("muon", "sgd"):
        with pytest.raises(UsageError, match="already registered"):
            OPTIMIZERS.register(name)(Mine)


def test_installed_plugins_are_imported_only_for_a_name_that_may_be_theirs(monkeypatch):
    monkeypatch.setattr("odc.registry._load_entry_points", load := mock.Mock())
    Config.from_dict({}).to_dict()
    load.assert_not_called()
    Config.from_dict({"optim": "muon"})
    load.assert_called()
