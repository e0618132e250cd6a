"""Conversion of a user's options to a plan, shared by the API and every command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedids_base.errors import FedidsError
from fedids_common.model.file import Model
from fedids_common.plan import Plan
from fedids_common.planning.initial_model import inherit_settings
from fedids_common.planning.plugin_settings import PLUGIN_KINDS
from fedids_common.planning.presets import make_plan
from fedids_common.plugins import register_anonymous_plugin
from fedids_flows.labels import load_grouping


def build_plan(
    preset: str = "default", settings: Mapping[str, Any] | None = None, **options: Any
) -> Plan:
    """Override the plan of `preset` with `settings`, then with the `options` that are not None."""
    overrides = {**(settings or {}), **convert_options(options)}
    if (source := overrides.get("initial_model")) is not None:
        model = (
            Model.load(source) if isinstance(source, str | Path) else getattr(source, "model", 0)
        )
        if not isinstance(model, Model):
            raise FedidsError(f"initial_model must be a path or a Detector, got {source!r:.60}.")
        overrides = inherit_settings(model, overrides)
    return make_plan(**{"preset": preset, **overrides})


def convert_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that are not None, with paths read and plug-in objects named."""
    overrides = {key: value for key, value in options.items() if value is not None}
    if isinstance(overrides.get("grouping"), str | Path):
        overrides["grouping"] = load_grouping(overrides["grouping"])
    if isinstance(weights := overrides.get("class_weight"), Mapping):
        overrides["class_weight"] = {str(name): weight for name, weight in weights.items()}
    for kind in PLUGIN_KINDS:
        if not isinstance(overrides.get(kind, ""), str):
            overrides[kind] = register_anonymous_plugin(overrides[kind], kind)
    return overrides
