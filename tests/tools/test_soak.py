"""A short soak. Starting a job takes most of the time, so only the fault runs the real command."""

import json
import shutil

import pytest

from odc.errors import UsageError
from odc.training import Config, train
from tools.soak import delays, faults
from tools.soak.__main__ import main
from tools.soak.compare import compare, read_metrics
from tools.soak.delays import Usage
from tools.soak.recipe import CASES, Recipe

STEPS = 12


def trains(config):
    return train(Config.from_dict(config))


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    recipe = Recipe(tmp_path_factory.mktemp("soak"), seed=1, timeout_s=120)
    recipe.write_rows()
    return recipe


@pytest.fixture(scope="module")
def run(ranks):
    return lambda config: ranks(config["launch"]["ranks"]).run(trains, config)[0]


@pytest.fixture(scope="module")
def reference(recipe, run):
    return run(recipe.reference("reference", CASES["daemon"], STEPS))


@pytest.mark.parametrize("name", ["direct", "hybrid", "split"])
def test_delays_change_no_gradient(recipe, run, reference, name):
    output = run(recipe.disturbed(name, CASES[name], STEPS, "shm"))
    assert compare(output, reference, exact=False).problems == []
    assert delays.count_pauses(output.parent)["microbatch"] > 0
    assert ("split" in delays.count_microbatches(output)) == (name == "split")


@pytest.mark.parametrize("sabotage", ["drop", "double"])
def test_one_wrong_add_is_reported(recipe, run, reference, sabotage):
    output = run(recipe.disturbed(sabotage, CASES["daemon"], STEPS, "shm", sabotage))
    first, weights = compare(output, reference, exact=False).problems
    assert "is the first to differ: train/grad_norm" in first
    assert "final weights differ" in weights


def test_a_rank_is_killed_in_a_save_and_the_run_resumes_to_the_same_bits(recipe, run):
    struck = faults.strike(recipe, 1, faults.Fault("kill", "save", rank=1, transport="shm", steps=5))
    assert struck.problems == []
    assert struck.message == "Error: Rank 1 was killed by SIGKILL."
    assert struck.saved >= 4
    kept = read_metrics(recipe.root / "faults/output")[: struck.saved]
    output = run(faults.last_config(recipe, "shm"))
    assert read_metrics(output)[: struck.saved] == kept  # Their times show that they were not taken again.
    expected = run(recipe.reference("exact", faults.CASE, len(read_metrics(output))))
    assert compare(output, expected, exact=True).problems == []


def test_the_soak_itself_changes_no_bit_on_the_kernels_that_gpus_take(recipe, run):
    case = CASES["deterministic"]
    configs = recipe.disturbed("fused", case, 2, "shm"), recipe.reference("fused-reference", case, 2)
    for config in configs:
        config["train"]["kernels"] = "fused"
    assert compare(*map(run, configs), exact=True).problems == []


def test_a_doubled_step_and_a_lost_number_are_reported(reference, tmp_path):
    output, lines = shutil.copytree(reference, tmp_path / "copy"), read_metrics(reference)
    lines[2]["train/loss"] = None
    (output / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [*lines, lines[-1]]))
    doubled, lost = compare(output, reference, exact=False).problems
    assert "once each" in doubled
    assert lost.startswith("Step 3 ")


def test_growth_is_reported_but_not_warming_up():
    shares = [n / 100 for n in range(101)]
    warms = [(done, Usage(300 + 50 * (done > 0.1), 40)) for done in shares]
    leaks = [(done, Usage(300 + 10 * done, 40 + (done > 0.5))) for done in shares]
    problems = delays.growth(delays.early_and_late({0: warms, 1: leaks}))
    assert [problem[:11] for problem in problems] == ["Rank 1 grew", "Rank 1 went"]


def test_a_rank_that_only_waited_is_not_taken_for_the_cause():
    said = "Error: No answer from rank 2: killed, frozen or cut off. Rank 0 waited 10 s for rank 1 to add."
    assert [bool(faults.blame(said, rank)) for rank in range(3)] == [False, False, True]


def test_the_seed_fixes_the_faults_and_every_kind_meets_every_moment():
    planned = list(faults.draw(25, faults.KINDS, "shm", seed=3))
    assert planned == list(faults.draw(25, faults.KINDS, "shm", seed=3))
    assert len({(fault.kind, fault.moment) for fault in planned}) == 3 * len(faults.KINDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"case": ["hybird"]}, "hybrid"),
        ({"steps": 0}, "nothing to do"),
        ({"transport": "mpi", "case": ["direct"]}, "mapped memory"),
        ({"steps": 3, "sabotage": "drop"}, "--sabotage needs"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        main(**options)
