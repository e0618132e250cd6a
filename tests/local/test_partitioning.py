import polars as pl
import pytest
from sklearn.model_selection import train_test_split

from fedids_base.errors import FedidsError
from fedids_common.planning.presets import make_plan
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import (
    PartitionConfig,
    drop_repeats,
    partition_dataset,
    sample_paper_subset,
)

FLOWS = generate_flows(2000, 0)


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "centralized"])
def test_test_set_matches_scikit_learn_and_is_disjoint_from_sites(partition):
    config = PartitionConfig.from_preset(partition=partition)
    dataset = partition_dataset({"all": FLOWS}, make_plan(seed=7), config)
    uids, labels = FLOWS["uid"].to_list(), FLOWS["label"].to_list()
    train, test = train_test_split(uids, test_size=0.2, random_state=42, stratify=labels)
    assert set(dataset.test["uid"]) == set(test)
    assert set(pl.concat(dataset.sites.values())["uid"]) == set(train)


@pytest.mark.parametrize(
    ("flows", "options", "option"),
    [
        (FLOWS, {"clients": 1000}, "--clients"),
        (FLOWS.with_columns(label=pl.lit(None, pl.String)), {}, "--clean"),
    ],
)
def test_error_names_options_only_in_remedy(flows, options, option):
    with pytest.raises(FedidsError) as raised:
        partition_dataset({"all": flows}, make_plan(), PartitionConfig(**options))
    assert option in raised.value.remedy
    assert "--" not in raised.value.cause


def test_paper_subset_is_sixty_percent_malicious():
    labels = sample_paper_subset(FLOWS, 500, 42)["label"]
    assert dict(labels.value_counts().iter_rows()) == {"malicious": 300, "benign": 200}


def test_paper_subset_keeps_family_proportions():
    def compute_proportions(flows):
        families = flows.filter(label="malicious")["family"]
        return dict(families.value_counts(normalize=True).iter_rows())

    actual = compute_proportions(sample_paper_subset(FLOWS, 500, 42))
    assert actual == pytest.approx(compute_proportions(FLOWS), abs=1 / 300)


def test_paper_subset_keeps_all_flows_of_small_dataset():
    assert sample_paper_subset(FLOWS, 10_000, 42).equals(FLOWS)


def test_drop_repeats_ignores_time_addresses_and_source_port():
    train = FLOWS[:1].with_columns(service=pl.lit(None, pl.String))
    new_address = pl.lit("192.0.2.1").alias("id.resp_h")
    repeat = train.with_columns(pl.col("ts", "id.orig_p") + 1, new_address)
    distinct = train.with_columns(pl.col("id.resp_p") + 1)
    assert drop_repeats(pl.concat([repeat, distinct]), train).equals(distinct)


def partition_sites(**options):
    config = PartitionConfig.from_preset(**options)
    return partition_dataset({"all": FLOWS}, make_plan(), config).sites


def test_function_assigns_training_rows_to_sites():
    def split_by_protocol(flows, site_count, rng):
        return [flows["proto"].eq("udp").arg_true(), flows["proto"].ne("udp").arg_true()]

    first, second = partition_sites(partition=split_by_protocol).values()
    assert set(first["proto"]) == {"udp"}
    assert "udp" not in second["proto"]
    assert len(first) + len(second) == 1600


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda flows: flows["label"], ["benign", "malicious"]),
        (lambda flows: flows["label"].to_numpy(), ["benign", "malicious"]),
        (lambda flows, _: flows["label"].ne("benign").to_numpy(), ["site-01", "site-02"]),
        (lambda flows: "../" + flows["label"], ["site-01", "site-02"]),
        (lambda flows: index_by_label(flows, ["west", "east"]), ["west", "east"]),
        (lambda flows: index_by_label(flows, range(2)), ["site-01", "site-02"]),
    ],
)
def test_function_may_return_a_mapping_or_the_site_of_each_row(function, names):
    sites = partition_sites(partition=function)
    assert list(sites) == names
    assert [set(flows["label"]) for flows in sites.values()] == [{"benign"}, {"malicious"}]
    assert sum(map(len, sites.values())) == 1600


def index_by_label(flows, keys):
    indices = (flows["label"].eq(label).arg_true() for label in ("benign", "malicious"))
    return dict(zip(keys, indices, strict=True))


@pytest.mark.parametrize(
    "result", [None, [], [0, 1], [[0.5] * 9], [[True] * 1600], [range(1601)], [range(-1, 9)]]
)
def test_invalid_result_of_function_is_rejected(result):
    with pytest.raises(FedidsError, match="row indices below 1600"):
        partition_sites(partition=lambda *_: result)


def test_unknown_partition_lists_the_choices():
    with pytest.raises(FedidsError, match=r"no partition called 'shard'.*inner-dirichlet, shards"):
        PartitionConfig.from_preset(partition="shard")


@pytest.mark.parametrize("seed", range(5))
def test_min_partition_size_redraws_without_copying_rows(seed):
    sites = partition_sites(clients=8, alpha=0.3, min_partition_size=30, split_seed=seed).values()
    assert min(map(len, sites)) >= 30
    assert pl.concat(sites)["uid"].is_unique().all()


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "inner-dirichlet", "shards"])
def test_unreachable_min_partition_size_is_rejected(partition):
    with pytest.raises(FedidsError, match="min_partition_size is 321"):
        partition_sites(partition=partition, min_partition_size=321)


def test_record_omits_settings_that_stored_studies_lack():
    expected = {"partition", "clients", "alpha", "test_share", "subset", "split_seed"}
    assert PartitionConfig().to_record().keys() == expected
