"""The commands `cases`, `verdict`, `suppressions` and `devices`."""

import gzip
import json
import shutil

import pytest
from typer.testing import CliRunner

import fedids as api
from fedids.main import app
from fedids_detection.times import DAY
from fedids_flows.writing import write_labelled_log
from support.cases import detect_with_state
from support.traffic import DEVICE, SERVER, START, make_flows, make_healthy_flows, merge_flows

CALLS = make_flows(6, 4444, 600, start=3 * DAY + 100)
OTHER_DEVICE = "192.168.1.6"


def write_zeek_log(path, kind, fields, *rows):
    lines = ["#separator \\x09", f"#path\t{kind}", "\t".join(["#fields", *fields.split()])]
    path.write_text("\n".join([*lines, *("\t".join(map(str, row)) for row in rows), ""]))


@pytest.fixture(scope="module")
def original_state(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    newcomer = make_healthy_flows(1, device=OTHER_DEVICE, start=3 * DAY)
    detect_with_state(state, make_healthy_flows(4), CALLS, newcomer)
    return state


@pytest.fixture
def state(original_state, tmp_path):
    return shutil.copytree(original_state, tmp_path / "state")


@pytest.fixture
def case(state):
    return api.cases(state)[0]


@pytest.fixture
def run_command(state):
    """Run a command on `state` in this process, and return its output."""

    def run_command(*arguments, **options):
        arguments = [*map(str, arguments), "--state", str(state)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False, **options)
        assert result.exit_code == 0, result.output
        return result.output

    return run_command


def test_daily_runs_lead_to_a_case_and_a_verdict(fedids, tmp_path):
    for day in range(4):
        (directory := tmp_path / f"logs/2023-11-{15 + day}").mkdir(parents=True)
        flows = make_healthy_flows(1, start=day * DAY)
        flows = merge_flows(flows, CALLS) if day == 3 else flows
        write_labelled_log(flows, directory / "conn.00-24.log.gz")
        if day < 3:
            assert not api.detect(tmp_path / "logs", state=tmp_path / "state/mine")
    lookup = START + 3 * DAY, DEVICE, "Bad\x1b[2J.example.", f"alias.example,{SERVER}"
    write_zeek_log(directory / "dns.00-24.log", "dns", "ts id.orig_h query answers", lookup)
    lease = START + 3 * DAY - 9, DEVICE, "B8:27:EB:00:00:01", "[red]camera"
    write_zeek_log(directory / "dhcp.00-24.log", "dhcp", "ts assigned_addr mac host_name", lease)
    result = fedids("detect", "logs", "--state", "state/mine")
    alert = json.loads(result.stdout)["fedids"]
    assert alert["peer"] == "bad?[2j.example"
    assert "Passed over 72 flows" in result.stderr
    assert alert["case"] == api.detect(tmp_path / "logs")[0]["fedids"]["case"]

    case = json.loads(fedids("cases", "--json").stdout)
    summary = [case[key] for key in ("id", "device", "state", "severity")]
    assert summary == [alert["case"], DEVICE, "open", 2]
    assert [finding["flows"] for finding in case["findings"]] == [6]
    assert "[red]camera" in fedids("cases").stdout
    fedids("verdict", alert["case"].upper(), "harmless", "--note", "an update")
    output = fedids("cases", alert["case"]).stdout
    assert all(text in output for text in ("found it harmless. an update", CALLS["uid"][-1]))


@pytest.mark.parametrize(
    "record", [{"server_name": "c2.example"}, {"host": "C2.example:4444", "trans_depth": 1}]
)
def test_tls_or_http_log_names_the_alerts_peer(tmp_path, record):
    write_labelled_log(make_flows(20, 4444, 60), tmp_path / "conn.log")
    record |= {"ts": "2023-11-15T00:00:00.2Z", "id.orig_h": DEVICE, "id.resp_h": SERVER}
    (tmp_path / "other.gz").write_bytes(gzip.compress(json.dumps(record).encode()))
    [alert] = api.detect([tmp_path / "conn.log", tmp_path / "other.gz"])
    assert alert["fedids"]["peer"] == "c2.example"


def test_directory_without_a_store_is_reported(fedids):
    assert "No sensor" in fedids("cases", "--state", ".", ok=False).stderr


def test_note_cannot_control_the_terminal(run_command, case):
    run_command("verdict", case["id"], "infected", "--note", "pasted \x1b[31m\x9bline")
    assert r"pasted \x1b[31m\x9bline" in run_command("cases", case["id"], env={"COLUMNS": "200"})


def test_harmless_finding_is_listed_and_removed_as_a_suppression(run_command, case):
    finding_id, scope = case["findings"][0]["id"], "203.0.113.0/24 tcp/4444"
    assert finding_id in run_command("cases", case["id"])
    options = "--finding", finding_id, "--revision", case["revision"]
    assert scope in run_command("verdict", case["id"], "harmless", *options)
    assert finding_id in run_command("suppressions")
    assert json.loads(run_command("suppressions", "--json"))["case"] == case["id"]
    run_command("suppressions", "--remove", finding_id)
    assert run_command("suppressions") == "No suppressions.\n"


def test_devices_reports_a_new_device_and_its_limited_signals(run_command):
    old, new = map(json.loads, run_command("devices", "--json").splitlines())
    assert (old["is_new"], old["limitations"], new["is_new"]) == (False, [], True)
    assert "new, learning" in run_command("devices")
    assert new["limitations"][0] in run_command("devices", OTHER_DEVICE)


def test_merged_device_keeps_its_name_addresses_and_cases(run_command, state):
    run_command("devices", DEVICE, "--name", "Küche")
    run_command("devices", "küche", "--merge-into", OTHER_DEVICE)
    [device] = api.devices(state)
    assert (device["name"], sorted(device["addresses"])) == ("Küche", [DEVICE, OTHER_DEVICE])
    assert api.cases(state)[0]["device_id"] == device["id"]


def test_forgotten_device_keeps_its_case(run_command, state, case):
    run_command("devices", DEVICE, "--forget")
    assert [device["address"] for device in api.devices(state)] == [OTHER_DEVICE]
    assert CALLS["uid"][-1] in run_command("cases", case["id"])


def test_client_name_variable_does_not_rename_a_device(run_command, state):
    run_command("devices", DEVICE, env={"FEDIDS_NAME": "north"})
    assert api.device(state, DEVICE)["name"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("verdict x infected", "no case 'x'"),
        ("suppressions --remove x", "no suppression 'x'"),
        ("devices --forget", "Give a DEVICE"),
        ("devices 1 --forget --name x", "only one of"),
        ("devices 192.168 --forget", "several devices"),
        ("devices 5 --forget", "no device"),
        ("devices 1 --merge-into 1", "into itself"),
    ],
)
def test_invalid_arguments_are_explained(run_command, arguments, message):
    with pytest.raises(api.FedidsError, match=message):
        run_command(*arguments.split())
