import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids_base.errors import FedidsError
from fedids_common.wire.credentials import Credentials


@given(st.text())
def test_malformed_token_is_rejected(text):
    with pytest.raises(FedidsError, match="cut short or mistyped"):
        Credentials.from_token(f"fedids1.{text}")
