"""The output of `fedids train` and `fedids evaluate`."""

from collections.abc import Mapping
from typing import Any

from fedids.views.terminal import create_console, create_table, format_count

_METRIC_TITLES = {
    "accuracy": "Accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "auc": "ROC AUC",
    "mcc": "MCC",
    "benign_fpr": "Benign flows called attacks",
    "majority_accuracy": "Always the commonest class",
    "alert_recall": "Attacks over the alert threshold",
    "alert_fpr": "Benign flows over it",
}


def show_training_summary(metrics: dict[str, Any], features: str) -> None:
    for name, reason in metrics["set_aside"].items():
        print(f"{name} was set aside: {reason}.")
    for attack in metrics.get("attacks", ()):
        rate = "unknown" if attack["success_rate"] is None else f"{attack['success_rate']:.1%}"
        attackers = format_count(len(attack["sites"]), "site")
        print(f"The success rate of {attack['kind']} from {attackers} is {rate}.")
    if metrics["failure"]:
        print(f"This model is of no use: {metrics['failure']}.")
    if summary := metrics.get("conversation_model"):
        print(describe_conversation_model(summary))
        for name, reason in summary["set_aside"].items():
            print(f"{name} was set aside from the conversation model: {reason}.")
        print("To see how it does at a site, run `fedids evaluate` on that site's logs.")
    if "accuracy" not in metrics:
        print("All the traffic is clean, so the model detects novelty and has no classifier.")
        print(f"Features: {features}.")
        return
    rounds, seconds = format_count(metrics["plan"]["rounds"], "round"), metrics["seconds"]
    megabytes = (metrics["bytes_sent"] + metrics["bytes_received"]) / 1e6
    print(f"Trained {metrics['parameters']:,} parameters for {rounds} in {seconds:.1f} s.")
    print(f"Features: {features}. Messages: {megabytes:,.1f} MB.")
    columns = {"Synthetic test flows" if metrics["synthetic"] else "Test flows": metrics}
    if metrics["without_repeats"]:
        columns["Without repeats"] = metrics["without_repeats"]
    if len(metrics["per_site"]) > 1:
        columns["Worst site"] = metrics["worst_site"]
        print(f"The worst site, by balanced accuracy, is {metrics['worst_site']['name']}.")
    _show_metrics(columns)
    if metrics["without_repeats"]:
        print("A repeat equals a training flow apart from its time, addresses and source port.")
    if metrics["synthetic"]:
        print("The traffic is synthetic, so these scores say nothing about real networks.")


def describe_conversation_model(summary: dict[str, Any]) -> str:
    named, nameless = (_format_rate(rate) for rate in summary["false_alerts_per_device_day"])
    return (
        f"The conversation model learnt from {summary['device_days']:,.0f} device-days at "
        f"{format_count(summary['sites'], 'site')}. False alerts per held-out device-day: {named}, "
        f"or {nameless} where names are not logged."
    )


def show_site_report(report: dict[str, Any]) -> None:
    has_model = report["model"] is not None
    print(f"Model {report['model']}. {report['trained_on']}" if has_model else "No model yet.")
    print(
        f"Alerts per device-day: {_format_rate(report['alerts_per_device_day'])}, of which "
        f"{_format_rate(report['model_alerts_per_device_day'])} from models "
        f"({format_count(report['alerts'], 'alert')} in {report['device_days']:,.1f} device-days)."
    )
    counts = ", ".join(f"{n:,} {state}" for state, n in report["model_only"].items() if n)
    print(f"Findings that only a model raised: {counts or 'none'}.")
    for finding in report["model_only_findings"]:
        print(f"  {finding['state']}: {finding['reason']}")


def _format_rate(rate: float | None) -> str:
    return "unknown" if rate is None else f"{rate:.3f}"


def show_evaluation(metrics: dict[str, Any]) -> None:
    if "alerts_per_device_day" in metrics:
        show_site_report(metrics)
        return
    _show_metrics({"Score": metrics})
    if row_count := metrics["rows_left_out"]:
        print(f"Left out {row_count:,} flows that lack a label or the model's features.")
    if metrics["trained_on_synthetic"]:
        print("This model was trained on synthetic traffic.")


def _show_metrics(columns: Mapping[str, Mapping[str, Any]]) -> None:
    """Print the metrics in `columns` side by side, then the confusion matrix of the first."""
    table = create_table("", *columns)
    table.add_row("Flows", *(f"{metrics['rows']:,}" for metrics in columns.values()))
    for key, title in _METRIC_TITLES.items():
        spec = ".4f" if key in ("auc", "mcc") else ".2%"
        values = (metrics[key] for metrics in columns.values())
        table.add_row(title, *("-" if value is None else format(value, spec) for value in values))
    first = next(iter(columns.values()))
    is_wide = len(first["classes"]) > 5
    headers = ["Flows"] if is_wide else [f"called {name}" for name in first["classes"]]
    matrix = create_table("True class", *headers, "Recall")
    for name, row in zip(first["classes"], first["confusion_matrix"], strict=True):
        recall = f"{first['per_class'][name]['recall']:.2%}" if sum(row) else "-"
        matrix.add_row(name, *(f"{count:,}" for count in ([sum(row)] if is_wide else row)), recall)
    create_console().print(table, matrix)
