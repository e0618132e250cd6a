from compression import zstd

import pytest

from fedids_base.errors import FedidsError
from fedids_server.sharing.lists import ListDistributor


def test_unusable_files_never_replace_a_distributed_list(tmp_path):
    feed, allowlist = tmp_path / "feed", tmp_path / "allowlist"
    paths = {"known-bad": [feed], "allowlist": [allowlist]}
    feed.write_text("<html>")
    allowlist.write_text("192.0.2.1 443")
    distributor = ListDistributor(paths)
    assert list(distributor.published) == ["allowlist"]
    feed.write_text("evil.example")
    assert distributor.reload()
    assert not distributor.reload()
    feed.write_text("")
    allowlist.write_text("192.0.2.1 https")
    distributor.reload()
    lists = {key: zstd.decompress(value.content) for key, value in distributor.published.items()}
    assert b"\nevil.example\t" in lists["known-bad"]
    assert lists["allowlist"] == b"192.0.2.1 443\n"
    with pytest.raises(FedidsError, match="line 1"):
        ListDistributor(paths)
