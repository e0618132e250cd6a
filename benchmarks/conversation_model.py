"""What a model that is trained without labels finds, and how often it is wrong.

Run: python benchmarks/conversation_model.py DATA {infected,healthy,joining,cost} [--classifier]

DATA holds healthy, computers, infected and iot23/captures. Models are trained with default settings
over gRPC on the unlabelled logs of healthy/{lsif,fit,unsw}, so every infection is held out, and
each of those sources is tested with a model of the other two. --classifier adds the labelled IoT-23
captures to training, and leaves IoT-23 out of the test. The generator's ranges and the minimum
thresholds were last chosen with the healthy logs and the DEVELOPMENT infections in view.
"""

import argparse
import csv
import json
import logging
import math
import os
import statistics
from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path

import polars as pl

import fedids
from fedids_common.conversations.scorer import compute_scores
from fedids_common.features.conversation import HAS_ENOUGH_CALLS, HIDDEN_NAMES
from fedids_detection.cases.outbox import Outbox
from fedids_detection.ingest.batch import detect_in_files
from fedids_detection.sensor import Sensor
from fedids_detection.store import SensorStore
from fedids_flows.discovery import find_logs

SOURCES = ("lsif", "fit", "unsw")
COMPUTERS = {"ubuntu": (), "windows-public": ("147.32.83.234/32",), "rita-office": ()}
UNLISTED = {"botnet-4": "10.0.2.19", "simda": "192.168.1.116"}
DEVELOPMENT = ("comfoo", "merlin", "trickbot", "win1", "dnscat2", "kitsune", "-44-1", "-20-1")
LAYERS = {"new-peer": "history", "conversation": "conversation model"}
LAYERS |= dict.fromkeys(("dropper", "classifier", "beacon", "novelty"), "flow model")


def print_figures(job, **figures):
    print(json.dumps({"job": job} | figures), flush=True)


def train_model(arguments, paths, **options):
    paths = [*paths, *[arguments.data / "iot23/captures"] * arguments.classifier]
    return fedids.train(
        paths, partition="by-file", transport="grpc", seed=arguments.seed, **options
    )


def list_sources(arguments, without=None):
    return [arguments.data / "healthy" / name for name in SOURCES if name != without]


def get_layer(alert):
    return LAYERS.get(alert["fedids"]["signal"], "rules")


def list_infections(data):
    """Yield each infected log, its device, and its controllers if the log is contiguous."""
    with (data / "infected/manifest.csv").open() as manifest:
        for row in csv.DictReader(manifest):
            controllers = row["controller_addresses"].split() if row["contiguous"] == "yes" else []
            yield data / "infected" / row["name"], row["device_address"], controllers
    for name, device in UNLISTED.items():
        yield data / "infected" / name, device, []
    for capture in sorted(data.glob("iot23/captures/*Malware*")):
        attacks = fedids.load_flows(capture).filter(label="malicious")
        calls = attacks.filter(pl.col("family").str.contains("(?i)c&c|download"))
        yield capture, attacks["id.orig_h"].mode()[0], calls["id.resp_h"].unique().to_list()


def measure_delays(log, controllers, alerts):
    """Return for each layer the minutes from the first call to an alert that names a controller."""
    calls = fedids.load_flows(log).filter(pl.col("id.resp_h").is_in(controllers))
    delays = {}
    for alert in sorted(alerts, key=lambda alert: alert["timestamp"]):
        if alert["dest_ip"] in controllers:
            seconds = datetime.fromisoformat(alert["timestamp"]).timestamp() - calls["ts"].min()
            delays.setdefault(get_layer(alert), round(seconds / 60, 1))
    return delays


def measure_infected(arguments):
    """The conversation model takes no flow from another signal, so one run shows every layer."""
    model, named = train_model(arguments, list_sources(arguments)), Counter()
    delays = defaultdict(list)
    for log, device, controllers in list_infections(arguments.data):
        if arguments.classifier and "iot23" in str(log.relative_to(arguments.data)):
            continue
        alerts = [alert for alert in fedids.detect(log, model) if alert["src_ip"] == device]
        layers = Counter(map(get_layer, alerts))
        named.update(["logs", *layers, *(f"only {name}" for name in layers if len(layers) == 1)])
        part = "development" if any(name in log.name for name in DEVELOPMENT) else "held out"
        named.update([part, *[f"missed in {part}"] * (not layers)])
        minutes = measure_delays(log, controllers, alerts) if controllers else None
        if minutes is not None:
            for name in "all layers", part:
                delays[name].append(min(minutes.values(), default=math.inf))
            delays["without models"].append(
                min(minutes.get(n, math.inf) for n in ("rules", "history"))
            )
        print_figures("infection", log=log.name, alerts=layers, minutes=minutes)
    print_figures("infections", named=named)
    for name, values in delays.items():
        print_figures(
            name, logs=len(values), median_minutes=statistics.median(values), most=max(values)
        )


def measure_healthy(arguments):
    def count_alerts(log, model, home_net=()):
        alerts = fedids.detect(log, model, home_net=home_net)
        for alert in alerts:
            print_figures(
                "false alert", log=log.name, layer=get_layer(alert), why=alert["fedids"]["reason"]
            )
        return Counter(map(get_layer, alerts))

    for source in SOURCES:
        model = train_model(arguments, list_sources(arguments, without=source))
        logs = sorted((arguments.data / "healthy" / source).iterdir())
        print_figures(
            source, false_alerts=sum((count_alerts(log, model) for log in logs), Counter())
        )
    model = train_model(arguments, list_sources(arguments))
    for name, home_net in COMPUTERS.items():
        print_figures(
            name, false_alerts=count_alerts(arguments.data / "computers" / name, model, home_net)
        )
    logs = list_other_devices(arguments)
    print_figures(
        "other devices",
        logs=len(logs),
        false_alerts=sum((count_alerts(log, model) for log in logs), Counter()),
    )


def list_other_devices(arguments):
    patterns = ["healthy/firewall/*", "healthy/sentinel/*", "healthy/somfy"]
    patterns += [] if arguments.classifier else ["iot23/captures/*Honeypot*"]
    return [path for pattern in patterns for path in sorted(arguments.data.glob(pattern))]


def compute_features(log):
    sensor, parts = Sensor(SensorStore(None)), []
    sensor.on_features = parts.append
    detect_in_files(sensor, [log], Outbox(sensor.store, lambda _: None, rate_limited=False))
    return pl.concat(parts).filter(~pl.col("baseline"), HAS_ENOUGH_CALLS) if parts else None


def measure_joining(arguments):
    """Compare each site's own network with the federation's, at thresholds of equal recall.

    The healthy conversations are those of devices that no site has, with and without their names.
    """
    calls = [
        rows.filter(pl.col("address").is_in(controllers))
        for log, _, controllers in list_infections(arguments.data)
        if controllers and (rows := compute_features(log)) is not None
    ]
    calls = [rows for rows in calls if rows.height]
    logs = [log for log in list_other_devices(arguments) if log.parent.name != "sentinel"]
    logs += [arguments.data / "computers" / name for name in COMPUTERS]
    parts = [(log.name, rows) for log in logs if (rows := compute_features(log)) is not None]
    healthy = pl.concat(rows.with_columns(log=pl.lit(name)) for name, rows in parts)
    hidden = healthy.filter(named=1).with_columns(**HIDDEN_NAMES, log=pl.col("log") + " hidden")
    healthy = pl.concat([healthy, hidden], how="vertical_relaxed")

    def count_false_alerts(paths):
        model = train_model(arguments, paths).model.conversation_model
        peaks = sorted(compute_scores(model, rows).max() for rows in calls)
        scored = healthy.with_columns(score=compute_scores(model, healthy))
        scores = scored.group_by("log", "key").agg(pl.max("score"))["score"]
        return {f"{len(peaks) - n} of {len(peaks)}": (scores >= peaks[n]).sum() for n in range(3)}

    conversation_count = healthy.n_unique(["log", "key"])
    print_figures(
        "joined",
        conversations=conversation_count,
        false_alerts=count_false_alerts(list_sources(arguments)),
    )
    for log in find_logs(list_sources(arguments)):
        try:
            print_figures("alone", site=log.parent.name, false_alerts=count_false_alerts([log]))
        except fedids.FedidsError as error:
            print_figures("alone", site=log.parent.name, error=str(error))


def measure_cost(arguments):
    """Report the least CPU time of each command, with and without the conversation model."""

    def time_call(command, variant, function, *inputs, **options):
        started_at = sum(os.times()[:4])  # which includes the sites' processes
        result = function(*inputs, **options)
        seconds[command][variant].append(sum(os.times()[:4]) - started_at)
        return result

    logs = "computers/rita-office", "infected/ctu-trickbot", "healthy/lsif/Ring_Doorbell"
    sources, seconds = list_sources(arguments), defaultdict(lambda: defaultdict(list))
    train_model(arguments, sources[1:2], rounds=1)  # which imports everything
    for name, rate in [("without", 0), ("with", None)] * arguments.repeats:
        model = time_call(
            "train", name, train_model, arguments, sources, conversation_alert_rate=rate
        )
        for log in logs:
            time_call(f"detect {log}", name, fedids.detect, arguments.data / log, model)
    for command, runs in seconds.items():
        before, after = min(runs["without"]), min(runs["with"])
        print_figures(command, cpu_seconds=round(before, 2), ratio=round(after / before, 2))


def main():
    jobs = {"infected": measure_infected, "healthy": measure_healthy}
    jobs |= {"joining": measure_joining, "cost": measure_cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--classifier", action="store_true")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--repeats", type=int, default=2, help="of the cost job")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    jobs[arguments.job](arguments)


if __name__ == "__main__":
    main()
