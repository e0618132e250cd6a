import shutil
from contextlib import closing

import pytest

import fedids
from fedids_base.files import write_atomically
from support.traffic import detect_alerts, get_host_address, make_flows, make_sensor


def test_backup_of_an_open_store_has_its_cases_and_is_private(tmp_path):
    state, copy = tmp_path / "state", tmp_path / "backups/monday"
    sensor = make_sensor(state=state)
    with closing(sensor.store):
        assert detect_alerts(make_flows(60, 23, peer=get_host_address), sensor=sensor)
        fedids.backup(state, copy)
    assert [(path.name, path.stat().st_mode & 0o77) for path in copy.parent.rglob("*")] == [
        ("monday", 0),
        ("sensor.sqlite", 0),
    ]
    assert fedids.cases(copy) == fedids.cases(state) != []


def test_files_that_change_during_a_backup_are_copied_again(tmp_path, monkeypatch):
    state, copy_file, names = tmp_path / "state", shutil.copy2, ["authority.json", "models/1.json"]
    for name in (*names, "deleted"):
        write_atomically(state / name, "old")

    def copy_and_change(source, target):
        copy_file(source, target)
        if (state / "deleted").exists():
            (state / "deleted").unlink()
            for name in names:
                write_atomically(state / name, "new")

    monkeypatch.setattr(shutil, "copy2", copy_and_change)
    fedids.backup(state, copy := tmp_path / "copy")
    assert [path.read_text() for path in copy.rglob("*") if path.is_file()] == ["new", "new"]


@pytest.mark.parametrize(
    ("state", "destination", "message"),
    [
        ("state", "copy", "Cannot back up .*not a database"),
        ("state", "state/copy", "outside --state"),
        ("state", ".", "new directory"),
        (".", "copy", "not the state directory"),
    ],
)
def test_failed_backup_leaves_nothing(tmp_path, state, destination, message):
    write_atomically(tmp_path / "state/sensor.sqlite", "damaged" * 100)
    with pytest.raises(fedids.FedidsError, match=message):
        fedids.backup(tmp_path / state, tmp_path / destination)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["sensor.sqlite", "state"]


def test_backup_includes_a_database_in_a_subdirectory(tmp_path):
    state = tmp_path / "state"
    write_atomically(state / "identity.json", "{}")
    (state / "detect").mkdir()
    sensor = make_sensor(state=state / "detect")
    with closing(sensor.store):
        assert detect_alerts(make_flows(60, 23, peer=get_host_address), sensor=sensor)
        fedids.backup(state, tmp_path / "copy")
    assert fedids.cases(tmp_path / "copy/detect") == fedids.cases(state / "detect")
