"""Per-site metrics from the server, and from the clients that Prometheus can reach."""

from panels import build_dashboard, make_bars, make_graph, make_legend_stat, make_stat


def label_by_site(query: str) -> dict[str, str]:
    """Label the series of `query`, a process metric, with the name of the client's site."""
    return {"{{site}}": f"{query} * on (job, instance) group_left (site) fedids_client_info"}


DASHBOARD = build_dashboard(
    "fedids-sites",
    "Sites",
    {
        "Connections": [
            make_stat("Connected", {"Connected": "sum(fedids_client_connected)"}, width=6),
            make_stat(
                "Offline", {"Offline": "sum(1 - fedids_client_connected)"}, width=6, red_at=1
            ),
            make_stat("Devices", {"{{device}}": "count by (device) (fedids_client_info)"}, width=6),
            make_stat("Training rows", {"Rows": "sum(fedids_client_rows)"}, width=6),
        ],
        "Status reported to the server": [
            make_legend_stat("Roles", {"{{site}}: {{role}}": "fedids_site_role"}, 12),
            make_stat(
                "Not using the model", {"Sites": "sum(1 - fedids_site_uses_model)"}, red_at=1
            ),
            make_stat("Findings raised", {"Raised": "sum(fedids_site_raised_findings)"}),
            make_stat("Alerts suppressed", {"Suppressed": "sum(fedids_site_spared_alerts)"}),
            make_bars("Flows by label", {"{{site}} {{label}}": "fedids_site_flows"}, width=6),
            make_bars(
                "Age of the latest flow",
                {"{{site}}": "time() - fedids_site_last_flow_timestamp_seconds"},
                "s",
                6,
                red_at=3600,
            ),
            make_bars(
                "Uses the published model", {"{{site}}": "fedids_site_uses_model"}, "bool", 6
            ),
            make_bars("Open cases", {"{{site}}": "fedids_site_open_cases"}, width=6, red_at=1),
        ],
        "Local training": [
            make_graph("Local loss", {"{{site}}": "fedids_client_loss"}),
            make_graph("Round duration", {"{{site}}": "fedids_client_training_seconds"}, "s"),
            make_graph("Rows per second", {"{{site}}": "fedids_client_rows_per_second"}),
            make_bars("Training rows", {"{{site}}": "fedids_client_rows"}),
            make_bars("Rounds trained", {"{{site}}": "fedids_client_rounds_total"}),
            make_bars("Model version", {"{{site}}": "fedids_client_model"}),
        ],
        "Resource usage": [
            make_graph("CPU cores", label_by_site("rate(process_cpu_seconds_total[1m])"), width=12),
            make_graph(
                "Resident memory, shared libraries included",
                label_by_site("process_resident_memory_bytes"),
                "decbytes",
                12,
            ),
        ],
    },
)
