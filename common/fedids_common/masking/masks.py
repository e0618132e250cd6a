"""Masks: AES-CTR keystreams that are added to an integer vector, modulo the range of its dtype."""

from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedids_common.tensors import Array


def derive_public_key(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def derive_shared_keys(secret: bytes, peers: Mapping[int, bytes], info: bytes) -> dict[int, bytes]:
    """Agree a key between `secret` and each public key in `peers`, with HKDF's context `info`."""
    private_key = X25519PrivateKey.from_private_bytes(secret)
    return {
        site: HKDF(hashes.SHA256(), 32, None, info).derive(
            private_key.exchange(X25519PublicKey.from_public_bytes(key))
        )
        for site, key in peers.items()
    }


def add_pairwise_masks(vector: Array, site: int, seeds: Mapping[int, bytes]) -> None:
    """Mask `vector` in place. One site of a pair adds and the other subtracts, so masks cancel."""
    apply_masks(np.add, vector, (seed for peer, seed in seeds.items() if peer > site))
    apply_masks(np.subtract, vector, (seed for peer, seed in seeds.items() if peer < site))


def apply_masks(operation: np.ufunc, vector: Array, seeds: Iterable[bytes]) -> None:
    zeros, stream = bytes(vector.nbytes), bytearray(vector.nbytes + 16)
    mask = np.frombuffer(stream, vector.dtype.newbyteorder("<"), len(vector))
    for seed in seeds:
        Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor().update_into(zeros, stream)
        operation(vector, mask, out=vector)
