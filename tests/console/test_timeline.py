from types import SimpleNamespace

from fedids_console.timeline import build_case_timeline
from fedids_detection.times import DAY

FINDING = SimpleNamespace(
    id="f", peer="p", flow_count=9, first_seen=3 * DAY, time=3.25 * DAY, last_seen=3.5 * DAY
)


def build_timeline(usual_days):
    usual = SimpleNamespace(peer="u", port="tcp/443", flow_count=2, days=usual_days)
    return build_case_timeline([FINDING], [], [usual])


def test_finding_is_positioned_among_the_usual_days():
    chart = build_timeline([0, 2])
    assert chart.labels == [(0, "1 Jan"), (25, "2 Jan"), (50, "3 Jan"), (75, "4 Jan")]
    assert (chart.suspect[0].spans, chart.suspect[0].alert_position) == ([(75, 12.5)], 81.25)
    assert [position // 25 for position, _ in chart.usual[0].spans] == [0, 2]


def test_history_needs_a_day_before_the_finding():
    assert (build_timeline([2]).has_history, build_timeline([3]).has_history) == (True, False)
