"""One masked sum at one site: its vector, its secrets and the checks before each step."""

import hashlib
from collections.abc import Collection

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedids_base.errors import FedidsError
from fedids_common.masking import masks, shamir
from fedids_common.masking.graph import MIN_SITES, NeighborGraph
from fedids_common.masking.key_advertisement import is_authentic, sign_advertisement
from fedids_common.tensors import Array
from fedids_common.wire.credentials import Credentials
from fedids_proto.v1 import masking_pb2 as mask_pb

_NO_QUORUM = "The site refuses a sum of under three sites, or one that has lost over a third."


class MaskingSession:
    """A session whose steps each run once, in order. Its secrets are new and are never stored."""

    def __init__(
        self, name: str, credentials: Credentials, id: bytes, query_id: bytes, vector: Array
    ) -> None:
        self.query_id, self._id, self._name = query_id, id, name
        self._authorities = credentials.authority
        self._vector = vector.astype(vector.dtype.newbyteorder("<"))
        self._mask_key, self._channel_key, self._seed = (shamir.generate_secret() for _ in range(3))
        self.advertisement = mask_pb.Advert(
            mask_key=masks.derive_public_key(self._mask_key),
            post_key=masks.derive_public_key(self._channel_key),
            seed_sha256=hashlib.sha256(self._seed).digest(),
        )
        sign_advertisement(self.advertisement, query_id + id, credentials)

    def share_keys(self, step: mask_pb.MaskStep.Deal) -> mask_pb.MaskReply:
        """Encrypt shares of the seed and the mask key for each authentic neighbor in `step`."""
        self._site_names = names = list(step.roster)
        if names != sorted(set(names)):
            raise ValueError("step.roster is unsorted or repeats a name")
        self._graph = graph = NeighborGraph(self._id, names)
        self._index = index = names.index(self._name)
        context = self.query_id + self._id
        self._peers = {
            peer: step.adverts[peer]
            for peer in graph.get_neighbors(index) & set(step.adverts)
            if is_authentic(step.adverts[peer], context, names[peer], self._authorities)
        }
        self._require_quorum(self._peers)
        public_keys = {peer: advertisement.post_key for peer, advertisement in self._peers.items()}
        self._keys = masks.derive_shared_keys(self._channel_key, public_keys, graph.digest)
        seed_shares = shamir.split_secret(self._seed, [index, *self._peers], graph.threshold)
        key_shares = shamir.split_secret(self._mask_key, [index, *self._peers], graph.threshold)
        self._shares = {index: seed_shares[index] + key_shares[index]}
        nonce = _build_nonce(b"deal", index)
        encrypted = {
            peer: AESGCM(key).encrypt(nonce, seed_shares[peer] + key_shares[peer], None)
            for peer, key in self._keys.items()
        }
        return mask_pb.MaskReply(post=mask_pb.Post(items=encrypted))

    def mask_vector(self, encrypted_shares: mask_pb.Post) -> mask_pb.MaskReply:
        self._require_quorum(encrypted_shares.items)
        for peer, ciphertext in encrypted_shares.items.items():
            try:
                nonce = _build_nonce(b"deal", peer)
                self._shares[peer] = AESGCM(self._keys[peer]).decrypt(nonce, ciphertext, None)
            except InvalidTag:
                raise FedidsError(f"Cannot decrypt {self._site_names[peer]}'s shares.") from None
        public_keys = {peer: self._peers[peer].mask_key for peer in encrypted_shares.items}
        seeds = masks.derive_shared_keys(self._mask_key, public_keys, self._graph.digest)
        masks.add_pairwise_masks(self._vector, self._index, seeds)
        # The self-mask hides a vector that arrives after the server has declared the site dropped.
        masks.apply_masks(np.add, self._vector, [self._seed])
        return mask_pb.MaskReply(vector=self._vector.tobytes())

    def commit_to_survivors(self, step: mask_pb.MaskStep.Confirm) -> mask_pb.Pledge:
        """Choose the one share to reveal per site: of a survivor's seed, or a dropout's key."""
        survivors = set(step.survivors) & set(range(len(self._site_names)))
        if self._index not in survivors or len(survivors) < self._graph.min_survivors:
            raise FedidsError(_NO_QUORUM)
        self._require_quorum(peers := survivors & self._shares.keys() - {self._index})
        survivors_digest = hashlib.sha256(repr(sorted(survivors)).encode()).digest()

        def compute_tag(peer: int, sender: int) -> bytes:
            nonce = _build_nonce(b"same", sender)
            return AESGCM(self._keys[peer]).encrypt(nonce, b"", survivors_digest)

        shares = {
            site: pair[: shamir.SECRET_BYTES] if site in survivors else pair[shamir.SECRET_BYTES :]
            for site, pair in self._shares.items()
        }
        return mask_pb.Pledge(
            session=self._id,
            confirm=step,
            confirmations=mask_pb.Post(items={p: compute_tag(p, self._index) for p in peers}),
            awaited=mask_pb.Post(items={p: compute_tag(p, p) for p in peers}),
            threshold=self._graph.threshold,
            shares=mask_pb.Post(items=shares),
        )

    def _require_quorum(self, peers: Collection[int]) -> None:
        if 1 + len(peers) < max(MIN_SITES, self._graph.threshold):
            raise FedidsError(_NO_QUORUM)


def _build_nonce(purpose: bytes, sender: int) -> bytes:
    return purpose + sender.to_bytes(8)
