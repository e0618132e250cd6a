from compression import zstd

import numpy as np
import pytest
from hypothesis import given

from fedids_common.tensors import InvalidMessageError
from fedids_common.wire.tensors import (
    TensorSchema,
    compress_tensors,
    deserialize_groups,
    serialize_groups,
)
from support.tensor_groups import TENSOR_GROUPS, to_comparable


@given(TENSOR_GROUPS)
def test_serialization_round_trips(groups):
    assert to_comparable(deserialize_groups(serialize_groups(groups))) == to_comparable(groups)


@given(TENSOR_GROUPS)
def test_schema_parses_matching_groups(groups):
    parsed = TensorSchema(groups).parse_groups(serialize_groups(groups))
    assert to_comparable(parsed) == to_comparable(groups)


@pytest.mark.parametrize("data", [b"no frame", zstd.compress(bytes(99)), zstd.compress(bytes(101))])
def test_schema_rejects_compressed_tensor_of_wrong_size(data):
    groups = {"codes": {"move": np.zeros(100, np.int8)}}
    compress_tensors(messages := serialize_groups(groups))
    messages[0].tensors[0].data = data
    with pytest.raises(InvalidMessageError):
        TensorSchema(groups).parse_vectors(messages)
