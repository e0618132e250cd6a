"""The output of `fedids status`, `fedids models` and `fedids controllers`."""

import time
from datetime import timedelta
from typing import Any

from fedids.views.scores import describe_conversation_model
from fedids.views.terminal import create_console, create_table, format_count
from fedids_detection.times import format_minute

ROLLBACK_NOTICE = "A rollback holds until the data changes, or `fedids models --lift`."
_SCORES = {"accuracy": "Accuracy", "alert_recall": "Attacks flagged", "alert_fpr": "Benign flagged"}


def show_status(status: dict[str, Any]) -> None:
    print(f"Round {status['round']} of {status['rounds']}, {status['phase']}.")
    sites = dict(sorted(status["sites"].items()))
    connected_count = sum(site["connected"] for site in sites.values())
    print(f"Sites: {connected_count} of {len(sites)} connected; a round needs {status['quorum']}.")
    if status["waiting_for"]:
        print(f"Waiting for {status['waiting_for']}.")
    print(f"Model {status['model']} is published." if status["model"] else "No model yet.")
    if metrics := status["metrics"]:
        print(
            f"Accuracy {metrics['accuracy']:.2%}, F1 {metrics['f1']:.2%}, "
            f"{metrics['benign_fpr']:.2%} of benign flows flagged, on {metrics['rows']:,} flows."
        )
    if status["synthetic"]:
        print("The traffic is synthetic, so its scores say nothing about real networks.")
    if withheld := status["models_withheld"]:
        reason = status["latest_withheld"]
        print(f"Models withheld: {withheld}; see `fedids models`. {reason}".strip())
    if status["rolled_back"]:
        print(ROLLBACK_NOTICE)
    if status["unguarded"]:
        print(status["unguarded"])
    if status["epsilon"] is not None:
        print(f"Privacy spent: epsilon {status['epsilon']:.3g}.")
    if refused := status["refused"]:
        print("Refused:", ", ".join(f"{count} {reason}" for reason, count in refused.items()))
    table = create_table("Site", "State", "Last seen", "Device", "Rows", "Training", "Model")
    for name, site in sites.items():
        table.add_row(
            name,
            "connected" if site["connected"] else "MISSING",
            "now" if site["connected"] else _format_age(site["last_seen"]),
            site["device"] or "-",
            f"{site['rows']:,}" if site["rows"] else "-",
            f"{site['training_seconds']:.2f} s" if site["rows"] else "-",
            str(site["model"] or "-"),
        )
    create_console().print(table if sites else "No site has joined.")
    if sites:
        _show_detection(status, sites)
    for name, site in sites.items():
        if site["problem"]:
            print(f"{name}: {site['problem']}")
        if site["set_aside"]:
            print(f"{name} is set aside: {site['set_aside']}.")
        if site["kept"]:
            print(f"{name} keeps its model, since {site['kept']}.")
        if site["sensor"] and site["model"] and site["model_in_use"] != site["model"]:
            print(f"{name} holds model {site['model']} but cannot detect with it; see its log.")


def show_models(models: list[dict[str, Any]]) -> None:
    table = create_table("Model", "Made (UTC)", "Sites", *_SCORES.values(), "State")
    for model in models:
        scores = ("-" if model[key] is None else f"{model[key]:.2%}" for key in _SCORES)
        created = model["created"][:16].replace("T", " ")
        table.add_row(str(model["model"]), created, str(model["sites"]), *scores, model["state"])
    create_console().print(table if models else "No model yet.")
    for model in models:
        if model["state"] == "current" and (summary := model["conversation_model"]):
            print(f"Model {model['model']}: {describe_conversation_model(summary)}")
        if model["state"] == "withheld":
            print(f"Model {model['model']} is {model['reason']}.")
        for name, reason in (model["set_aside"] or {}).items():
            print(f"Model {model['model']} was made without {name}: {reason}.")


def show_controllers(controllers: list[dict[str, Any]]) -> None:
    table = create_table("Controller", "Confirmed by", "Until (UTC)")
    for controller in controllers:
        expiry = "withdrawn" if controller["withdrawn"] else format_minute(controller["until"])
        table.add_row(controller["peer"], ", ".join(controller["sites"]) or "-", expiry)
    create_console().print(table if controllers else "No site has shared a controller.")


def _show_detection(status: dict[str, Any], sites: dict[str, Any]) -> None:
    table = create_table("Site", "Role", "Benign", "Malicious", "Latest flow", "Open cases")
    for name, site in sites.items():
        sensor = site["sensor"] or {}
        flows = (_format_number(site["labels"].get(label)) for label in ("benign", "malicious"))
        age = _format_age(sensor.get("newest_flow") or 0)
        table.add_row(name, site["role"], *flows, age, _format_number(sensor.get("open_cases")))
    create_console().print(table)
    sensors = (site["sensor"] for site in sites.values())
    if sharing := [sensor for sensor in sensors if sensor and sensor["shares"]]:
        raised, spared = (sum(sensor[key] for sensor in sharing) for key in ("raised", "spared"))
        print(
            f"Shared: {format_count(status['controllers'], 'controller')}, and the sightings of "
            f"{format_count(status['sighted_sites'], 'site')}.\n"
            f"At the sites that share, that has raised {format_count(raised, 'finding')} and "
            f"spared {format_count(spared, 'alert')}."
        )


def _format_number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _format_age(timestamp: float) -> str:
    age = timedelta(seconds=round(time.time() - timestamp))
    return "-" if not timestamp else f"{age.days:,} days ago" if age.days > 1 else f"{age} ago"
