"""The model that a run continues from. A plan names it by its checksum, and never by its path."""

import hashlib
from collections.abc import Mapping
from typing import Any

from fedids_base.errors import FedidsError
from fedids_common.features import get_table_features
from fedids_common.model.file import Model
from fedids_common.plan import Plan
from fedids_common.planning.plugin_settings import get_plan_plugins
from fedids_common.plugins import PluginRegistry, register_plugin, select_settings

# As a plug-in object, the content of the model file also reaches a study's workers.
INITIAL_MODELS = PluginRegistry("initial model", "fedids.models", {}, Model.from_bytes)
_FIXED_SETTINGS = "task", "grouping", "features", "table_features", "extra", "network", "hidden"
_METADATA = {"classes", "prior", "columns", "any_columns", "rounds_features"}


def inherit_settings(model: Model, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Add to `overrides` the settings that the features and weights of `model` depend on."""
    if not model.has_classifier:
        raise FedidsError("initial_model has no classifier to continue from", "leave it out.")
    old = model.header.plan
    fixed = {name: getattr(old, name) for name in _FIXED_SETTINGS}
    if "~" in old.network:  # an object has another name in each call; its tensors are compared
        fixed["network"] = overrides.get("network", old.network)
    requested = old.with_overrides(**{name: overrides.get(name) for name in fixed})
    if old.found.columns:
        requested = requested.with_overrides(features=get_table_features(requested.features))
    for name, expected in fixed.items():
        if (actual := getattr(requested, name)) != expected:
            cause = f"initial_model was trained with {name}={expected!r}, got {actual!r}"
            raise FedidsError(cause, f"leave out {name} or initial_model.")
    defaults: dict[str, Any] = {"dropout": old.dropout}
    for plugin in get_plan_plugins(Plan().with_overrides(**fixed)).values():
        defaults |= select_settings(plugin, old.own)
    name = f"model~{hashlib.sha256(content := model.to_bytes()).hexdigest()[:16]}"
    register_plugin(name, content)
    metadata = old.found.model_dump(include=_METADATA)
    return {**defaults, **overrides, **fixed, **metadata, "initial_model": name}
