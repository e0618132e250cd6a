"""The plan of the run that trains the conversation model beside the flow classifier."""

from fedids_common.plan import CONVERSATION_PRESET, Plan

_SETTINGS = {
    "preset": CONVERSATION_PRESET,
    "features": "numeric",
    "table_features": "numeric",
    "network": "mlp-layernorm",
    "hidden": (32, 16),
    "round_rows": 4096,
    "holdout": 0.3,
    "epochs": 3,
    "batch_size": 128,
    "optimiser": "SGD",
    "learning_rate": 0.06,
    "decay": 0.9,
    "momentum": 0.9,
}


def derive_conversation_plan(plan: Plan) -> Plan:
    """Keep the sampling, strategy, guards, compression and masking of `plan`."""
    shared = {"seed", "fraction", "conversation_alert_rate", "aggregation", "own"}
    derived = Plan.model_validate(plan.model_dump(include={*shared, "privacy"}))
    compression = plan.local.model_dump(include={"compression", "top_share"})
    return derived.with_overrides(**_SETTINGS, **compression, rounds=plan.conversation_rounds)
