"""Named plans. `exp1` to `exp3` are the paper's; `default` is for deployment."""

from typing import Any, NamedTuple

from fedids_base.errors import FedidsError, get_choice
from fedids_common.features import get_table_features
from fedids_common.plan import Plan
from fedids_common.planning.plugin_settings import apply_settings
from fedids_common.planning.validation import (
    validate_objective,
    validate_private_plan,
    validate_secure_plan,
)
from fedids_common.strategies import STRATEGIES


class Preset(NamedTuple):
    plan: Plan
    # The other fields configure a local federation.
    clients: int
    alpha: float
    subset: int | None = None


_DEFAULT = Plan().with_overrides(
    features="behaviour",
    table_features="binned:numeric-log",
    network="mlp-layernorm",
    novelty=True,
    conversation_alert_rate=0.02,
    max_rows=100_000,
    round_rows=4096,
    holdout=0.1,
    epochs=3,
    optimiser="SGD",
    learning_rate=0.02,
    decay=0.9,
    momentum=0.9,
    balance=True,
    stand_ins=1,
    rounds=40,
    strategy="fedavgm",
    server_momentum=0.7,
    smoothing=0.9,
    update_limit=2,
    guards=True,
)
# The algorithm of McMahan et al. (2017), on the default preset's features and network.
_FEDAVG = _DEFAULT.with_overrides(
    max_rows=1_000_000,
    round_rows=1_000_000,
    learning_rate=0.1,
    decay=0,
    momentum=0,
    balance=False,
    stand_ins=0,
    strategy="fedavg",
    smoothing=0,
    update_limit=1e30,
    conversation_alert_rate=0,
    guards=False,
)
# Adaptive optimisers move every parameter by about `learning_rate` in each step, however small
# its gradient is, so their updates are far longer than SGD's.
_ADAPTIVE_LIMIT_PER_RATE = 4000
# Overrides for differential privacy, whose noise favours a few large steps.
_PRIVATE = {"novelty": False, "epochs": 1, "batch_size": 256, "learning_rate": 0.1}
_PRIVATE |= {"conversation_alert_rate": 0}
_DITTO_PROXIMAL = 0.1  # at FedProx's 0.01, a site's model would learn little from the others
# Overrides for the anomaly task. Quantile bins would clip the values that no benign row has.
_ANOMALY = {"loss": "mse", "hidden": (64, 16, 64), "table_features": "asinh", "holdout": 0.2}
_ANOMALY |= {"optimiser": "Adam", "learning_rate": 0.01, "balance": False}
_ANOMALY |= {"strategy": "fedavg", "smoothing": 0, "conversation_alert_rate": 0}
_EXP1 = Plan().with_overrides(features="paper", network="mlp", dropout=0.3)
_EXP2 = Plan().with_overrides(
    features="paper",
    network="residual",
    hidden=(128, 64, 32, 16),
    optimiser="SGD",
    learning_rate=0.01,
    momentum=0.9,
    rounds=100,
    fraction=0.1,
)

PRESETS = {
    "default": Preset(_DEFAULT, clients=5, alpha=0.5),
    "fedavg": Preset(_FEDAVG, clients=5, alpha=0.5),
    "exp1": Preset(_EXP1, clients=5, alpha=0.5, subset=10_000),
    "exp2": Preset(_EXP2, clients=20, alpha=0.1, subset=10_000),
    "exp3": Preset(_EXP2.with_overrides(task="four-class"), clients=20, alpha=0.1, subset=10_000),
}


def fit_update_limit(plan: Plan) -> float:
    """Return the `update_limit` of `plan`, raised if its optimiser needs a higher one."""
    local = plan.local
    gain = {"sgd": 0, "rmsprop": 1 / (1 - local.momentum)}.get(local.optimiser.lower(), 1)
    return max(plan.aggregation.update_limit, _ADAPTIVE_LIMIT_PER_RATE * local.learning_rate * gain)


def make_plan(preset: str = "default", **overrides: Any) -> Plan:
    """Build and validate the plan of `preset`, with the `overrides` that are not None."""
    if overrides.get("rounds") == 0:
        raise FedidsError("A run needs at least one round, got 0", "raise --rounds.")
    if isinstance(overrides.get("features"), str) and not overrides.get("table_features"):
        overrides["table_features"] = get_table_features(overrides["features"])
    if overrides.get("epsilon") is not None:
        overrides = _PRIVATE | {k: value for k, value in overrides.items() if value is not None}
    if overrides.get("strategy") == "ditto" and overrides.get("proximal") is None:
        overrides["proximal"] = _DITTO_PROXIMAL
    if isinstance(overrides.get("local_parameters"), str):
        overrides["local_parameters"] = [overrides["local_parameters"]]
    if overrides.get("task") == "anomaly":
        overrides = _ANOMALY | {k: value for k, value in overrides.items() if value is not None}
    base_plan = get_choice("preset", preset, PRESETS).plan
    plan = apply_settings(base_plan, {"preset": preset} | overrides)
    if overrides.get("update_limit") is None:
        plan = plan.with_overrides(update_limit=fit_update_limit(plan))
    if plan.local.compression == "top-k" and STRATEGIES[name := plan.aggregation.strategy].combine:
        cause = f"With top-k most sites send 0 for each parameter, so {name} would select 0"
        raise FedidsError(cause, "use compression=8-bit.")
    if plan.local_parameters and plan.aggregation.strategy == "ditto":
        raise FedidsError("Ditto keeps a whole model at each site", "leave out local_parameters.")
    validate_private_plan(plan)
    validate_objective(plan)
    validate_secure_plan(plan)
    return plan
