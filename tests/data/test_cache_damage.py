import json
import shutil

import pytest

from odc.data import cache

ROWS = [{"text": "a b c"}, {"text": "The capital is Paris"}]


def contents(dataset):
    return [(item.input_ids.tolist(), item.labels.tolist()) for item in dataset], dataset.place(1)


@pytest.mark.parametrize("name", ["labels", "input_ids", "index", "places", "about.json", "manifest.json"])
def test_a_zeroed_file_is_built_again(load, tmp_path, caplog, name):
    expected = contents(load(ROWS))
    (file,) = tmp_path.glob(f".cache/*/{name}")
    file.write_bytes(bytes(file.stat().st_size))
    assert contents(load(ROWS)) == expected
    assert "is damaged" in caplog.text


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """`entry()` gives a cached file that counts as large, and how often it has been built."""
    monkeypatch.setattr(cache, "_HASHED_BYTES", 0)
    monkeypatch.setattr(cache, "_BLOCK", 4)
    builds = []

    def build(folder):
        builds.append((folder / "file").write_bytes(b"a" * 10_000))

    return lambda: (cache.cached(str(tmp_path), "entry", 1, build) / "file", len(builds))


def rewrite(file, content, changed_by):
    """Write to a cached file, and make its change time seem to have moved by `changed_by`."""
    file.write_bytes(content)
    manifest = json.loads(file.with_name("manifest.json").read_text())
    manifest["file"]["changed"] = file.stat().st_ctime_ns - changed_by
    file.with_name("manifest.json").write_text(json.dumps(manifest))


def test_a_large_file_that_was_written_to_is_read_through(entry):
    rewrite(entry()[0], b"a" * 10 + b"b" + b"a" * 9989, changed_by=1)
    assert entry()[1] == 2


def test_a_large_file_whose_end_was_lost_in_a_crash_is_noticed(entry):
    rewrite(entry()[0], b"a" * 9999 + b"\0", changed_by=0)
    assert entry()[1] == 2


def test_a_copy_of_an_entry_is_trusted(entry, tmp_path):
    folder = entry()[0].parent
    shutil.copytree(folder.rename(tmp_path / "moved"), folder)
    assert entry()[1] == 1


@pytest.mark.parametrize("manifest", ["{}", "[1]", "0", '{"file": 1}', '{"file": {}}'])
def test_a_manifest_of_another_shape_is_not_trusted(entry, manifest):
    entry()[0].with_name("manifest.json").write_text(manifest)
    assert entry()[1] == 2
