"""Clean periods and lists of known-bad peers."""

import ipaddress

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids_base.errors import FedidsError
from fedids_flows.indicators import IndicatorSet
from fedids_flows.label_rules import LabelRules
from fedids_flows.networks import NetworkSet
from support.traffic import get_host_address, make_flows

DAYS = make_flows(4, 80, 86400, peer=get_host_address)  # from 2023-11-15, at midnight
BENIGN, MALICIOUS = "benign", "malicious"


@given(st.lists(st.tuples(st.ip_addresses(), st.integers(0, 32))), st.lists(st.ip_addresses()))
def test_network_set_agrees_with_standard_library(prefixes, others):
    networks = [ipaddress.ip_network(entry, strict=False) for entry in prefixes]
    addresses = [*others, *(entry[end] for entry in networks for end in (0, -1))]
    actual = NetworkSet(networks).contains(pl.Series([*map(str, addresses), None], dtype=pl.String))
    assert actual.to_list() == [*(any(a in entry for entry in networks) for a in addresses), False]


@pytest.mark.parametrize(
    ("periods", "labels"),
    [
        (["ALL"], [BENIGN, BENIGN, BENIGN, BENIGN]),
        (["2023-11-16..2023-11-17"], [None, BENIGN, BENIGN, None]),
        (["..2023-11-16T00:00", "2023-11-18.."], [BENIGN, None, None, BENIGN]),
        (["2023-11-16 00:30+01:00 .. 1700100000"], [None, BENIGN, None, None]),
    ],
)
def test_clean_periods_label_flows(periods, labels):
    assert LabelRules.from_options(periods, None)(DAYS)["label"].to_list() == labels


@pytest.mark.parametrize(
    "period", ["2023-11-16", "01/02/2023..", "20231116..20231117", "2023-11-18..2023-11-16", ""]
)
def test_ambiguous_period_is_refused(period):
    with pytest.raises(FedidsError, match="--clean"):
        LabelRules.from_options([period], None)


def test_known_bad_overrides_clean_and_clean_keeps_logged_labels(write_list):
    text = '\ufeffBad hosts\r\nseen;ip;name\r\n02.01.2023;"198.18.0[.]1:80";x\r\n\r\n# end\r\n'
    labeled = DAYS.with_columns(label=pl.Series([MALICIOUS, BENIGN, None, None]))
    assert LabelRules.from_options(["all"], write_list(text))(labeled)["label"].to_list() == [
        MALICIOUS,
        MALICIOUS,
        BENIGN,
        BENIGN,
    ]
    with pytest.raises(FedidsError, match=r"needs id\.resp_h"):
        LabelRules.from_options(None, write_list(text))(DAYS.drop("id.resp_h"))


@pytest.mark.parametrize("text", ["198.18.0.256", "198.18.0", "198.18.0.1 - 198.18.0.9", "hello"])
def test_known_bad_list_without_a_valid_line_is_refused(write_list, text):
    with pytest.raises(FedidsError, match="one address, network or domain a line"):
        LabelRules.from_options(None, write_list(text))


def test_hosts_file_gives_all_its_names(write_list):
    text = "127.0.0.1 localhost\n0.0.0.0 0.0.0.0\n0.0.0.0 a.example b.example\n"
    assert IndicatorSet.from_files(write_list(text)).entries == ["a.example", "b.example"]
