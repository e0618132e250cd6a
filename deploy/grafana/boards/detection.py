"""The cases and sensor health that sites forward, from the server's metrics alone."""

from panels import build_dashboard, make_bars, make_graph, make_stat

DASHBOARD = build_dashboard(
    "fedids-detection",
    "Detection",
    {
        "Cases": [
            make_stat("Open cases", {"Open": 'fedids_cases{state="open"}'}, red_at=1),
            make_stat("Infected", {"Infected": 'fedids_cases{state="infected"}'}, red_at=1),
            make_stat("Cleaned", {"Cleaned": 'fedids_cases{state="cleaned"}'}),
            make_stat("Harmless", {"Harmless": 'fedids_cases{state="harmless"}'}),
            make_stat("Sensors up", {"Up": 'fedids_sensors{state="up"}'}),
            make_stat("Sensors down", {"Down": 'fedids_sensors{state="down"}'}, red_at=1),
            make_bars(
                "Open cases by site",
                {"{{site}}": 'topk(10, fedids_site_cases{state="open"})'},
                red_at=1,
            ),
            make_bars(
                "Infected cases by site",
                {"{{site}}": 'topk(10, fedids_site_cases{state="infected"})'},
                red_at=1,
            ),
            make_graph("Findings by signal", {"{{signal}}": "fedids_findings"}),
        ],
        "Shared intel": [
            make_graph("Confirmed controllers", {"Published": "fedids_controllers"}),
            make_graph(
                "Findings from shared verdicts", {"{{site}}": "fedids_site_raised_findings"}
            ),
            make_graph("Alerts suppressed by sightings", {"{{site}}": "fedids_site_spared_alerts"}),
        ],
        "Sensor health": [
            make_graph("Flows per second", {"{{site}}": "rate(fedids_site_read_flows_total[2m])"}),
            make_graph("Log backlog", {"{{site}}": "fedids_site_backlog_bytes"}, "decbytes"),
            make_graph("Skipped rows", {"{{site}}": "fedids_site_skipped_rows_total"}),
            make_bars("Devices", {"{{site}}": "fedids_site_devices"}),
            make_bars("Learning a baseline", {"{{site}}": "fedids_site_learning_devices"}),
            make_bars(
                "Age of the latest flow",
                {"{{site}}": "topk(10, time() - fedids_site_last_flow_timestamp_seconds)"},
                "s",
                red_at=3600,
            ),
        ],
    },
)
