import polars as pl
import pytest

import fedids
from fedids_common.planning.presets import make_plan
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import PartitionConfig, partition_dataset
from fedids_study.hold_out import move_family_to_test

ALL_FLOWS = generate_flows(1200, 1)
FLOWS = ALL_FLOWS.filter(pl.col("family").is_null() | pl.col("family").is_in(["ddos", "c&c"]))
ROW_COUNTS = dict(FLOWS["family"].drop_nulls().value_counts().iter_rows())


def move_ddos_to_test(flows, test=None):
    plan = make_plan()
    federation = partition_dataset({"all": flows}, plan, PartitionConfig(), test, validate=True)
    return move_family_to_test(federation, plan, "ddos", has_own_test=test is not None)


def test_held_out_family_moves_to_the_test_set():
    federation = move_ddos_to_test(FLOWS)
    assert {*federation.train["family"], *federation.validation["family"]} == {None, "c&c"}
    assert federation.test["family"].drop_nulls().to_list() == ["ddos"] * ROW_COUNTS["ddos"]
    assert not set(federation.test["uid"]) & set(federation.train["uid"])


def test_table_keeps_its_columns_without_a_warning(caplog):
    table = FLOWS.select("label", "family", x=pl.int_range(pl.len()).cast(float))
    assert move_ddos_to_test(table).test.columns == table.columns
    assert "Dropped" not in caplog.text


def test_supplied_test_set_gains_no_training_rows():
    test = generate_flows(300, 2)
    assert set(move_ddos_to_test(FLOWS, test).test["uid"]) <= set(test["uid"])


def test_classifier_needs_a_remaining_attack():
    with pytest.raises(fedids.FedidsError, match="only one class"):
        move_ddos_to_test(FLOWS.filter(pl.col("family").ne_missing("c&c")))


def test_study_reports_recall_on_each_held_out_family(tmp_path):
    grid, options = {"task": ["anomaly", "family"]}, {"rounds": 2, "clients": 2, "engine": "plain"}
    results = fedids.study(
        FLOWS, grid, hold_out="family", out=tmp_path, seeds=[1], jobs=1, **options
    )
    frame = results.frame
    assert len(frame) == 4
    assert dict(frame["held_out", "held_out_rows"].iter_rows()) == ROW_COUNTS
    recall = frame.filter(task="anomaly", held_out="ddos")["held_out_recall"].item()
    [finding] = [text for text in results.findings if text.startswith("With task=anomaly")]
    assert f"ddos {recall:.1%}" in finding
    page = results.report.read_text()
    assert "ddos held out" in page
    assert "<dt>exp1" not in page


@pytest.mark.parametrize(
    ("flows", "hold_out", "message"),
    [(FLOWS, "site", "choose from family"), (FLOWS.drop("family"), "family", "families, got 0")],
)
def test_invalid_hold_out_is_refused(flows, hold_out, message, tmp_path):
    with pytest.raises(fedids.FedidsError, match=message):
        fedids.study(flows, hold_out=hold_out, out=tmp_path)
