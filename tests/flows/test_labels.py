import polars as pl
import pytest

from fedids_base.errors import FedidsError
from fedids_flows.conversion.labels import parse_label
from fedids_flows.formats.frames import convert_dataframe
from fedids_flows.labels import load_grouping, map_labels_to_classes
from fedids_flows.reading import read_flows


@pytest.mark.parametrize(
    ("label", "detail", "expected"),
    [
        *((word, None, ("benign", None)) for word in ("BENIGN", "Benign_Final", "normal.", "0.0")),
        *((word, None, ("benign", None)) for word in ("-   benign   -", "Not malicious", "False")),
        *((word, None, (None, None)) for word in ("Background", "Unknown", "", "-", None, "?")),
        *((word, None, ("malicious", None)) for word in ("Malicious", "1", "true", "anomaly")),
        ("flow=Background-UDP-Established", None, (None, None)),
        ("flow=From-Normal-V42-Stribrek", None, ("benign", None)),
        ("flow=From-Botnet-V42-UDP", None, ("malicious", "botnet-v42-udp")),
        ("Malicious", "C&C-Torii", ("malicious", "c&c-torii")),
        ("Malicious   C&C", "Torii", ("malicious", "c&c-torii")),
        ("CAbc1   Malicious   C&C-Torii", None, ("malicious", "c&c-torii")),
        ("C&C-Torii", None, ("malicious", "c&c-torii")),
        ("Attack", None, ("malicious", "attack")),
        ("Attack", "DDoS", ("malicious", "ddos")),
        ("1", "Normal", ("malicious", None)),
        (None, "Mirai", ("malicious", "mirai")),
    ],
)
def test_parse_label_returns_label_and_family(label, detail, expected):
    assert parse_label(label, detail) == expected


@pytest.mark.parametrize(
    "label", ["Bening", "Malic", "norml", "<b>Benign</b>", "0.5", "192.0.2.1", "正常"]
)
def test_parse_label_rejects_ambiguous_label(label):
    with pytest.raises(ValueError, match="the label"):
        parse_label(label, None)


def make_labelled_flows(*labels):
    return convert_dataframe(pl.DataFrame({"rate": 1.0, "label": labels}))


def test_each_task_maps_labels_to_classes():
    flows = make_labelled_flows(
        "Benign", "Unknown", "Okiru-Attack", "C&C-Mirai", "Mirai-udpplain", "XSS"
    )
    expected = {
        "binary": ["malicious"] * 4,
        "four-class": ["probe", "botnet", "dos", "web-attack"],
        "family": ["okiru-attack", "c&c-mirai", "mirai-udpplain", "xss"],
    }
    for task, classes in expected.items():
        assert map_labels_to_classes(flows, task).to_list() == ["benign", None, *classes]


def test_family_without_class_is_rejected():
    with pytest.raises(FedidsError, match="family 'ransomware'"):
        map_labels_to_classes(make_labelled_flows("Benign", "Ransomware"), "four-class")


def test_malicious_flow_without_family_is_rejected():
    with pytest.raises(FedidsError, match="1 have none") as error:
        map_labels_to_classes(make_labelled_flows("DDoS", "Malicious"), "family")
    assert "--task" in error.value.remedy
    assert "--task" not in error.value.cause


def test_grouping_uses_longest_prefix(write_file):
    grouping = load_grouping(write_file('version = 1\nflood = ["DDoS"]\nslow = ["ddos_slow"]'))
    flows = make_labelled_flows("DDoS-SlowLoris", "DDoS-TCP_Flood")
    assert map_labels_to_classes(flows, "four-class", grouping).to_list() == ["slow", "flood"]


@pytest.mark.parametrize(
    "text", ["", "dos = 'DDoS'", "dos = ['']", "a = ['X']\nb = ['x']", "benign = ['X']", "dos = ["]
)
def test_invalid_grouping_is_rejected(text, write_file):
    with pytest.raises(FedidsError, match="as a grouping"):
        load_grouping(write_file(text))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("1.benign.csv", None),
        ("Doorbell/benign_traffic.csv", None),
        ("Benign_Final/2.pcap.csv", None),
        ("12.mirai.syn.csv", "mirai-syn"),
        ("Doorbell/gafgyt_attacks/combo.csv", "gafgyt-combo"),
        ("DDoS-SYN_Flood/DDoS-SYN_Flood12.pcap.csv", "ddos-syn-flood"),
    ],
)
def test_filename_mapping_labels_rows(name, family, write_file):
    path, expected = (
        write_file("rate,size\n1,2\n", name),
        ("malicious" if family else "benign", family),
    )
    assert read_flows([path])["label"][0] is None
    assert read_flows([path], mapping={"filename": "label"})["label", "family"].row(0) == expected
