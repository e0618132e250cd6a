"""The server's Prometheus metrics."""

from prometheus_client import generate_latest

from fedids_server.metrics import ServerCollector
from fedids_server.status import Exclusion, ServerStatus


def test_excluded_site_is_labelled_with_reason_without_detail():
    status = ServerStatus()
    status.get_site("odd"), status.get_site("north")
    status.set_exclusions({"odd": Exclusion("a reason", "80% of its flows")}, "")
    page = generate_latest(ServerCollector(status)).decode()
    assert 'fedids_site_set_aside{reason="a reason",site="odd"} 1.0\n' in page
    assert "fedids_sites_set_aside 1.0\n" in page
    assert status.to_report()["sites"]["odd"]["set_aside"] == "a reason: 80% of its flows"
