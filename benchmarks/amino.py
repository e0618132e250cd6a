"""CPU time of the amino encoder, and of Biopython's ProteinAnalysis, on distinct rows.

Run: python benchmarks/amino.py [ROWS]
"""

import json
import sys
import time

import numpy as np

from fedids_common.features.paper.amino import Amino
from fedids_common.features.paper.protein import RESIDUES
from support.protein import compute_with_biopython


def main(row_count: int) -> None:
    numbers = np.random.default_rng(0).choice(20**11, row_count, replace=False)
    digits = numbers[:, None] // 20 ** np.arange(11) % 20
    sequences = ["".join([RESIDUES[digit] for digit in row]) for row in digits.tolist()]
    x, amino = digits.astype(np.float64), Amino()
    amino.apply(x[:1], {"low": 0, "span": 19})  # loads Biopython's tables
    start_time = time.process_time()
    actual = amino.apply(x, amino.fit(x))
    split_time = time.process_time()
    expected = [compute_with_biopython(sequence) for sequence in sequences]
    end_time = time.process_time()
    result = {
        "rows": row_count,
        "cpu_seconds": round(split_time - start_time, 2),
        "biopython_cpu_seconds": round(end_time - split_time, 2),
        "times_faster": round((end_time - split_time) / (split_time - start_time), 1),
        "largest_difference": float(np.abs(actual - np.array(expected)).max()),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
