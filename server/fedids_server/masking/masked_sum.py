"""The masked sum of the sites' integer vectors, which reveals no single vector to the server."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np

from fedids_base.errors import FedidsError
from fedids_common.masking import key_advertisement, masks, shamir
from fedids_common.masking.graph import DEGREE, MIN_SITES, NeighborGraph
from fedids_common.masking.query_id import compute_query_id
from fedids_common.tensors import Array, InvalidMessageError
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1 import masking_pb2 as mask_pb
from fedids_server.dispatch import TaskDispatcher
from fedids_server.masking.journal import SumJournal

MAX_ITEM_BYTES = 2 * shamir.SECRET_BYTES + 16
type Shares = dict[int, dict[int, bytes]]  # by sender


class QuorumError(FedidsError):
    """Too few sites remained. None has committed to the sum, so the query can be repeated."""


class UnmaskingError(FedidsError):
    """The sum cannot be unmasked, and the sites that committed to it will not answer again."""


class MaskedSum(NamedTuple):
    total: Array
    sites: list[str]  # whose vectors are in the total


async def compute_masked_sum(
    dispatcher: TaskDispatcher,
    tasks: Mapping[str, pb.Task],
    template: Array,
    min_sites: int = MIN_SITES,
    journal: SumJournal | None = None,
) -> MaskedSum:
    """Sum the replies to `tasks`, which are one query, if at least `min_sites` sites reply.

    Each reply is a flat vector with the length and integer dtype of `template`, and the total wraps
    around in that dtype. Any number of sites may decline, and a third of the rest may drop out at
    any step. A query that is in `journal` resumes from there, with its original sites.
    """
    if not tasks:
        raise QuorumError("No site is available for the masked sum.")
    journal, query_id = journal or SumJournal(), compute_query_id(next(iter(tasks.values())))
    template = template.astype(template.dtype.newbyteorder("<"))
    if not (sealed := journal.get(query_id)):
        sealed = await _collect_vectors(dispatcher, tasks, template, max(min_sites, MIN_SITES))
        journal.put(query_id, sealed)
    if not sealed.opened:
        try:
            shares = await _collect_shares(dispatcher, sealed)
        except QuorumError:
            journal.discard(query_id)
            raise
        total = await asyncio.to_thread(_remove_masks, sealed, shares, template)
        sealed = mask_pb.Sealed(
            roster=sealed.roster, survivors=sealed.survivors, total=total.tobytes(), opened=True
        )
        journal.put(query_id, sealed)
    names = [sealed.roster[site] for site in sealed.survivors]
    return MaskedSum(np.frombuffer(sealed.total, template.dtype), names)


async def _collect_vectors(
    dispatcher: TaskDispatcher, tasks: Mapping[str, pb.Task], template: Array, min_sites: int
) -> mask_pb.Sealed:
    """Run the first three steps, which exchange keys, encrypted shares and masked vectors."""
    session = secrets.token_bytes(16)
    first_step = mask_pb.MaskStep(session=session, advertise=mask_pb.MaskStep.Advertise())
    for task in tasks.values():
        task.ClearField("id")  # a new id makes a late reply to an earlier attempt stale
        task.masking.CopyFrom(first_step)
    advertised = await dispatcher.collect(tasks, _parse_advertisement)
    _require_quorum(len(advertised), min_sites, len(tasks))
    sealed = mask_pb.Sealed(session=session, roster=advertised)
    keys, graph = list(advertised.values()), NeighborGraph(session, list(advertised))
    min_sites = max(min_sites, graph.min_survivors)

    def build_share_step(site: int) -> mask_pb.MaskStep:
        peer_keys = {peer: keys[peer] for peer in graph.get_neighbors(site)}
        return mask_pb.MaskStep(deal=mask_pb.MaskStep.Deal(roster=sealed.roster, adverts=peer_keys))

    run_step = partial(_run_step, dispatcher, sealed)
    posts = await run_step(range(len(keys)), build_share_step, _parse_shares)
    _require_quorum(len(posts), min_sites, len(tasks))
    for site, post in posts.items():
        dealer = sealed.dealers[site]
        dealer.peers.extend(peer for peer in post if peer != site and site in posts.get(peer, ()))
        dealer.advert.mask_key = keys[site].mask_key
        dealer.advert.seed_sha256 = keys[site].seed_sha256

    def build_mask_step(site: int) -> mask_pb.MaskStep:
        items = {peer: posts[peer][site] for peer in sealed.dealers[site].peers}
        return mask_pb.MaskStep(mask=mask_pb.Post(items=items))

    total = np.zeros_like(template)

    def add_vector(_: str, reply: pb.Reply) -> bool:
        if len(vector := reply.masked.vector) != total.nbytes:
            raise InvalidMessageError("shape", "its masked vector has the wrong length")
        np.add(total, np.frombuffer(vector, total.dtype), out=total)
        return True

    sealed.survivors.extend(await run_step(posts, build_mask_step, add_vector))
    _require_quorum(len(sealed.survivors), min_sites, len(tasks))
    sealed.total = total.tobytes()
    return sealed


async def _collect_shares(dispatcher: TaskDispatcher, sealed: mask_pb.Sealed) -> Shares:
    """Run the two repeatable steps, in which sites confirm the survivors and reveal shares."""
    graph = NeighborGraph(sealed.session, sealed.roster)
    run_step = partial(_run_step, dispatcher, sealed)
    deadline = time.monotonic() + dispatcher.timeout
    confirm = mask_pb.MaskStep(confirm=mask_pb.MaskStep.Confirm(survivors=sealed.survivors))
    confirmed: Shares = {}
    revealed: Shares = {}

    def build_reveal_step(site: int) -> mask_pb.MaskStep:
        peers = (p for p in sealed.dealers[site].peers if site in confirmed.get(p, ()))
        return mask_pb.MaskStep(reveal=mask_pb.Post(items={p: confirmed[p][site] for p in peers}))

    while True:
        unconfirmed = set(sealed.survivors) - confirmed.keys()
        confirmed |= await run_step(unconfirmed, lambda _: confirm, _parse_shares)
        if len(confirmed) >= graph.threshold:
            revealed |= await run_step(
                confirmed.keys() - revealed, build_reveal_step, _parse_shares
            )
        shares: Shares = {site: {} for site in _list_masked_sites(sealed)}
        for holder, post in revealed.items():
            for site in post.keys() & shares.keys():
                if len(shares[site]) < graph.threshold:
                    shares[site][holder] = post[site]
        if all(len(parts) == graph.threshold for parts in shares.values()):
            return shares
        # An absent site may have committed to the sum, and can still reveal when it reconnects.
        absent = {sealed.roster[site] for site in sealed.survivors if site not in revealed}
        absent -= set(dispatcher.transport.list_available())
        if not (dispatcher.retry_forever and absent and time.monotonic() < deadline):
            message = f"Too few of {len(sealed.survivors)} sites remained to unmask their sum."
            raise UnmaskingError(message) if confirmed or absent else QuorumError(message)
        dispatcher.report_waiting(f"sites to unmask a sum: {min(absent)} is disconnected")
        await dispatcher.changes.wait(deadline - time.monotonic())


def _list_masked_sites(sealed: mask_pb.Sealed) -> set[int]:
    return {peer for site in sealed.survivors for peer in (site, *sealed.dealers[site].peers)}


def _remove_masks(sealed: mask_pb.Sealed, shares: Shares, template: Array) -> Array:
    """Subtract each survivor's self-mask, and add the pairwise masks of each dropped site."""
    total, survivors = np.frombuffer(sealed.total, template.dtype).copy(), set(sealed.survivors)
    context = NeighborGraph(sealed.session, sealed.roster).digest
    for site, parts in shares.items():
        secret, dealer = shamir.reconstruct_secret(parts), sealed.dealers[site]
        if site in survivors and hashlib.sha256(secret).digest() == dealer.advert.seed_sha256:
            masks.apply_masks(np.subtract, total, [secret])
        elif site not in survivors and masks.derive_public_key(secret) == dealer.advert.mask_key:
            keys = {p: sealed.dealers[p].advert.mask_key for p in dealer.peers if p in survivors}
            masks.add_pairwise_masks(total, site, masks.derive_shared_keys(secret, keys, context))
        else:
            raise UnmaskingError(f"The shares of {sealed.roster[site]}'s mask are invalid.")
    return total


async def _run_step[T](
    dispatcher: TaskDispatcher,
    sealed: mask_pb.Sealed,
    sites: Iterable[int],
    build_step: Callable[[int], mask_pb.MaskStep],
    parse: Callable[[str, pb.Reply], T],
) -> dict[int, T]:
    indices = {sealed.roster[site]: site for site in sites}
    tasks = {name: pb.Task(masking=build_step(site)) for name, site in indices.items()}
    for task in tasks.values():
        task.masking.session = sealed.session
    results = await dispatcher.collect(tasks, parse)
    return {indices[name]: result for name, result in results.items()}


def _parse_advertisement(_: str, reply: pb.Reply) -> mask_pb.Advert:
    if key_advertisement.is_well_formed(advert := reply.masked.advert):
        keys = {0: advert.mask_key, 1: advert.post_key}
        with suppress(ValueError):  # a key of small order, on which its neighbours would fail
            masks.derive_shared_keys(shamir.generate_secret(), keys, b"")
            return deepcopy(advert)  # a reference would keep the whole reply in memory
    raise InvalidMessageError("malformed", "its key advertisement is invalid")


def _parse_shares(_: str, reply: pb.Reply) -> dict[int, bytes]:
    items = reply.masked.post.items
    if not 0 < len(items) <= DEGREE + 1 or max(map(len, items.values())) > MAX_ITEM_BYTES:
        raise InvalidMessageError("malformed", "its shares have the wrong count or size")
    return dict(items)


def _require_quorum(site_count: int, minimum: int, task_count: int) -> None:
    if site_count < minimum:
        raise QuorumError(
            f"{site_count} of {task_count} sites stayed in a sum that needs {minimum}."
        )
