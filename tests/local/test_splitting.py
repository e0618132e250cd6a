import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from fedids_local.splitting import (
    assign_dirichlet,
    assign_iid,
    assign_inner_dirichlet,
    assign_shards,
    split_stratified,
)

CLASSES = np.repeat([0, 1, 2], [400, 550, 50])
SITE_COUNTS, SEEDS = st.integers(1, 30), st.integers(0, 99)


@settings(max_examples=200)
@given(
    counts=st.lists(st.integers(9, 60) | st.sampled_from([11, 49]), min_size=1, max_size=8),
    share=st.sampled_from([0.2, 0.25, 0.5, 0.7]),
    seed=st.integers(0, 999),
)
def test_split_matches_scikit_learn(counts, share, seed):
    classes = np.random.default_rng(seed).permutation(np.repeat(range(len(counts)), counts))
    indices = np.arange(len(classes))
    expected = train_test_split(indices, test_size=share, random_state=seed, stratify=classes)
    assert list(map(list, split_stratified(classes, share, seed))) == list(map(sorted, expected))


@given(site_count=SITE_COUNTS, seed=SEEDS)
def test_iid_partitions_are_equal_stratified_and_disjoint(site_count, seed):
    partitions = assign_iid(CLASSES, site_count, seed)
    assert sorted(np.concatenate(partitions)) == list(range(1000))
    counts = np.array([np.bincount(CLASSES[indices], minlength=3) for indices in partitions])
    assert np.ptp(counts, axis=0).max() <= 1


@given(site_count=SITE_COUNTS, alpha=st.sampled_from([0.001, 0.1, 10]), seed=SEEDS)
def test_dirichlet_partitions_cover_all_rows_with_ten_or_more_each(site_count, alpha, seed):
    partitions = assign_dirichlet(CLASSES, site_count, alpha, seed)
    assert set(np.concatenate(partitions)) == set(range(1000))
    assert all(len(set(indices)) == len(indices) >= 10 for indices in partitions)


def test_smaller_alpha_increases_skew():
    def measure_purity(alpha):
        partitions = assign_dirichlet(CLASSES, 10, alpha, 42)
        return sum(np.bincount(CLASSES[indices]).max() for indices in partitions) / 1000

    assert measure_purity(0.01) > measure_purity(0.1) > measure_purity(1) > measure_purity(100)
    assert measure_purity(100) == pytest.approx(0.55, abs=0.02)  # the majority class's fraction


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("assign", "setting"),
    [(assign_inner_dirichlet, 0.001), (assign_inner_dirichlet, 5), (assign_shards, 3)],
)
def test_equal_partitions_use_each_row_once(assign, setting, seed):
    partitions = assign(CLASSES, 7, setting, seed)
    assert sorted(np.concatenate(partitions)) == list(range(len(CLASSES)))
    assert np.ptp(list(map(len, partitions))) <= 3


def test_inner_dirichlet_skews_more_with_smaller_alpha():
    classes = np.arange(6000) % 4

    def compute_majority_share(alpha):
        partitions = assign_inner_dirichlet(classes, 30, alpha, 0)
        return np.mean([np.bincount(classes[rows]).max() / len(rows) for rows in partitions])

    assert compute_majority_share(0.05) > 0.75
    assert compute_majority_share(100) < 0.35


def test_shards_limit_the_classes_of_a_site():
    classes = np.arange(2000) % 10
    assert max(len(set(classes[rows])) for rows in assign_shards(classes, 10, 2, 0)) == 2
