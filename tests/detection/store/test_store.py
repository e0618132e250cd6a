import sqlite3
from contextlib import closing

import pytest

import fedids
from fedids_detection.store import STORE_FILE_NAME, SensorStore


def test_newer_store_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / STORE_FILE_NAME)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(fedids.FedidsError, match="newer fedids"):
        fedids.cases(tmp_path)


@pytest.mark.parametrize(("content", "message"), [("", "is empty"), ("text" * 999, "is damaged")])
def test_empty_or_damaged_store_is_reported_and_left_unchanged(tmp_path, content, message):
    (path := tmp_path / STORE_FILE_NAME).write_text(content)
    with pytest.raises(fedids.FedidsError, match=f"{STORE_FILE_NAME} {message}"):
        SensorStore(tmp_path)
    assert path.read_text() == content


def test_new_store_is_private(tmp_path):
    SensorStore(tmp_path).close()
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]
