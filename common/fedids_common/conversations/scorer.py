"""Scores of conversations under a trained model, and the reasons for a high score in words."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from polars import col

from fedids_common.features.conversation import FEATURES, IS_STEADY
from fedids_common.model.file import Model
from fedids_common.tensors import Array

MAX_REASONS = 3


class _Reason(NamedTuple):
    applies: pl.Expr
    text: pl.Expr
    ordinary: dict[str, float]  # the values that would remove the reason


_SECONDS = col("period").exp()
_PERIOD = (
    pl.when(_SECONDS < 2)
    .then(pl.format("{} seconds", _SECONDS.round(1)))
    .when(_SECONDS < 120)
    .then(pl.format("{} seconds", _SECONDS.round().cast(pl.Int64)))
    .otherwise(pl.format("{} minutes", (_SECONDS / 60).round().cast(pl.Int64)))
)
_REASONS = (
    _Reason(
        col("unnamed") == 1,
        pl.lit("no look-up returned its address"),
        {"named": 1, "unnamed": 0},
    ),
    _Reason(
        (col("sends_dns") == 1) & (col("first_lookup") == 0) & (col("lookups") < 0.2),
        pl.lit("the device calls it without a DNS query"),
        {"first_lookup": 1, "lookups": 1},
    ),
    _Reason(
        IS_STEADY,
        pl.format("its calls come steadily, about every {}", _PERIOD),
        {"period": 7, "period_spread": 1.2, "period_range": 1.8},
    ),
    _Reason(
        col("failures") >= 0.25,
        pl.format("{}% of its calls fail", (100 * col("failures")).round().cast(pl.Int64)),
        {"failures": 0},
    ),
    _Reason(
        (col("received") > 0) & (col("received_spread") < 0.2),
        pl.lit("its replies hardly vary in size"),
        {"sent_spread": 0.8, "received_spread": 0.8},
    ),
    _Reason(
        col("standard_port") == 0,
        pl.lit("its port is not a standard service's"),
        {"standard_port": 1, "web_port": 1},
    ),
)


def score_conversations(model: Model, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the `rows` over their threshold, with `conversation_score` and a struct `features`.

    The threshold depends on whether the device's names are logged.
    """
    scores = compute_scores(model, rows)
    lacks_names = (rows["named"] + rows["unnamed"] == 0).cast(pl.Int8).to_numpy()
    rows = rows.with_columns(
        conversation_score=scores, features=pl.struct(*FEATURES, "total_calls")
    )
    assert model.header.conversation_summary
    return rows.filter(scores > np.array(model.header.conversation_summary.thresholds)[lacks_names])


def explain_conversation(model: Model, features: dict[str, Any]) -> list[str]:
    """Return the facts about a conversation without which its score would fall the most."""
    row = pl.DataFrame([features])
    if not (reasons := [reason for reason in _REASONS if row.select(reason.applies).item()]):
        return ["its timing and sizes are unlike those of the sites' healthy conversations"]
    variants = pl.DataFrame([features | reason.ordinary for reason in reasons])
    order = compute_scores(model, variants).argsort()
    return [row.select(reasons[index].text).item() for index in order[:MAX_REASONS]]


def compute_scores(model: Model, rows: pl.DataFrame) -> Array:
    if rows.is_empty():
        return np.zeros(0)
    return np.asarray(model.classify(model.pipeline.transform(rows))[:, 1], float)
