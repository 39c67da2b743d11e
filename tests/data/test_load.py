import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pytest

from odc.data import IGNORE, Batches, Tokenizer, cache, tokenizing
from odc.data import load as loading
from odc.errors import UsageError
from tests.data.helpers import byte_level, tokenizer_of, turns

LATE = [{"input_ids": [1] * 10}] * 999 + [{"input_ids": [2] * 11}]


@pytest.fixture
def builds(monkeypatch):
    """The folders that have been tokenized into."""
    folders, write = [], loading.write_dataset
    monkeypatch.setattr(loading, "write_dataset", lambda *args: (folders.append(args[0]), write(*args)))
    return folders


def test_one_sample_just_over_the_limit_late_in_the_file(load):
    cut = load(LATE, max_length=10)
    assert (len(cut), cut.report.truncated, cut[-1].input_ids.tolist()) == (1000, 1, [2] * 10)
    dropped = load(LATE, max_length=10, overlong="drop")
    assert (len(dropped), dropped.report.dropped_overlong) == (999, 1)
    assert (
        str(dropped.report)
        == "999 of 1,000 rows, 9,990 tokens (8,991 trained); 1 dropped as longer than 10 tokens"
    )
    with pytest.raises(UsageError, match=r"line 1000: the sample has 11 tokens, over data\.max_length=10"):
        load(LATE, max_length=10, overlong="error")


def test_rows_that_train_nothing_stay_unless_the_cut_caused_it(load):
    rows = [
        {"input_ids": [1, 2], "labels": [1, IGNORE]},
        {"input_ids": [3, 3, 3, 3], "labels": [IGNORE, IGNORE, IGNORE, 3]},
        {"input_ids": [4]},
        {"input_ids": [5, 6]},
    ]
    dataset = load(rows, max_length=3)
    assert [sample.input_ids[0] for sample in dataset] == [1, 4, 5]
    assert dataset.trained.tolist() == [0, 0, 1]
    assert (dataset.report.untrained, dataset.report.dropped_untrained) == (2, 1)


def test_nothing_left_to_train(load):
    with pytest.raises(UsageError, match=r"nothing is left to train.*needs an assistant turn"):
        load([{"messages": turns("a")}])
    with pytest.raises(UsageError, match=r"nothing is left to train.*Raise data\.max_length"):
        load([{"messages": turns("a", "b")}], max_length=4)


def test_rows_keep_their_order_and_memory_does_not_grow_with_the_file(load, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_IN_FLIGHT", 2**18)
    with (tmp_path / "big.jsonl").open("w") as file:
        file.writelines(f'{{"input_ids": [{n}, 1], "pad": "{"x" * 20_000}"}}\n' for n in range(2000))
    tracemalloc.start()
    dataset = load(tmp_path / "big.jsonl", vocab_size=2000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [sample.input_ids[0] for sample in dataset] == list(range(2000))
    assert peak < (tmp_path / "big.jsonl").stat().st_size / 4


@pytest.mark.parametrize("max_length", [40, 1500])
@pytest.mark.parametrize("layout", [lambda text: {"text": text}, lambda text: {"messages": turns("a", text)}])
def test_only_the_start_of_a_very_long_text_is_tokenized(load, tmp_path, monkeypatch, layout, max_length):
    rows = [layout("The capital is Paris, \u00e9\u65e5 " * 4000), {"messages": turns("yes " * 30_000, "no")}]
    whole = load(rows, max_length=max_length, cache_dir=str(tmp_path / "whole"))
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text: (sizes.append(len(text)), encode(self, text))[1]
    )
    monkeypatch.setattr(tokenizing, "_WHOLE_BYTES", 1001)
    start = load(rows, max_length=max_length)
    assert (start.fingerprint, start.report.findings()) == (whole.fingerprint, whole.report.findings())
    assert start.report.longest == pytest.approx(whole.report.longest, rel=0.05)
    assert max(sizes) < 12_000


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_TOKENS"])
def test_a_sample_that_would_keep_too_much_text_is_refused(load, monkeypatch, limit):
    monkeypatch.setattr(tokenizing, "_WHOLE_BYTES", 1000)
    monkeypatch.setattr(tokenizing, limit, 5000)
    with pytest.raises(UsageError, match=r"line 1: the sample would keep .* Lower data\.max_length"):
        load([{"text": "a " * 10_000}], max_length=10**9)


def test_the_cache_notices_what_changes_the_tokens(load, builds):
    rows = [{"prompt": "a", "completion": "b", "other": "c"}]
    first = load(rows)
    assert load(rows, shuffle=False).fingerprint == first.fingerprint
    assert len(builds) == 1
    changed = [
        load([{**rows[0], "prompt": "z"}]),
        load(rows, columns={"completion": "other"}),
        load(rows, max_length=first.lengths[0].item() - 1),
        load(rows, chat_template="plain"),
        load(rows, chat_template="none"),
        load(rows, tokenizer=tokenizer_of(byte_level(bos=True), None)),
    ]
    assert len({dataset.fingerprint for dataset in [first, *changed]}) == 7


def test_a_large_file_that_keeps_its_size_and_time_is_noticed(load, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_HASHED_BYTES", 0)
    load([{"input_ids": [1, 2]}])
    file = tmp_path / "rows.jsonl"
    before = file.stat()
    file.write_text(file.read_text().replace("2", "3"))
    for _ in range(10**6):  # Until the file system's clock has ticked.
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        if file.stat().st_ctime_ns != before.st_ctime_ns:
            break
    assert load(file)[0].input_ids.tolist() == [1, 3]


def test_callers_that_arrive_together_build_once(load, tmp_path, builds):
    load(LATE, cache_dir=str(tmp_path / "elsewhere"))
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(lambda _: load(tmp_path / "rows.jsonl"), range(4)))
    assert [len(dataset) for dataset in datasets] == [1000] * 4
    assert len(builds) == 2


def test_a_damaged_entry_is_rebuilt_and_the_wait_has_a_deadline(load, tmp_path, monkeypatch):
    load(LATE)
    (labels,) = tmp_path.glob(".cache/*/labels")
    labels.unlink()
    monkeypatch.setattr(cache, "LOCK_TIMEOUT_S", 0.01)
    with filelock.FileLock(labels.parent.with_suffix(".lock")), pytest.raises(UsageError, match="has held"):
        load(LATE)
    assert load(LATE)[-1].labels.tolist() == [2] * 11


def test_a_failed_build_leaves_no_entry(load, tmp_path):
    with pytest.raises(UsageError, match="line 1001"):
        load([*LATE, {}])
    assert not [path for path in (tmp_path / ".cache").iterdir() if path.is_dir()]


def test_where_the_cache_goes(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    load(LATE, cache_dir=None)
    assert list(tmp_path.glob("xdg/odc/rows-*/input_ids"))
    with pytest.raises(UsageError, match=r"Cannot write the cache.*Set data\.cache_dir"):
        load(LATE, cache_dir=str(tmp_path / "rows.jsonl" / "cache"))


def test_chats_load_without_torch(tmp_path, tokenizer):
    tokenizer.save(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "a.csv").write_text("question,answer\na,b\n")
    script = (
        "import sys; from odc.data import *; options = DataOptions(chat_template='plain', cache_dir='.');"
        "load_dataset('a.csv', options, load_tokenizer('tokenizer.json'), None);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)


def test_each_epoch_has_every_sample_once_and_a_short_last_step():
    batches = Batches(10, 4, seed=0, shuffle=True)
    steps = [batches(step) for step in range(1, 7)]
    assert (batches.steps_per_epoch, [len(step) for step in steps]) == (3, [4, 4, 2, 4, 4, 2])
    first, second = np.concatenate(steps[:3]).tolist(), np.concatenate(steps[3:]).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_a_step_depends_on_seed_and_step_alone():
    batches = Batches(100, 8, seed=1, shuffle=True)
    for step in (30, 2, 14, 2):
        assert batches(step).tolist() == Batches(100, 8, seed=1, shuffle=True)(step).tolist()
    assert batches(2).tolist() != Batches(100, 8, seed=2, shuffle=True)(2).tolist()


def test_file_order_and_a_batch_larger_than_the_file():
    assert [Batches(5, 3, 0, False)(step).tolist() for step in (1, 2, 3)] == [[0, 1, 2], [3, 4], [0, 1, 2]]
    assert Batches(5, 8, 0, False)(1).tolist() == [0, 1, 2, 3, 4]


def test_the_report_of_prompts_says_nothing_of_trained_tokens(load):
    assert str(load([{"input_ids": [1, 2, 3]}], kind="prompts").report) == "1 of 1 rows, 3 tokens"
