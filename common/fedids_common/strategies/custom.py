"""Conversion of a plug-in strategy's results to float32, and its validation before training."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedids_base.errors import FedidsError
from fedids_common.plan import MIN_ROWS, Plan
from fedids_common.plugins import format_plugin_name
from fedids_common.strategies.base import Global, Local, Round, SiteVectors, Strategy, Trained
from fedids_common.tensors import Array, Tensors, compute_l2_norm
from fedids_common.updates.update import Update


def wrap_custom_strategy(plugin: Any) -> Strategy | None:
    if not isinstance(plugin, Strategy):
        return None

    def convert_exchanges(tensors: Tensors, source: str) -> Tensors:
        if tensors.keys() != set(names := list(plugin.exchanges)):
            raise FedidsError(f"{source} must have the `exchanges` {names}, got {list(tensors)}.")
        return {name: _to_float32(tensors[name]) for name in names}

    def call_after(plan: Plan, model: Global, kept: Tensors, trained: Trained) -> Local:
        local = _require_type(plugin.after(plan, model, kept, trained), Local, "after")
        extra = convert_exchanges(local.extra, "The `extra` that `after` returns")
        return Local(_to_float32(local.parameters), extra, _convert_tensors(local.kept))

    def call_advance(model: Global, this: Round) -> Global:
        model = _require_type(plugin.advance(model, this), Global, "advance")
        shared = convert_exchanges(model.shared, "The `shared` that `advance` returns")
        return Global(_to_float32(model.parameters), shared, _convert_tensors(model.private))

    combine = plugin.combine
    call_combine = (lambda plan, vectors: _to_float32(combine(plan, vectors))) if combine else None
    return replace(plugin, after=call_after, advance=call_advance, combine=call_combine)


def validate_strategy(strategy: Strategy, plan: Plan, model: Global) -> None:
    """Run one synthetic round. In a real one, sites would hide the traceback and be excluded."""

    def require_condition(condition: bool, problem: str) -> None:
        if not condition:
            name = format_plugin_name(plan.aggregation.strategy)
            raise FedidsError(f"The strategy {name} is invalid: {problem}.")

    def require_shapes(hook: str, *vectors: Array) -> None:
        for shape in (vector.shape for vector in vectors):
            require_condition(shape == start.shape, f"`{hook}` returns {shape}, not {start.shape}")

    start, row_count, site_count = model.parameters, 20 * MIN_ROWS, 3
    delta = np.random.default_rng(0).normal(size=len(start))
    parameters = _to_float32(start + 0.01 * delta / compute_l2_norm(delta))
    strategy.before(plan, model, {})
    local = strategy.after(plan, model, {}, Trained(parameters, 10, plan.local.learning_rate))
    require_shapes("after", local.parameters, *local.extra.values())
    distance, limit = compute_l2_norm(local.parameters - start), plan.aggregation.update_limit
    require_condition(
        distance < max(limit, compute_l2_norm(start) / 2),
        f"`after` must return weights within update_limit ({limit:g}) of the model's, got a "
        f"distance of {distance:.3g} (other vectors belong in `extra`)",
    )
    summands = strategy.summands(plan, model, Update(local.parameters, row_count, local.extra))
    missing = sorted(set(strategy.exchanges) - summands.keys()) if plan.privacy.secure else []
    require_condition(not missing, f"--secure checks the sums of {missing}, which `summands` omits")
    names = [f"site-{index:02}" for index in range(1, site_count + 1)]
    vectors = SiteVectors([local.parameters] * site_count, names, [row_count] * site_count)
    average = strategy.combine(plan, vectors) if strategy.combine else local.parameters
    require_shapes("combine", average)
    sums = {name: site_count * np.asarray(term, float) for name, term in summands.items()}
    this = Round(plan, average, sums, site_count, site_count * row_count, site_count)
    model = strategy.advance(model, this)
    require_shapes("advance", model.parameters, *model.shared.values())


def _require_type[T](result: object, expected: type[T], hook: str) -> T:
    if not isinstance(result, expected):
        actual = type(result).__name__
        raise FedidsError(f"`{hook}` must return a fedids.{expected.__name__}, got {actual}.")
    return result


def _to_float32(values: Array) -> Array:
    return np.asarray(values, np.float32)


def _convert_tensors(tensors: Tensors) -> Tensors:
    return {name: _to_float32(values) for name, values in tensors.items()}
