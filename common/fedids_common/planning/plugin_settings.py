"""The plug-ins that a plan names, and their settings."""

from collections.abc import Mapping
from typing import Any

from fedids_base.errors import FedidsError
from fedids_common.features import parse_features
from fedids_common.features.columns import FEATURES
from fedids_common.features.pipeline import EXTRACTORS
from fedids_common.losses import LOSSES
from fedids_common.plan import Plan
from fedids_common.plugins import NETWORKS, OPTIMISERS, get_default_settings, select_settings
from fedids_common.strategies import STRATEGIES

PLUGIN_KINDS = ("strategy", "network", "features", "optimiser", "loss")


def get_plan_plugins(plan: Plan) -> dict[str, object]:
    """Return the plug-ins that `plan` names, by name. Raise if one is not installed."""
    plugins: dict[str, object] = {}
    if (name := plan.aggregation.strategy) not in STRATEGIES.built_in:
        plugins[name] = STRATEGIES[name]
    if plan.network not in NETWORKS.built_in:
        plugins[plan.network] = NETWORKS[plan.network]
    for features in (plan.features, plan.table_features):
        if (name := parse_features(features)[1]) not in EXTRACTORS:
            plugins[name] = FEATURES[name]
    # The optimisers of torch.optim are validated later, when torch is imported.
    if (name := plan.local.optimiser).lower() not in ("sgd", "adam") and name in OPTIMISERS:
        plugins[name] = OPTIMISERS[name]
    if (name := plan.local.loss) not in LOSSES.built_in or get_default_settings(LOSSES[name]):
        plugins[name] = LOSSES[name]
    return plugins


def apply_settings(plan: Plan, overrides: Mapping[str, Any]) -> Plan:
    """Return `plan` with `overrides`, which can include settings of its plug-ins."""
    fields = plan.to_flat_dict().keys()
    overrides = {name: value for name, value in overrides.items() if value is not None}
    plan = plan.with_overrides(**{name: overrides[name] for name in overrides if name in fields})
    settings: dict[str, Any] = {}
    for plugin in get_plan_plugins(plan).values():
        defaults = get_default_settings(plugin)
        for name, default in defaults.items():
            if name in fields if name in overrides else settings.get(name, default) != default:
                raise FedidsError(f"Two settings are called {name}; rename the plug-in's.")
        settings |= select_settings(plugin, defaults | overrides)
    unknown = {name: overrides[name] for name in overrides if name not in {*fields, *settings}}
    # A plug-in function keeps its own default for a name that is also a field of the plan.
    settings = {name: value for name, value in settings.items() if name not in fields}
    return plan.with_overrides(own=settings or None, **unknown)
