import sys
from dataclasses import dataclass

import pytest

from odc import UsageError
from odc.registry import Registry, load_plugins


class Shape:
    pass


@dataclass(frozen=True)
class Circle(Shape):
    radius: float = 1.0


@pytest.fixture
def shapes():
    registry = Registry("shape", Shape)
    registry.register("circle")(Circle)
    return registry


def test_an_entry_is_made_from_a_name_a_mapping_or_itself(shapes):
    assert shapes.create("circle") == Circle()
    assert shapes.create({"type": "circle", "radius": "1e-5"}) == Circle(1e-5)
    assert shapes.create(Circle(2)) == Circle(2)
    assert shapes.create(shapes.describe(Circle(3))) == Circle(3)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("circel", "draw: unknown shape 'circel'. Did you mean 'circle'?"),
        ("x", "Choose from: circle."),
        ({"type": "circle", "radios": 1}, "Unknown key draw.radios. Did you mean 'radius'?"),
        ({"type": "circle", "radius": "wide"}, "draw.radius='wide': input should be a valid number"),
        ({"radius": 1}, "`type` must name the shape"),
        (7, "expected the shape's name, got 7"),
    ],
)
def test_a_mistake_is_named(shapes, choice, message):
    with pytest.raises(UsageError) as caught:
        shapes.create(choice, "draw")
    assert message in str(caught.value)


def test_an_instance_that_is_not_registered_is_described(shapes):
    assert Registry("shape", Shape).describe(Circle(3)) == {"type": f"{__name__}.Circle", "radius": 3}
    assert shapes.describe(Shape()) == {"type": f"{__name__}.Shape"}
    with pytest.raises(UsageError, match="no instance of Shape"):
        shapes.describe("circle")


def test_only_new_frozen_dataclasses_register(shapes):
    with pytest.raises(UsageError, match="already registered"):
        shapes.register("circle")(Circle)
    with pytest.raises(UsageError, match="frozen=True"):
        shapes.register("oval")(type("Oval", (Circle,), {}))


def test_an_installed_plugin_is_found_by_its_entry_point(shapes, tmp_path, monkeypatch):
    info = tmp_path / "discs-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: discs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[odc.plugins]\ndiscs = discs\n")
    (tmp_path / "discs.py").write_text(
        f"from {__name__} import SHAPES, Circle\nSHAPES.register('disc')(Circle)"
    )
    monkeypatch.setattr(sys.modules[__name__], "SHAPES", shapes, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert shapes.create("disc") == Circle()


def test_a_plugin_file_runs_once(tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(f"with open({str(tmp_path / 'runs')!r}, 'a') as file: file.write('x')")
    load_plugins([str(plugin), str(plugin)])
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize("plugin", ["no_such_module", "no/such/file.py", "../up", ""])
def test_a_missing_plugin_is_named(plugin):
    with pytest.raises(UsageError, match=f"cannot import {plugin!r}"):
        load_plugins([plugin])
