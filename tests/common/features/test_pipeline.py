from itertools import compress

import numpy as np
import polars as pl
import pytest

from fedids_base.errors import FedidsError
from fedids_common.features import Pipeline
from fedids_common.planning.presets import make_plan
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.formats.frames import convert_dataframe
from fedids_flows.operations import add_flow_gaps

FLOWS = generate_flows(500, 0)
HEADER = (
    "ts id.orig_h id.orig_p id.resp_h id.resp_p proto service duration orig_bytes resp_bytes "
    "conn_state history orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes"
)
ROWS = [
    "100 192.168.1.2 4000 203.0.113.9 23 tcp - - - - S0 S 1 60 0 0",
    "102.5 192.168.1.2 4001 192.168.1.1 53 udp dns 0.5 30 70 SF Dd 2 86 1 98",
    "103 fe80::1 135 ff02::1 80 icmp - - - - OTH - 1 64 0 0",
]
SAMPLE = convert_dataframe(
    pl.DataFrame([row.split() for row in ROWS], HEADER.split(), orient="row")
)


def build_pipeline(features):
    return Pipeline.from_plan(make_plan(features=features))


def get_behaviour_flags(row_index):
    extractor = build_pipeline("behaviour").extractor
    is_set = (extractor.limits == 1) & (extractor.extract(SAMPLE)[row_index] != 0)
    return set(compress(extractor.names, is_set))


def test_paper_features_exclude_ipv6_flows():
    assert build_pipeline("paper").get_usable_mask(SAMPLE).to_list() == [True, True, False]


def test_paper_features_are_octets_ports_and_gap():
    assert build_pipeline("paper").transform(SAMPLE[:2]).tolist() == [
        [192, 168, 1, 2, 203, 0, 113, 9, 4000, 23, 0],
        [192, 168, 1, 2, 192, 168, 1, 1, 4001, 53, 2.5],
    ]


def test_paper_code_features_are_ports_addresses_and_counts():
    assert build_pipeline("paper-code").transform(SAMPLE[:2]).tolist() == [
        [4000, 23, 3232235778, 3405803785, 0, 0, 0, 60, 0, 1, 0],
        [4001, 53, 3232235778, 3232235777, 0.5, 30, 70, 86, 98, 2, 1],
    ]


def test_flow_gaps_are_independent_of_batch_size():
    assert pl.concat(add_flow_gaps(FLOWS.iter_slices(7))).equals(next(add_flow_gaps([FLOWS])))


def test_behaviour_flags_of_unanswered_telnet_flow():
    assert get_behaviour_flags(0) == {
        "protocol TCP",
        "Telnet port",
        "port in the system range",
        "the port's number",
        "public destination",
        "no answer (S0)",
        "SYN from the source",
    }


def test_behaviour_flags_of_local_dns_flow():
    assert {"DNS port", "DNS traffic", "data from the destination"} <= get_behaviour_flags(1)
    assert "public destination" not in get_behaviour_flags(1)


def test_icmp_code_is_not_treated_as_port():
    assert get_behaviour_flags(2) == {"protocol ICMP", "no handshake seen (OTH)"}


def test_default_features_ignore_addresses_and_timestamps():
    original = FLOWS.with_columns(pl.lit("198.51.100.7").alias("id.resp_h"))
    altered = original.with_columns(pl.lit("203.0.113.1").alias("id.resp_h"))
    altered = altered.drop("ts", "uid", "id.orig_h", "id.orig_p")
    pipeline = Pipeline.from_plan(make_plan())
    assert np.array_equal(pipeline.transform(original), pipeline.transform(altered))


def test_error_names_missing_column():
    with pytest.raises(FedidsError, match=r"lacks \(history\)"):
        build_pipeline("behaviour").get_usable_mask(FLOWS.drop("history"))
