"""The amino and PCA encodings, compared with Biopython and scikit-learn."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from fedids_common.features.linear import Pca
from fedids_common.features.paper.amino import Amino, AminoAscii
from fedids_common.features.paper.protein import compute_properties, get_property_limits
from support.protein import compute_with_biopython

RESIDUES = "ARNDCEQGHILKMFPSTWYV"
MAX_EXACT_INTEGER = 2**53 // 5**6  # larger integers lose precision when multiplied by 1e6


def assert_matches_biopython(actual, sequences):
    expected = [compute_with_biopython(sequence) for sequence in sequences]
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@given(st.lists(st.text(RESIDUES, min_size=1, max_size=80), min_size=1, max_size=30))
def test_protein_properties_match_biopython(sequences):
    sequences += [a + b for a in RESIDUES for b in sequences[0][0]] + [sequences[0][0] * 80]
    residues = np.array([RESIDUES.index(letter) for letter in "".join(sequences)])
    actual = compute_properties(residues, np.array([len(sequence) for sequence in sequences]))
    assert_matches_biopython(actual, sequences)
    assert (np.abs(actual) <= get_property_limits(80)).all()


def test_amino_scales_and_clips_to_range_of_all_sites():
    fitted = Amino().fit(np.array([[0.0, 10, 7], [4, 29, 7]]), np.array([[38.0, 12, 7]]))
    x = np.array([[0.0, 29, 7], [8.6, 11, 7], [-5, 99, 1]])
    assert_matches_biopython(Amino().apply(x, fitted), ["AVA", "CRA", "AVA"])


def assert_ascii_encoding(values, text=None):
    text = text or "".join(np.format_float_positional(value, trim="-") for value in values)
    sequence = "".join(RESIDUES[digit] for char in text for digit in divmod(ord(char), 20))
    assert_matches_biopython(AminoAscii().apply(np.array([values] * 2), {}), [sequence] * 2)


@given(
    st.lists(st.integers(-MAX_EXACT_INTEGER, MAX_EXACT_INTEGER), min_size=3, max_size=3),
    st.sampled_from([0, 3, 6]),
)
def test_amino_ascii_encodes_character_codes_in_base_20(numbers, decimals):
    assert_ascii_encoding([number / 10**decimals for number in numbers])


@given(st.integers(MAX_EXACT_INTEGER + 1, 10**15), st.sampled_from([0, 0.1, 0.25]))
@example(576_460_752_305, 0)
def test_amino_ascii_encodes_large_numbers_exactly(integer, fraction):
    assert_ascii_encoding([0.5, -integer - fraction, integer + fraction])


def test_amino_ascii_keeps_the_rounding_of_stored_models_below_the_limit():
    assert_ascii_encoding([570_000_000_000.5, 1e15], "570000000000.499968" + "1000000000000000")


def test_federated_pca_matches_pooled_pca():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 12)) @ rng.normal(size=(12, 12)) * np.logspace(0, 9, 12)
    x = x[x[:, 0].argsort()]
    actual = Pca().apply(x, Pca().fit(x[:40], x[40:]))
    expected = PCA(10).fit_transform(StandardScaler().fit_transform(x))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_pca_drops_axes_without_variance():
    column = np.arange(9.0)
    assert Pca().fit(np.stack([column, 2 * column, column * 0], 1))["axes"].shape == (3, 1)


@pytest.mark.parametrize("stage", [Amino(), AminoAscii(), Pca()])
def test_encoding_is_independent_of_batch_size(stage):
    x = np.random.default_rng(0).uniform(-1e15, 1e15, (9000, 3))
    fitted = stage.fit(x)
    encoded = stage.apply(x, fitted)
    np.testing.assert_allclose(encoded[-1:], stage.apply(x[-1:], fitted), rtol=1e-12)
    assert stage.apply(x[:0], fitted).shape == (0, encoded.shape[1])


@pytest.mark.parametrize("stage", [Amino(), AminoAscii(), Pca()])
def test_encoding_stays_within_output_limits(stage):
    x = np.random.default_rng(0).uniform(-1e15, 1e15, (9000, 3))
    fitted = stage.fit(x)
    limits = stage.get_output_limits(np.full(3, 1e15), fitted)
    assert (np.abs(stage.apply(x, fitted)) <= limits).all()


@pytest.mark.parametrize("stage", [Amino(), Pca()])
def test_impossible_statistics_are_implausible(stage):
    x, limits = np.random.default_rng(0).uniform(-1, 1, (50, 3)), np.ones(3)
    assert stage.is_plausible(stage.summarize(x), 50, limits)
    assert not stage.is_plausible(stage.summarize(x * 10), 50, limits)
    assert not stage.is_plausible({name: -a for name, a in stage.summarize(x).items()}, 50, limits)
