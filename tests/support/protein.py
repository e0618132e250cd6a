"""Biopython's reference values for the amino features."""

from Bio.SeqUtils.ProtParam import ProteinAnalysis


def compute_with_biopython(sequence: str) -> tuple[float, ...]:
    protein = ProteinAnalysis(sequence)
    return (
        protein.molecular_weight(),
        protein.aromaticity(),
        protein.instability_index(),
        protein.isoelectric_point(),
        *protein.secondary_structure_fraction(),
        sequence.count("C"),
        sequence.count("C") // 2,
        protein.gravy(),
    )
