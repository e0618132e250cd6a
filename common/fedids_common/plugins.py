"""Registries of the names that a plan can use: built in, entry points, or registered objects.

A plan contains only names and scalars, so a server can select a site's code but cannot supply any.
"""

import hashlib
import inspect
import pickle
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedids_base.errors import FedidsError, escape_control_characters

type SettingValue = bool | int | float | str

_registered: dict[str, Any] = {}  # this process's plug-in objects, by generated name


class PluginRegistry[T](Mapping[str, T]):
    """A registry in which `built_in` takes precedence. `adapt` returns None for a bad plug-in."""

    def __init__(
        self, kind: str, group: str, built_in: Mapping[str, T], adapt: Callable[[Any], T | None]
    ) -> None:
        self.kind, self.group, self.built_in, self._adapt = kind, group, built_in, adapt

    def __getitem__(self, name: str) -> T:
        if name in self.built_in:
            return self.built_in[name]
        if name not in self and "~" in name:
            cause = f"The {self.kind} {format_plugin_name(name)} is an object of another process"
            raise FedidsError(cause, f"pass it again as {self.kind}=.")
        if name not in self:
            remedy = f"choose from {', '.join(self)}, or install the plug-in that adds it."
            raise FedidsError(f"There is no {self.kind} called {name!r}; {remedy}")
        plugin = _registered[name] if name in _registered else _load_plugin(self.group, name)
        if (adapted := self._adapt(plugin)) is None:
            cause = f"{format_plugin_name(name)} is not a valid {self.kind}"
            raise FedidsError(cause, "see Plug-ins in docs/python.md.")
        return adapted

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in _registered or name in _get_entry_points(self.group)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.built_in, *sorted(_get_entry_points(self.group))]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def register_anonymous_plugin(plugin: object, kind: str) -> str:
    """Register `plugin` under a random name, so that no cache of its earlier code is reused."""
    stem = get_object_name(plugin) if callable(plugin) else kind
    name = f"{re.sub(r'\W', '', stem)[:40]}~{secrets.token_hex(4)}"
    register_plugin(name, plugin)
    return name


def get_object_name(plugin: object) -> str:
    """Return the name of a function, partial or class, or the class name of an instance."""
    return getattr(getattr(plugin, "func", plugin), "__name__", type(plugin).__name__)


def register_plugin(name: str, plugin: object) -> None:
    _registered[name] = plugin


def format_plugin_name(name: str) -> str:
    return escape_control_characters(name.partition("~")[0])


def serialize_plugins(names: Iterable[str]) -> bytes:
    """Pickle the registered objects in `names` for local workers. Never send this to a peer."""
    if not (objects := {name: _registered[name] for name in names if name in _registered}):
        return b""
    import cloudpickle

    try:
        return pickle.dumps((sys.path, cloudpickle.dumps(objects)))
    except (TypeError, pickle.PicklingError) as error:
        cause = f"Cannot pickle {', '.join(map(format_plugin_name, objects))} ({error})"
        raise FedidsError(cause, "define the plug-in in a module.") from error


def deserialize_plugins(content: bytes) -> None:
    if content:
        directories, objects = pickle.loads(content)
        sys.path += [directory for directory in directories if directory not in sys.path]
        _registered.update(pickle.loads(objects))


def compute_plugin_checksums(name: str) -> list[str]:
    """Hash the version and source of each installed package that provides the plug-in `name`.

    The version alone would miss edits to a package that is installed in editable mode.
    """
    checksums = []
    for entry in entry_points(name=name):
        if entry.group.startswith("fedids.") and (spec := find_spec(entry.module.split(".")[0])):
            directories = map(Path, spec.submodule_search_locations or ())
            paths = sorted(path for directory in directories for path in directory.rglob("*.py"))
            digest = hashlib.sha256(entry.dist.version.encode() if entry.dist else b"")
            for path in paths or [Path(str(spec.origin))]:
                digest.update(path.read_bytes())
            checksums.append(digest.hexdigest())
    return sorted(checksums)


def get_default_settings(plugin: object) -> dict[str, SettingValue]:
    """Return the defaults in `plugin.settings`, or of a function's keyword-only parameters."""
    if not callable(plugin):
        return dict(getattr(plugin, "settings", {}))
    return {
        name: param.default
        for name, param in inspect.signature(plugin).parameters.items()
        if param.kind is param.KEYWORD_ONLY and type(param.default) in (bool, int, float, str)
        if name != "lr"  # the plan sets it
    }


def select_settings(plugin: object, values: Mapping[str, SettingValue]) -> dict[str, SettingValue]:
    """Return the `values` that `plugin` declares. Each must have the type of its default."""
    selected = {}
    for name, default in get_default_settings(plugin).items() if values else ():
        if name in values:
            value, expected = values[name], type(default)
            selected[name] = float(value) if (type(value), expected) == (int, float) else value
            if type(selected[name]) is not expected:
                raise FedidsError(f"{value!r} is not a valid {name}: expected {expected.__name__}.")
    return selected


def _as_factory(plugin: Any) -> Callable[..., Any] | None:
    """Reject a network or optimiser instance, because each site must construct its own."""
    is_instance = hasattr(plugin, "state_dict") and not isinstance(plugin, type)
    return plugin if callable(plugin) and not is_instance else None


# These are defined here so that a plan can be validated without torch. training.architecture and
# training.optimiser construct the built-in ones.
NETWORKS = PluginRegistry[Callable[..., Any] | None](
    "network", "fedids.networks", dict.fromkeys(("mlp", "mlp-layernorm", "residual")), _as_factory
)
OPTIMISERS = PluginRegistry("optimiser", "fedids.optimisers", {}, _as_factory)


@cache
def _get_entry_points(group: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=group)}


def _load_plugin(group: str, name: str) -> Any:
    try:
        return _get_entry_points(group)[name].load()
    except Exception as error:  # importing its module can raise anything
        cause = f"Cannot load the plug-in {name} ({type(error).__name__}: {error})"
        raise FedidsError(cause, "reinstall it.") from error
