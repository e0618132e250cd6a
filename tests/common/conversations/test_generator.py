import numpy as np
import polars as pl
from polars import col

from fedids_common.conversations.generator import build_training_rows, generate_conversations
from fedids_common.features.conversation import EXAMPLE_SCHEMA, FEATURES


def make_examples(count, **values):
    rows = generate_conversations(count, False, np.random.default_rng(1))
    labels = {"conversation": pl.int_range(count), "is_infected": False, "device_hours": 1}
    return rows.with_columns(**labels | values).cast(EXAMPLE_SCHEMA)


def build_rows(examples):
    return build_training_rows(examples, 4000, np.random.default_rng(0))


def test_site_without_examples_gets_finite_rows_of_both_classes():
    rows = build_rows(pl.DataFrame(schema=EXAMPLE_SCHEMA))
    assert dict(rows["label"].value_counts().rows()) == {"benign": 2000, "malicious": 2000}
    assert np.isfinite(rows[FEATURES].to_numpy()).all()


def test_column_that_the_site_lacks_is_missing_in_both_classes():
    rows = build_rows(make_examples(50, sent=0, sent_spread=0))
    assert rows["sent"].max() == 0
    assert rows["received"].max() > 0


def test_one_conversation_fills_at_most_a_twentieth_of_its_class():
    rows = build_rows(make_examples(500, conversation=0, period=99))
    assert rows.filter(col("period") == 99).height == 100


def test_infected_examples_become_positives():
    rows = build_rows(make_examples(1, is_infected=True, period=99))
    assert rows.filter(col("period") == 99)["label"].unique().to_list() == ["malicious"]
