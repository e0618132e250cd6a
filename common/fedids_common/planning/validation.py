"""Checks that a plan is compatible with secure aggregation and differential privacy."""

from fedids_base.errors import FedidsError
from fedids_common.features import parse_features
from fedids_common.features.trees import BoostedTrees
from fedids_common.losses import LOSSES
from fedids_common.masking.graph import MIN_SITES
from fedids_common.plan import Plan
from fedids_common.strategies import STRATEGIES


def validate_secure_plan(plan: Plan, site_count: int | None = None) -> None:
    """Raise if a secure `plan` needs individual replies, or samples too few of `site_count`."""
    if not plan.privacy.secure:
        return
    if plan.compresses:
        cause = f"--secure masks every value, so compression={plan.local.compression} has no effect"
        raise FedidsError(cause, "remove the compression setting or --secure.")
    if STRATEGIES[name := plan.aggregation.strategy].combine:
        cause = f"The {name} strategy needs individual updates, which --secure hides"
        raise FedidsError(cause, "choose one that averages them, such as fedavgm.")
    if STRATEGIES[name].select:
        cause = "The strategy selects its sites by row counts and losses, which --secure hides"
        raise FedidsError(cause, "remove its `select` hook or --secure.")
    if size := plan.aggregation.buffer_size:
        cause = f"buffer_size={size} weights individual updates, which --secure hides"
        raise FedidsError(cause, "remove the buffer_size setting or --secure.")
    for name in (plan.features, plan.table_features):
        if (stage := parse_features(name)[0]) and not stage.is_additive:
            cause = f"The {name} features need each site's least and greatest values"
            raise FedidsError(f"{cause}, which --secure hides", "choose other --features.")
        if isinstance(stage, BoostedTrees):
            cause = f"The sums of the {name} features can single out one site's rows"
            raise FedidsError(f"{cause}, which --secure must hide", "choose other --features.")
    if site_count and (sample_size := plan.get_sample_size(site_count)) < MIN_SITES:
        cause = f"--secure needs at least {MIN_SITES} sites in each round, got {sample_size}"
        raise FedidsError(cause, "add sites." if site_count < MIN_SITES else "raise --fraction.")


def validate_private_plan(plan: Plan) -> None:
    """Raise if a private `plan` has a setting that the privacy guarantee does not cover."""
    allowed_values: dict[str, list[object]] = {
        "features": ["behaviour", "basic"],
        "extra": [()],
        "task": ["binary", "four-class"],
        "network": ["mlp-layernorm"],
        "dropout": [0],
        "optimiser": ["sgd", "adam"],
        "loss": ["cross-entropy", "focal"],  # a plug-in could keep state about a row
        "novelty": [False],
        "conversation_alert_rate": [0],
    }
    if plan.privacy.epsilon and plan.aggregation.strategy == "ditto":
        cause = "The budget of --epsilon does not cover the second model that ditto trains"
        raise FedidsError(cause, "personalise with local_parameters.")
    settings = plan.to_flat_dict() | {"optimiser": plan.local.optimiser.lower()}
    for name, allowed in allowed_values.items():
        if plan.privacy.epsilon and settings[name] not in allowed:
            expected = " or ".join(map(str, allowed))
            raise FedidsError(f"--epsilon needs {name} to be {expected}, got {settings[name]}.")


def validate_objective(plan: Plan) -> None:
    """Raise if the task of `plan` does not support its loss, class weights or features."""
    loss = plan.local.loss
    if loss in LOSSES.built_in and (loss == "mse") != plan.is_anomaly:
        cause = f"loss={loss} does not support task={plan.task}"
        raise FedidsError(cause, "use mse for the anomaly task, and only for it.")
    if loss == "focal" and (isinstance(gamma := plan.own.get("gamma", 0), str) or gamma < 0):
        raise FedidsError(f"loss=focal needs a gamma of 0 or more, got {gamma!r}.")
    if not plan.is_anomaly:
        return
    encodings = (parse_features(name)[0] for name in (plan.features, plan.table_features))
    if plan.local.class_weight or any(isinstance(stage, BoostedTrees) for stage in encodings):
        cause = "class_weight and the trees features need attacks, and task=anomaly trains on none"
        raise FedidsError(cause, "remove that setting.")
    if not plan.holdout:
        raise FedidsError("task=anomaly sets its threshold on validation sets", "raise holdout.")
