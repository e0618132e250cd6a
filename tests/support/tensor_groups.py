"""A Hypothesis strategy for tensor groups."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

_NAMES = st.text("abc._", min_size=1, max_size=4)
_FINITE = st.floats(width=32, allow_nan=False, allow_infinity=False)
_ARRAYS = arrays(np.float32, array_shapes(min_dims=0, min_side=0, max_side=3), elements=_FINITE)
TENSOR_GROUPS = st.dictionaries(_NAMES, st.dictionaries(_NAMES, _ARRAYS, max_size=3), max_size=3)


def to_comparable(groups):
    return {g: {name: (a.shape, a.tobytes()) for name, a in groups[g].items()} for g in groups}
