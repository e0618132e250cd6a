"""The home dashboard. It uses only the server's metrics, so it covers sites behind NAT."""

from panels import build_dashboard, make_bars, make_graph, make_legend_stat, make_stat

TRAFFIC_KIND = (
    'label_replace(fedids_synthetic == 1, "kind", "Synthetic", "", "")'
    ' or label_replace(fedids_synthetic == 0, "kind", "Captured", "", "")'
)
OFFLINE_SECONDS = "(time() - fedids_site_last_seen_timestamp_seconds) * (1 - fedids_site_connected)"
SCORES = {
    "Accuracy": "fedids_accuracy_ratio",
    "F1": "fedids_f1_ratio",
    "MCC": "fedids_mcc",
    "ROC AUC": "fedids_auc_ratio",
}

DASHBOARD = build_dashboard(
    "fedids-federation",
    "Federation",
    {
        "Training progress": [
            make_legend_stat("Traffic", {"{{kind}}": TRAFFIC_KIND}, width=3),
            make_legend_stat("Phase", {"{{phase}}": "fedids_phase == 1"}, width=3),
            make_stat("Round", {"Finished": "fedids_round", "Planned": "fedids_planned_rounds"}),
            make_stat("Accuracy", {"Accuracy": "fedids_accuracy_ratio"}, "percentunit"),
            make_stat(
                "Benign flows flagged", {"Flagged": "fedids_false_positive_ratio"}, "percentunit"
            ),
            make_stat("Models", {"{{outcome}}": "fedids_models_total"}, width=6),
            make_graph("Training loss", {"Loss": "fedids_loss"}),
            make_graph("Scores", SCORES, "percentunit"),
            make_bars("Recall by class", {"{{class}}": "fedids_class_recall_ratio"}, "percentunit"),
        ],
        "Slow and missing sites": [
            make_stat(
                "Sites",
                {"Connected": "fedids_sites_connected", "Quorum": "fedids_quorum"},
                width=6,
            ),
            make_stat(
                "Missing",
                {"Missing": "fedids_sites_enrolled - fedids_sites_connected"},
                width=3,
                red_at=1,
            ),
            make_stat("Last round", {"{{outcome}}": "fedids_round_sites"}, width=7),
            make_stat("Refused", {"Refused": "sum(fedids_refused_total)"}, red_at=1),
            make_stat(
                "Last checkpoint",
                {"Saved": "fedids_checkpoint_timestamp_seconds * 1000"},
                "dateTimeFromNow",
            ),
            make_bars(
                "Slowest sites",
                {"{{site}}": "sort_desc(topk(10, fedids_site_training_seconds))"},
                "s",
            ),
            make_bars(
                "Time offline",
                {"{{site}}": f"sort_desc(topk(10, {OFFLINE_SECONDS}))"},
                "s",
                red_at=1,
            ),
            make_graph("Refusals by reason", {"{{reason}}": "fedids_refused_total"}),
        ],
        "Resource usage": [
            make_graph("Round duration", {"{{phase}}": "fedids_round_duration_seconds"}, "s", 6),
            make_graph("Messages", {"{{direction}}": "fedids_message_bytes_total"}, "decbytes", 6),
            make_graph(
                "Server CPU cores",
                {"Cores": 'rate(process_cpu_seconds_total{job="server"}[1m])'},
                width=6,
            ),
            make_graph(
                "Server memory",
                {"Resident": 'process_resident_memory_bytes{job="server"}'},
                "decbytes",
                6,
            ),
        ],
    },
)
