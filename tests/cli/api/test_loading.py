from functools import partial

import numpy as np
import polars as pl
import pytest
from torch import nn

import fedids
from fedids_flows.datasets.synthetic import generate_flows

FLOWS = generate_flows(900, 1)
train = partial(fedids.train, rounds=2, engine="plain")


def make_blobs(row_count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice([0, 1, 2, 10], row_count)
    return rng.normal(size=(row_count, 4)) + 6 * (labels[:, None] == [0, 1, 2, 10]), labels


TEST_ROWS, TEST_LABELS = TEST_SET = make_blobs(200, 9)


@pytest.fixture(scope="module")
def array_run():
    records, sites = [], [make_blobs(400, 1), make_blobs(300, 2)]
    return train(sites, test=TEST_SET, rounds=6, on_round=records.append), records


def test_each_array_in_list_is_one_site(array_run):
    detector, _ = array_run
    assert detector.metrics["site_rows"] == {"site-01": 400, "site-02": 300}


def test_predict_returns_integer_classes(array_run):
    detector, _ = array_run
    accuracy = (detector.predict(TEST_ROWS)["class"].to_numpy() == TEST_LABELS).mean()
    assert accuracy == detector.metrics["accuracy"] == detector.evaluate(TEST_SET)["accuracy"] > 0.9


def test_evaluate_reads_zero_and_one_as_integer_classes(array_run):
    detector, _ = array_run
    mask = TEST_LABELS < 2
    assert detector.evaluate((TEST_ROWS[mask], TEST_LABELS[mask]))["accuracy"] > 0.9


def test_on_round_receives_every_round(array_run):
    _, records = array_run
    assert [record.round for record in records] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.DataFrame.to_pandas])
def test_partition_by_column_defines_sites_and_is_not_a_feature(convert):
    rows, labels = make_blobs(300, 1)
    frame = pl.DataFrame(rows, list("abcd")).with_columns(Label=labels, ward=np.arange(300) % 2)
    detector = train(convert(frame), partition_by="ward", test=convert(frame[:50]))
    assert detector.metrics["site_rows"] == {"0": 150, "1": 150}
    assert detector.model.header.plan.found.columns == ("a", "b", "c", "d")
    assert len(detector.classes) == 4


def test_clean_and_known_bad_label_an_unlabelled_frame(tmp_path):
    flows = generate_flows(2000, 1).drop("label", "family")
    address = flows["id.orig_h"].mode().sort()[0]
    (tmp_path / "bad.txt").write_text(address)
    detector = fedids.train(flows, clean="all", known_bad=str(tmp_path / "bad.txt"), rounds=1)
    listed_count = ((flows["id.orig_h"] == address) | (flows["id.resp_h"] == address)).sum()
    assert sum(detector.metrics["confusion_matrix"][1]) == pytest.approx(listed_count / 5, abs=1)


@pytest.fixture(scope="module")
def extra_column_run():
    rssi = np.random.default_rng(0).normal(size=len(FLOWS))
    flows = FLOWS.with_columns(RSSI=rssi, label=rssi > 0, family=None)  # only RSSI is informative
    return train(flows, extra=["RSSI"], clients=2, rounds=10, transport="grpc"), flows


def test_extra_column_is_learned_over_grpc(extra_column_run):
    detector, _ = extra_column_run
    assert detector.metrics["accuracy"] > 0.75


def test_evaluate_reads_extra_column_from_file(extra_column_run, tmp_path):
    detector, flows = extra_column_run
    flows.write_csv(tmp_path / "flows.csv")
    assert detector.evaluate(tmp_path / "flows.csv")["accuracy"] > 0.75


def test_predict_names_missing_extra_column(extra_column_run):
    detector, _ = extra_column_run
    with pytest.raises(fedids.FedidsError, match="extra_rssi"):
        detector.predict(FLOWS)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((np.zeros((50, 2)), np.zeros(49)), {}, "50 rows and 49 labels"),
        (FLOWS, {"partition_by": "ward"}, "no column 'ward'"),
        ([FLOWS, FLOWS], {"clients": 5}, "leave out clients"),
        (FLOWS, {"partition": "by-file"}, "a frame for each site"),
    ],
)
def test_unusable_data_raises_specific_error(data, options, message):
    with pytest.raises(fedids.FedidsError, match=message):
        train(data, **options)


def test_study_selects_on_validation_set_and_ignores_test_set(tmp_path):
    def build_linear(inputs, classes):
        return nn.Linear(inputs, classes)

    rows, labels = make_blobs(100, 2)
    mislabelled = rows, np.where(labels == 0, 1, 0)
    grid = {"network": [build_linear], "learning_rate": [1e-9, 0.02]}
    options = {"out": tmp_path, "seeds": [1, 2], "rounds": 3, "clients": 2, "jobs": 2}
    results = fedids.study(make_blobs(500, 1), grid, test=mislabelled, **options)
    assert results.best == {"network": build_linear, "learning_rate": 0.02}
    chosen, rejected = results.frame.filter(chosen=True), results.frame.filter(chosen=False)
    assert chosen["seed"].to_list() == [1, 2]
    assert chosen["validation_accuracy"].min() > 0.9
    assert chosen["accuracy"].mean() < rejected["accuracy"].mean()
    assert "network=build_linear, learning_rate=0.02" in results.report.read_text()


def test_option_named_like_a_plugin_setting_is_rejected():
    with pytest.raises(fedids.FedidsError, match="partition have the setting alpha"):
        fedids.train(None, strategy=fedids.Strategy(settings={"alpha": 0.5}), alpha=0.01)


def test_settings_reach_the_plugin_and_not_the_partition():
    strategy = fedids.Strategy(settings={"alpha": 0.5})
    metrics = fedids.train(None, strategy=strategy, settings={"alpha": 0.01}, rounds=1).metrics
    assert (metrics["plan"]["own"], metrics["cut"]["partition"]) == ({"alpha": 0.01}, "iid")


def test_error_for_benign_table_does_not_recommend_clean():
    rows = np.random.default_rng(0).normal(size=(100, 3))
    with pytest.raises(fedids.FedidsError, match="only one class, benign; add malicious rows"):
        fedids.train((rows, [0] * 100), clean="all")
