import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids_base.errors import FedidsError
from fedids_common.storage.bundle import BundleFormat, CorruptBundleError
from support.tensor_groups import TENSOR_GROUPS, to_comparable

FORMAT = BundleFormat("test", 1)


@given(TENSOR_GROUPS)
def test_bundle_round_trips(groups):
    assert to_comparable(FORMAT.unpack(FORMAT.pack({}, groups), "")[1]) == to_comparable(groups)


@given(TENSOR_GROUPS, st.data())
def test_flipped_bit_is_detected(groups, data):
    content = bytearray(FORMAT.pack({"round": 7}, groups))
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(CorruptBundleError):
        FORMAT.unpack(bytes(content), "")


def test_newer_format_version_is_rejected():
    with pytest.raises(FedidsError, match="newer fedids"):
        FORMAT.unpack(BundleFormat("test", 2).pack({}, {}), "")
