import polars as pl
import pytest

from fedids_base.errors import FedidsError
from fedids_flows.label_rules import LabelRules
from fedids_flows.networks import parse_network


def count_malicious(tmp_path, text, device, home=()):
    (tmp_path / "list").write_text(text)
    flows = pl.DataFrame(
        {"id.orig_h": device, "id.resp_h": ["198.18.0.1"] + ["198.19.0.1"] * 99, "label": None},
        schema_overrides={"label": pl.String},
    )
    rules = LabelRules.from_options(["all"], [tmp_path / "list"], list(map(parse_network, home)))
    return (rules(flows)["label"] == "malicious").sum()


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# the download failed\n"])
def test_empty_known_bad_list_is_rejected(tmp_path, text):
    with pytest.raises(FedidsError, match="has no entries"):
        count_malicious(tmp_path, text, "10.0.0.1")


@pytest.mark.parametrize(
    ("entry", "device", "home"),
    [
        ("192.168.0.0/16", "192.168.1.9", []),
        ("10.1.2.0/24", "10.1.2.3", []),
        ("0.0.0.0/0", "10.1.2.3", []),
        ("fc00::/7", "fd00::5", []),
        ("203.0.113.0/28", "203.0.113.5", ["203.0.113.0/29"]),
    ],
)
def test_site_network_entry_is_ignored_with_warning(tmp_path, caplog, entry, device, home):
    assert count_malicious(tmp_path, f"{entry}\n198.18.0.0/24", device, home) == 1
    assert entry in caplog.text


def test_single_private_address_can_be_listed(tmp_path, caplog):
    assert count_malicious(tmp_path, "10.0.0.7\n198.18.0.0/24", "10.0.0.7") == 100
    assert not caplog.text


def test_listed_subnet_that_originates_all_flows_logs_warning(tmp_path, caplog):
    count_malicious(tmp_path, "203.0.113.0/24", "203.0.113.5")
    assert "203.0.113.0/24 is the site's own" in caplog.text
