"""Named, replaceable parts. An entry is a name plus a frozen dataclass of its options."""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from odc.errors import UsageError, suggest

__all__ = ["Registry"]

ENTRY_POINT_GROUP = "odc.plugins"
_LATER_ENTRIES = {("optimizer", "muon"), ("transport", "nvshmem")}
"""Built-in ones since the first release. A plugin may have had the name before, and so takes it over."""

T = TypeVar("T")
EntryType = TypeVar("EntryType", bound=type)


class Registry(Generic[T]):
    """The entries of one kind, such as balancing policies, each a subclass of `base`."""

    def __init__(self, kind: str, base: type) -> None:
        self.kind = kind
        self._base = base
        self._entries: dict[str, type[T]] = {}

    def register(self, name: str) -> Callable[[EntryType], EntryType]:
        """Class decorator that adds a frozen dataclass under `name`. Its fields are its options."""

        def add(entry: EntryType) -> EntryType:
            params = vars(entry).get("__dataclass_params__")
            if params is None or not params.frozen or not issubclass(entry, self._base):
                raise UsageError(
                    f"The {self.kind} {name!r} must subclass {self._base.__name__} and have "
                    "@dataclass(frozen=True) below the line that registers it."
                )
            taken = self._entries.get(name)
            if taken and not ((self.kind, name) in _LATER_ENTRIES and taken.__module__.startswith("odc.")):
                raise UsageError(f"The {self.kind} {name!r} is already registered by {taken.__module__}.")
            self._entries[name] = cast(type[T], entry)
            return entry

        return add

    def entries(self) -> dict[str, type[T]]:
        """Every entry by name, those of installed plugins included."""
        _load_entry_points()
        return dict(self._entries)

    def create(self, choice: str | Mapping[str, Any] | T, where: str = "", siblings: type | None = None) -> T:
        """The entry that `choice` describes: a name, `{"type": name, **options}`, or an entry itself.

        `where` is the config key or argument that `choice` came from, and `siblings` the dataclass of
        any other keys found there. Both serve error messages.
        """
        prefix = f"{where}: " if where else ""
        if isinstance(choice, str):
            choice = {"type": choice}
        if not isinstance(choice, Mapping):
            if not isinstance(choice, self._base):
                raise UsageError(f"{prefix}expected the {self.kind}'s name, got {choice!r}.")
            return choice
        options = dict(choice)
        name = options.pop("type", None)
        if not isinstance(name, str):
            raise UsageError(f"{prefix}`type` must name the {self.kind}. {suggest('', self.entries())}")
        if (entry := find_entry(self, name)) is None:
            raise UsageError(f"{prefix}unknown {self.kind} {name!r}. {suggest(name, self._entries)}")
        return validate(entry, options, where or name, siblings)

    def describe(self, entry: T) -> dict[str, Any]:
        """The inverse of `create`: `{"type": name, **options}`.

        An instance of a class that is not registered goes by that class's full name, for the record only.
        """
        kind = type(entry)
        if not isinstance(entry, self._base):
            raise UsageError(f"Cannot describe {entry!r}: it is no instance of {self._base.__name__}.")
        names = (name for name, cls in self._entries.items() if cls is kind)
        fields = option_fields(entry) if dataclasses.is_dataclass(kind) else []
        options = {field.name: getattr(entry, field.name) for field in fields}
        return {"type": next(names, f"{kind.__module__}.{kind.__qualname__}"), **options}


def find_entry(registry: Registry[T], name: str) -> type[T] | None:
    """Installed plugins are imported only if one may have that name."""
    if name not in registry._entries or (registry.kind, name) in _LATER_ENTRIES:
        _load_entry_points()
    return registry._entries.get(name)


def option_fields(entry: Any) -> list[dataclasses.Field[Any]]:
    """The fields of a dataclass, or of its instance, that a user may set."""
    return [field for field in dataclasses.fields(entry) if field.init]


def validate(cls: type[T], options: Mapping[str, Any], where: str, siblings: type | None = None) -> T:
    """Build the dataclass `cls` from a user's `options`, found under the key `where`."""
    known = [field.name for field in option_fields(cls)]
    for key in options:
        if key not in known:
            known += ["type", *(field.name for field in option_fields(siblings))] if siblings else []
            raise UsageError(f"Unknown key {where}.{key}. {suggest(str(key), known)}")

    import pydantic

    # Options alone, as in `cost: {crossover: 100}`, are those of the default entry.
    options = dict(options)
    for field in option_fields(cls):
        if isinstance(field.default, str) and isinstance(options.get(field.name), Mapping):
            options[field.name] = {"type": field.default, **options[field.name]}
    try:
        entry = _adapter(cast(Any, cls)).validate_python(options)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), UsageError):
            raise cause from None
        key = ".".join([where, *map(str, first["loc"][:1])])
        if first["type"] == "missing" and len(first["loc"]) == 1:
            raise UsageError(f"{key} is required.") from None
        # A union reports one problem for each of its members.
        problems = dict.fromkeys(e["msg"] for e in error.errors() if e["loc"][:1] == first["loc"][:1])
        if first["type"] == "missing":
            problems = {"it has too few items": None}
        reason = ", or ".join(problem[0].lower() + problem[1:] for problem in problems)
        reason = reason.replace("a valid tuple", "a list, written as [a, b]")
        raise UsageError(f"{key}={first['input']!r}: {reason}.") from None
    for key, value in options.items():
        # pydantic reads it as 0 or 1.
        if isinstance(value, bool) and not isinstance(getattr(entry, key), bool):
            raise UsageError(f"{where}.{key}={str(value).lower()}: input should be a number.")
    return entry


@cache
def _adapter(cls: Any) -> Any:
    """Building one takes far longer than using it."""
    import pydantic

    return pydantic.TypeAdapter(cls)


def load_plugins(plugins: Iterable[str]) -> None:
    """Import each plugin, a module name or the path of a `.py` file, so that it registers its entries."""
    for plugin in plugins:
        try:
            if plugin.endswith(".py"):
                _import_file(Path(plugin))
            else:
                _import_module(plugin)
        except (ImportError, OSError, SyntaxError) as error:
            raise UsageError(f"plugins: cannot import {plugin!r}: {error}") from error


def _import_module(name: str) -> None:
    # The `odc` script, unlike `python -m odc`, does not start with the working directory on its path.
    if "" not in sys.path:
        sys.path.append("")
    if not all(part.isidentifier() for part in name.split(".")):
        raise ImportError("it is neither a module name nor the path of a .py file")
    importlib.import_module(name)


def _import_file(path: Path) -> None:
    path = path.resolve(strict=True)
    name = "odc_plugin_" + "_".join(path.with_suffix("").parts[1:]).replace(".", "_")
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _load_entry_points() -> None:
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except ImportError as error:
            raise UsageError(f"The installed plugin {entry_point.name!r} does not import: {error}") from error
