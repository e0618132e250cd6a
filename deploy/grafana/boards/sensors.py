"""The metrics of `fedids detect --follow` and `fedids client --watch`, which have no addresses."""

from panels import build_dashboard, make_bars, make_graph, make_stat


def build_ratio_query(kind: str) -> str:
    numerator = f"sum(rate(fedids_detect_{kind}_flows_total[5m]))"
    return f"{numerator} / clamp_min(sum(rate(fedids_detect_flows_total[5m])), 1e-9)"


def label_by_sensor(query: str) -> dict[str, str]:
    """Label the series of `query` with the instance and, for a client, the site name."""
    with_site = f"({query}) * on (job, instance) group_left (site) fedids_client_info"
    return {"{{site}} {{instance}}": f"{with_site} or on (job, instance) ({query})"}


DASHBOARD = build_dashboard(
    "fedids-sensors",
    "Sensors",
    {
        "Cases and alerts": [
            make_stat("Open cases", {"Open": "sum(fedids_detect_open_cases)"}, red_at=1),
            make_stat(
                "Suspect devices", {"Suspects": "sum(fedids_detect_suspect_devices)"}, red_at=1
            ),
            make_stat("Alerts", {"Alerts": "sum(fedids_detect_alerts_total)"}),
            make_stat(
                "Delayed", {"Delayed": "sum(fedids_detect_held_back_alerts_total)"}, red_at=1
            ),
            make_stat("Devices", {"Devices": "sum(fedids_detect_devices)"}),
            make_stat("Learning a baseline", {"Learning": "sum(fedids_detect_learning_devices)"}),
            make_bars(
                "Open cases by sensor", label_by_sensor("fedids_detect_open_cases"), red_at=1
            ),
            make_graph(
                "Alerts by signal", {"{{signal}}": "sum by (signal) (fedids_detect_alerts_total)"}
            ),
            make_graph(
                "Flagged and novel flows",
                {"Flagged": build_ratio_query("flagged"), "Novel": build_ratio_query("novel")},
                "percentunit",
            ),
        ],
        "Shared intel": [
            make_stat(
                "Confirmed controllers", {"Known": "max(fedids_detect_controllers)"}, width=8
            ),
            make_stat(
                "Findings raised", {"Raised": "sum(fedids_detect_raised_findings_total)"}, width=8
            ),
            make_stat(
                "Alerts suppressed",
                {"Suppressed": "sum(fedids_detect_spared_alerts_total)"},
                width=8,
            ),
            make_graph("Controllers received", label_by_sensor("fedids_detect_controllers")),
            make_graph(
                "Findings from shared verdicts",
                label_by_sensor("fedids_detect_raised_findings_total"),
            ),
            make_graph(
                "Alerts suppressed by sightings",
                label_by_sensor("fedids_detect_spared_alerts_total"),
            ),
        ],
        "Sensor health": [
            make_graph("Flows per second", {"{{instance}}": "rate(fedids_detect_flows_total[1m])"}),
            make_graph("Log backlog", {"{{instance}}": "fedids_detect_backlog_bytes"}, "decbytes"),
            make_graph("Skipped rows", {"{{instance}}": "fedids_detect_skipped_rows_total"}),
            make_bars("Model in use", {"{{instance}}": "fedids_detect_model_version"}, width=12),
            make_bars(
                "Age of the latest flow",
                {"{{instance}}": "time() - fedids_detect_last_flow_timestamp_seconds"},
                "s",
                12,
                red_at=3600,
            ),
        ],
    },
)
