"""A vectorised implementation of ten measures of Biopython's ProteinAnalysis."""

from functools import cache
from typing import NamedTuple

import numpy as np

from fedids_common.tensors import Array

RESIDUES = "ARNDCEQGHILKMFPSTWYV"
_WATER_WEIGHT = 18.0153
_GROUPS = ("YWF", "EMALK", "NPGSD", "VIYFWLT")  # aromatic, helix, turn, sheet


class _ResidueTables(NamedTuple):
    sums: Array  # for each residue: weight, hydropathy, and whether it is in each group
    instability: Array  # for each pair of adjacent residues
    bases: dict[int, float]  # residue -> pK
    acids: dict[int, float]
    n_terminal: Array  # the pK of the terminus, for each residue at that end
    c_terminal: Array


@cache
def _load_tables() -> _ResidueTables:
    from Bio.Data.IUPACData import protein_weights
    from Bio.SeqUtils import IsoelectricPoint as charge
    from Bio.SeqUtils.ProtParamData import DIWV, kd

    bases, acids = charge.positive_pKs, charge.negative_pKs
    return _ResidueTables(
        np.array([[protein_weights[r], kd[r], *(r in g for g in _GROUPS)] for r in RESIDUES]).T,
        np.array([DIWV[left][right] for left in RESIDUES for right in RESIDUES]),
        {RESIDUES.index(r): pk for r, pk in bases.items() if r != "Nterm"},
        {RESIDUES.index(r): pk for r, pk in acids.items() if r != "Cterm"},
        np.array([charge.pKnterminal.get(r, bases["Nterm"]) for r in RESIDUES]),
        np.array([charge.pKcterminal.get(r, acids["Cterm"]) for r in RESIDUES]),
    )


def compute_properties(residues: Array, lengths: Array) -> Array:
    """Return a row per sequence. `residues` concatenates them, as indices into RESIDUES."""
    tables, count = _load_tables(), len(lengths)
    residues = residues.astype(np.intp)
    ends = lengths.cumsum() - 1
    starts = ends - lengths + 1
    cells = residues * count + np.arange(count).repeat(lengths)
    counts = np.bincount(cells, minlength=20 * count).reshape(20, count).astype(np.float64)
    # einsum avoids BLAS, whose sums depend on the thread count.
    weight, hydropathy, aromatic, helix, turn, sheet = np.einsum("pr,rn->pn", tables.sums, counts)
    pairs = tables.instability[residues * 20 + np.roll(residues, -1)]
    pairs[ends] = 0
    cysteines = counts[RESIDUES.index("C")]
    columns = (
        weight - (lengths - 1) * _WATER_WEIGHT,
        aromatic / lengths,
        10 * np.add.reduceat(pairs, starts) / lengths,
        _compute_isoelectric_point(counts, residues[starts], residues[ends]),
        helix / lengths,
        turn / lengths,
        sheet / lengths,
        cysteines,
        np.floor(cysteines / 2),
        hydropathy / lengths,
    )
    return np.stack(columns, axis=1)


def get_property_limits(length: int) -> Array:
    """Return each property's maximum magnitude for sequences of up to `length` residues."""
    return np.array([205 * length, 1, 600, 12, 1, 1, 1, length, length, 4.5])


def _compute_isoelectric_point(counts: Array, n_terminal: Array, c_terminal: Array) -> Array:
    """Use Biopython's bisection, so that the search stops at the same pH."""
    tables = _load_tables()
    # A base's charge is K / (K + 10^pH) with K = 10^pK, and an acid's is that minus one.
    ends = ((10**tables.n_terminal)[n_terminal], (10**tables.c_terminal)[c_terminal])
    inner = [(10**pk, counts[r] * 10**pk) for r, pk in (tables.bases | tables.acids).items()]
    groups: list[tuple[Array | float, Array]] = [*inner, *((end, end) for end in ends)]
    acids = 1 + counts[list(tables.acids)].sum(0)
    buffer = np.empty(len(n_terminal))

    def is_positive(ph: Array) -> Array:
        power, charge = np.exp(ph * np.log(10)), -acids
        for constant, weighted in groups:
            charge += np.divide(weighted, np.add(constant, power, out=buffer), out=buffer)
        return np.asarray(charge > 0)

    ph = np.full(len(n_terminal), 7.775)
    width = np.where(is_positive(ph), 12 - ph, 4.05 - ph)
    ph += width / 2
    width = np.abs(width)
    for _ in range(16):  # after which either width is under Biopython's 0.0001
        width /= 2
        ph += (is_positive(ph) - 0.5) * width
    return ph
