"""What a site gains by joining: the same held-out site alone, and in a federation over gRPC.

Run: python benchmarks/joining.py DATA [--twins]

The eight healthy devices in DATA are cut into two halves, and each half is held out in turn. The
other half are four members without labels, each with an IoT-23 infection spliced in on its fourth
day. Their cases get true verdicts, and the controllers are shared. A fifth member has the other
IoT-23 captures, with their labels. The held-out site only watches, so no model saw its devices.

No two devices here are of one vendor's, apart from two cameras. With --twins, three members also
have copies of the held-out devices' logs, which shows the most that sightings could give.
"""

import argparse
import json
import logging
import re
import signal
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from urllib.request import urlopen

import polars as pl

import fedids
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows, stream_records
from fedids_flows.schema import Records
from fedids_flows.writing import write_labelled_log
from sensor import DAY, get_busiest_source, get_delay_minutes, report
from support import stack as harness

SHARED = ("8-1", "20-1", "34-1", "42-1")
LAYERS = {
    "model and controllers": ("--ignore", "sightings"),
    "model and sightings": ("--ignore", "controllers"),
    "joined": (),
}
START = (time.time() // DAY - 23) * DAY  # so that the logs end about now
HEALTHY, HISTORY, CONFIRMED, FIRST_DAY, LATER = (f"10.0.{net}." for net in range(5))


def move_device(records: Records, address: str, start: float) -> Records:
    """Return one device's flows and look-ups at `address` from `start`, without labels."""
    is_own, shift = (
        pl.col("id.orig_h") == get_busiest_source(records.flows),
        start - records.flows["ts"].min(),
    )
    changes = pl.col("ts") + shift, pl.lit(address).alias("id.orig_h")
    flows, names = (part.filter(is_own).with_columns(changes) for part in records)
    return Records(
        flows.with_columns(label=pl.lit(None, pl.String), family=pl.lit(None, pl.String)), names
    )


def read_device(directory: Path) -> Records:
    lookups = stream_records(directory / "dns.log.gz", {}, ReadStats())
    return Records(read_flows([directory]), pl.concat(part.names for part in lookups))


def replace_controllers(infection: Records) -> Records:
    """Return the same flows, to controllers that no site has seen."""
    return Records(infection.flows.with_columns(pl.col("id.resp_h").str.replace(r"^\d+", "23")))


def write_site(directory: Path, parts: Iterable[Records]) -> None:
    """Append `parts` to the site's logs, in the order in which Zeek would write them."""
    flows, names = map(pl.concat, zip(*parts, strict=True))
    directory.mkdir(exist_ok=True)
    lookups = names.sort("ts").select("ts", "id.orig_h", "answers", query="name")
    write_labelled_log(
        flows.sort(pl.col("ts") + pl.col("duration").fill_null(0)), directory / "part"
    )
    with (directory / "dns.log").open("a") as dns, (directory / "conn.log").open("ab") as conn:
        header = "#separator \\x09\n#path\tdns\n#fields\t"
        print(
            header + lookups.write_csv(separator="\t", null_value="-"), end="", file=dns, flush=True
        )
        conn.write((directory / "part").read_bytes())


def run_federation(
    stack: harness.Stack,
    members: dict[str, list[Records]],
    lab: list[Path],
    malicious_uids: set[str],
) -> dict:
    """Return the server's status once a run has trained on the members' verdicts."""
    for name, parts in members.items():
        write_site(directory := stack.directory / name, parts)
        fedids.detect(directory / "conn.log", state=(state := directory / "state"))
        for case in fedids.cases(state):
            if not any(
                flow["uid"] in malicious_uids for flow in fedids.case(state, case["id"])["flows"]
            ):
                fedids.verdict(state, case["id"], "harmless")
        start_client(stack, name, "--watch", directory / "conn.log", "--share")
    start_client(stack, "lab", *(word for path in lab for word in ("--data", path)))
    stack.wait_for_status(lambda status: status["model"] and status["sighted_sites"])
    for name in members:
        for case in fedids.cases(state := stack.directory / name / "state", status="open"):
            fedids.verdict(state, case["id"], "infected", share=True)
    previous_run = stack.get_status()["run"]
    return stack.wait_for_status(
        lambda status: status["run"] != previous_run and status["phase"] == "idle"
    )


def start_client(stack: harness.Stack, name: str, *options: object) -> harness.FedidsProcess:
    connection = (
        "--server",
        stack.address,
        "--token-file",
        stack.state_directory / "join.token",
        "--name",
        name,
    )
    return stack.run("client", *connection, "--state", stack.directory / name / "state", *options)


def collect_alerts(site: harness.FedidsProcess, port: int, flows: int) -> list[dict]:
    def has_read_all() -> bool:
        with urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            return float(re.search(rb"\nfedids_detect_flows_total (\S+)", page.read())[1]) >= flows

    harness.wait_until(has_read_all, "the held-out site to read its log")
    site.send_signal(signal.SIGTERM)  # on which it finishes its batch
    site.wait()
    return [json.loads(line) for line in site.output.splitlines() if line.startswith("{")]


def summarize_alerts(
    alerts: list[dict], log: pl.DataFrame, malicious_uids: set[str]
) -> dict[str, object]:
    def compute_delays(net: str) -> dict[str, float]:
        """Return the minutes from each infection's first flow to its first alert, if any."""
        malicious, delays = log.filter(pl.col("uid").is_in(list(malicious_uids))), {}
        for n, name in enumerate(SHARED, 1):
            start = malicious.filter(pl.col("id.orig_h") == f"{net}{n}")["ts"].min()
            matches = [
                a for a in alerts if a["uid"] in malicious_uids and a["src_ip"] == f"{net}{n}"
            ]
            if matches:
                delays[name] = get_delay_minutes(matches, start)
        return delays

    firsts = (
        log.filter(pl.col("id.orig_h").str.starts_with(CONFIRMED))
        .sort("ts")
        .unique("id.orig_h", keep="first")
    )
    alerted = {(part["src_ip"], part["uid"]) for part in alerts}
    return {
        "false_alerts": sum(part["src_ip"].startswith(HEALTHY) for part in alerts),
        "found_in_history": len({a["src_ip"] for a in alerts if a["src_ip"].startswith(HISTORY)}),
        "named_at_first_flow": len(alerted & set(firsts["id.orig_h", "uid"].rows())),
        "minutes_with_another_controller": compute_delays(FIRST_DAY),
        "minutes_of_later_infections": compute_delays(LATER),
    }


def evaluate_held_out(
    held_out: list[Records],
    others: list[Records],
    captures: dict[str, Path],
    baseline: fedids.Detector,
    twins: bool,
) -> None:
    infections = [
        Records(read_flows([captures[name]]).filter(label="malicious")) for name in SHARED
    ]
    malicious_uids = {uid for part in infections for uid in part.flows["uid"]}
    healthy = [move_device(part, f"{HEALTHY}{n}", START) for n, part in enumerate(held_out, 1)]
    members = {
        f"member-{n}": [
            move_device(part, "192.168.1.2", START),
            move_device(infection, "192.168.1.2", START + 3 * DAY),
            *(healthy if twins and n < 3 else ()),
        ]
        for n, (part, infection) in enumerate(zip(others, infections, strict=True))
    }
    past, present = [], list(healthy)
    for n, infection in enumerate(infections, 1):
        past += [move_device(Records(infection.flows.sort("ts").head(1)), f"{HISTORY}{n}", START)]
        present += [
            move_device(infection, f"{CONFIRMED}{n}", START + 20 * DAY),
            move_device(replace_controllers(infection), f"{FIRST_DAY}{n}", START + 20 * DAY),
            move_device(held_out[n - 1], f"{LATER}{n}", START),
            move_device(replace_controllers(infection), f"{LATER}{n}", START + 3 * DAY),
        ]
    log = pl.concat(part.flows for part in present)

    with tempfile.TemporaryDirectory() as root, harness.Stack(Path(root)) as stack:
        write_site(directory := stack.directory / "held-out", past)
        stack.start_server("--clients", len(members) + 1 + len(LAYERS))
        ports = {layers: harness.find_free_port() for layers in LAYERS}
        sites = {
            layers: start_client(
                stack,
                f"own-{n}",
                "--watch",
                directory / "conn.log",
                "--metrics",
                ports[layers],
                *options,
            )
            for n, (layers, options) in enumerate(LAYERS.items())
        }
        lab = [path for name, path in captures.items() if name not in SHARED]
        model_number = run_federation(stack, members, lab, malicious_uids)["model"]
        for name in (f"own-{n}" for n in range(len(LAYERS))):
            stack.wait_for_status(
                lambda status, name=name: status["sites"][name]["model"] == model_number
            )
        write_site(directory, present)
        model = fedids.load_model(stack.state_directory / "model.fedids")
        alerts = {
            "alone": fedids.detect(directory),
            "model": fedids.detect(directory, model),
            **{
                name: collect_alerts(sites[name], ports[name], len(log) + len(past))
                for name in LAYERS
            },
        }
    for layers, layer_alerts in alerts.items():
        report(layers, **summarize_alerts(layer_alerts, log, malicious_uids))
    for name, detector in (("IoT-23 alone", baseline), ("the federation's", model)):
        flags = [
            detector.predict(flows)["score"] > detector.model.header.threshold
            for flows, _ in held_out
        ]
        report(
            f"{name} model",
            number=detector.model.header.number,
            flagged=[int(o.sum()) for o in flags],
            flows=[len(o) for o in flags],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--twins", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    harness.TIMEOUT_SECONDS = 600
    captures = {
        path.name.partition("Capture-")[2]: path
        for path in sorted((arguments.data / "iot23/captures").iterdir())
    }
    directories = [
        part
        for kind in ("lsif", "fit")
        for part in sorted((arguments.data / "healthy" / kind).iterdir())
    ]
    baseline = fedids.train(list(captures.values()), partition="by-file")
    for half in (0, 1):
        report("held out", devices=[part.name for part in directories[half::2]])
        held_out, others = (
            list(map(read_device, directories[offset::2])) for offset in (half, 1 - half)
        )
        evaluate_held_out(held_out, others, captures, baseline, arguments.twins)


if __name__ == "__main__":
    main()
