"""Shamir's secret sharing: `threshold` shares reconstruct a secret, and fewer reveal nothing."""

import math
import secrets
from collections.abc import Iterable, Mapping

PRIME = 2**255 - 19
SECRET_BYTES = 32  # also the size of a share


def generate_secret() -> bytes:
    return secrets.randbelow(PRIME).to_bytes(SECRET_BYTES)


def split_secret(secret: bytes, holders: Iterable[int], threshold: int) -> dict[int, bytes]:
    """Give holder `i` the value at `i + 1` of a random polynomial whose value at 0 is `secret`."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = value * (holder + 1) + coefficient
        shares[holder] = (value % PRIME).to_bytes(SECRET_BYTES)
    return shares


def reconstruct_secret(shares: Mapping[int, bytes]) -> bytes:
    numerator, denominator = 0, 1  # Lagrange's sum as one fraction, because inversion is slow
    for holder, share in shares.items():
        others = [other for other in shares if other != holder]
        term_numerator = int.from_bytes(share) * math.prod(other + 1 for other in others)
        term_denominator = math.prod(other - holder for other in others)
        numerator = (numerator * term_denominator + term_numerator * denominator) % PRIME
        denominator = denominator * term_denominator % PRIME
    return (numerator * pow(denominator, -1, PRIME) % PRIME).to_bytes(SECRET_BYTES)
