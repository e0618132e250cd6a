"""Features from a user's columns: a numeric table, polars expressions, or extra flow columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.features.base import FeatureExtractor
from fedids_common.plugins import PluginRegistry, SettingValue, select_settings
from fedids_common.tensors import Array
from fedids_flows.schema import EXTRA_PREFIX, LABEL_COLUMNS

type Expressions = Sequence[pl.Expr | str]
type Features = Expressions | Callable[..., Expressions]

_LIMIT = 1e15


def _accept_plugin(plugin: Any) -> Features | None:
    return plugin if callable(plugin) or isinstance(plugin, list | tuple) else None


FEATURES = PluginRegistry[Features]("feature set", "fedids.features", {}, _accept_plugin)


def make_numeric_extractor(columns: tuple[str, ...]) -> FeatureExtractor:
    """Use the numeric `columns` of a table that is not a flow log, such as CICIoT2023."""

    def extract_features(table: pl.DataFrame) -> Array:
        return table[list(columns)].cast(pl.Float64).fill_null(0).to_numpy().clip(-_LIMIT, _LIMIT)

    return FeatureExtractor(columns, columns, np.full(len(columns), _LIMIT), extract_features)


def make_log_extractor(columns: tuple[str, ...]) -> FeatureExtractor:
    """Use the numeric `columns` on a signed log scale, which is linear within 1e-6 of zero."""
    linear = make_numeric_extractor(columns)

    def extract_features(table: pl.DataFrame) -> Array:
        return np.asarray(np.arcsinh(linear.extract(table) * 1e6), np.float32)

    return FeatureExtractor(columns, columns, np.arcsinh(linear.limits * 1e6), extract_features)


def make_custom_extractor(name: str, settings: Mapping[str, SettingValue]) -> FeatureExtractor:
    plugin = FEATURES[name]
    try:
        items = plugin(**select_settings(plugin, settings)) if callable(plugin) else plugin
        expressions = [pl.col(item) if isinstance(item, str) else item for item in items]
        names = [expression.meta.output_name() for expression in expressions]
    except (TypeError, AttributeError, pl.exceptions.PolarsError) as error:
        raise FedidsError(
            f"The features are invalid ({str(error).partition('\n')[0]})",
            "pass a list of polars expressions that each make one named column, or a function "
            "without arguments that returns such a list.",
        ) from error
    columns = tuple(dict.fromkeys(n for item in expressions for n in item.meta.root_names()))
    if not columns or LABEL_COLUMNS.keys() & columns:
        cause = f"The features read the columns {list(columns)}"
        raise FedidsError(cause, "make them read the data, and not its label or family.")
    return _make_extractor(columns, names, expressions, _LIMIT)


def map_extra_columns(names: Sequence[str]) -> dict[str, str]:
    """Return the column mapping under which a flow log keeps the extra columns `names`."""
    return {name: EXTRA_PREFIX + name.lower() for name in names}


def add_extra_columns(extractor: FeatureExtractor, names: Sequence[str]) -> FeatureExtractor:
    """Append the columns `names` on a signed log scale, because their range is unknown."""
    columns = tuple(map_extra_columns(names).values())
    expressions = [pl.col(column).cast(pl.Float64).arcsinh() for column in columns]
    extra = _make_extractor(columns, names, expressions, 50)
    return replace(
        extractor,
        required_columns=extractor.required_columns + columns,
        names=extractor.names + extra.names,
        limits=np.concatenate([extractor.limits, extra.limits]),
        extract=lambda flows: np.hstack([extractor.extract(flows), extra.extract(flows)]),
    )


def _make_extractor(
    columns: tuple[str, ...], names: Sequence[str], expressions: Sequence[pl.Expr], limit: float
) -> FeatureExtractor:
    outputs = [item.cast(pl.Float64).alias(f"#{index}") for index, item in enumerate(expressions)]

    def extract_features(flows: pl.DataFrame) -> Array:
        try:
            values = flows.with_columns(outputs)[:, -len(outputs) :].to_numpy()
        except pl.exceptions.PolarsError as error:
            cause = f"The features give no numbers ({str(error).splitlines()[0]})"
            raise FedidsError(cause, "make each expression numeric.") from error
        return np.asarray(np.nan_to_num(values, posinf=0, neginf=0).clip(-limit, limit))

    limits = np.full(len(names), float(limit))
    return FeatureExtractor(columns, tuple(names), limits, extract_features)
