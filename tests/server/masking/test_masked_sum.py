"""The masked sum protocol, with in-process sites."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from fedids_common.masking import iblt, shamir
from fedids_common.masking.graph import DEGREE, NeighborGraph
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.masking.journal import SumJournal
from fedids_server.masking.masked_sum import QuorumError, UnmaskingError
from fedids_server.membership.authority import CertificateAuthority
from support.masking import STEPS, ServerKilled, VectorSites, get_step


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64])
def test_sum_is_exact_for_every_dtype(tmp_path, dtype):
    sites = VectorSites(tmp_path, 3, dtype)
    result = sites.compute_sum()
    assert result.sites == sites.names
    assert result.total.dtype == dtype
    assert np.array_equal(result.total, sites.sum_unmasked(sites.names))


def test_masked_vectors_are_uniform_and_unique(tmp_path):
    sites = VectorSites(tmp_path, 3, np.uint8, 20_000)
    sites.vectors = dict.fromkeys(sites.names, sites.template)
    sent = []
    for run in ("first", "second"):
        assert not sites.compute_sum(run).total.any()
        sent += [reply.masked.vector for _, reply in sites.get_messages("mask").values()]
    assert len(set(sent)) == 6
    assert all(
        np.bincount(list(vector)).max() < 160 for vector in sent
    )  # a uniform distribution gives 78


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("count", [4, 9])
def test_sum_tolerates_one_third_dropout_at_any_step(tmp_path, count, step):
    sites = VectorSites(tmp_path, count)
    sites.dropout_steps = dict.fromkeys(sites.names[1::3], step)
    result = sites.compute_sum()
    assert result.sites == (sites.names if step in STEPS[3:] else sites.list_available())
    assert np.array_equal(result.total, sites.sum_unmasked(result.sites))


def test_large_sum_uses_sparse_graph_and_tolerates_dropout(tmp_path):
    sites = VectorSites(tmp_path, 90)
    sites.dropout_steps = {name: STEPS[1 + n % 4] for n, name in enumerate(sites.names[:30])}
    result = sites.compute_sum()
    assert len(result.sites) == 90 - 16
    assert np.array_equal(result.total, sites.sum_unmasked(result.sites))
    assert {len(reply.masked.post.items) for _, reply in sites.get_messages("deal").values()} == {
        DEGREE
    }


def test_neighbors_are_symmetric_and_differ_by_session():
    names = [f"{number:03}" for number in range(200)]
    graph = NeighborGraph(b"one", names)
    assert all(a in graph.get_neighbors(b) for a in range(200) for b in graph.get_neighbors(a))
    assert graph.get_neighbors(0) != NeighborGraph(b"two", names).get_neighbors(0)


@pytest.mark.parametrize("step", STEPS[:3])
def test_server_refuses_sum_of_two_sites(tmp_path, step):
    sites = VectorSites(tmp_path, 3)
    sites.dropout_steps = {sites.names[0]: step}
    with pytest.raises(QuorumError, match="2 of 3 sites stayed in a sum that needs 3"):
        sites.compute_sum()
    sites.dropout_steps, sites.disconnected = {}, set()
    assert np.array_equal(sites.compute_sum().total, sites.sum_unmasked(sites.names))


@pytest.mark.parametrize("step", STEPS[1:4])
def test_sites_refuse_sum_of_two_sites(tmp_path, step):
    sites = VectorSites(tmp_path, 3)

    def drop_last_site(_, task):
        if get_step(task) == step == "deal":
            del task.masking.deal.roster[2:]
        elif get_step(task) == step == "mask":
            del task.masking.mask.items[max(task.masking.mask.items)]
        elif get_step(task) == step:
            del task.masking.confirm.survivors[2:]

    sites.modify_task = drop_last_site
    with pytest.raises(QuorumError):
        sites.compute_sum()
    assert all(reply.declined for _, reply in sites.get_messages(step).values())
    assert "under three sites" in sites.get_messages(step)[sites.names[0]][1].declined


def test_inconsistent_survivor_lists_reveal_no_share(tmp_path):
    sites = VectorSites(tmp_path, 6)

    def send_different_survivors(name, task):
        if get_step(task) == "confirm" and name in sites.names[:3]:
            del task.masking.confirm.survivors[-1]

    sites.modify_task = send_different_survivors
    with pytest.raises(UnmaskingError):
        sites.compute_sum()
    assert [bool(reply.declined) for _, reply in sites.get_messages("reveal").values()] == [
        True
    ] * 6


def test_site_confirms_one_survivor_list_across_restart(tmp_path):
    sites = VectorSites(tmp_path, 6)
    sites.compute_sum()
    name = sites.names[0]
    task, reply = sites.get_messages("confirm")[name]
    sites.restart(name)
    assert sites.sites[name].handle(task) == reply
    del task.masking.confirm.survivors[-1]
    assert sites.sites[name].handle(task).declined


@pytest.mark.parametrize("flaw", ["other authority", "name", "token", "key"])
def test_keys_need_matching_site_certificate(tmp_path, flaw):
    sites = VectorSites(tmp_path, 3)
    last = sites.sites[sites.names[2]]
    if flaw == "other authority":
        other = CertificateAuthority(tmp_path / "other.json")
        last.secure_aggregation.credentials = other.issue_credentials(f"site:{last.name}")
    elif flaw != "key":
        role = f"site:{sites.names[0]}" if flaw == "name" else f"token:{last.name}"
        last.secure_aggregation.credentials = sites.authority.issue_credentials(role)

    def replace_key(_, task):
        if flaw == "key" and 2 in task.masking.deal.adverts:
            task.masking.deal.adverts[2].mask_key = bytes(range(32))

    sites.modify_task = replace_key
    with pytest.raises(QuorumError):
        sites.compute_sum()
    assert sites.get_messages("deal")[sites.names[0]][1].declined


def test_invalid_certificate_excludes_only_its_site(tmp_path):
    sites = VectorSites(tmp_path, 5)
    sites.sites[sites.names[0]].secure_aggregation.credentials = sites.authority.issue_credentials(
        "site:other"
    )
    assert np.array_equal(sites.compute_sum().total, sites.sum_unmasked(sites.names[1:]))


def test_sum_spans_authority_rotation(tmp_path):
    sites = VectorSites(tmp_path, 3)
    sites.authority.rotate()
    for name in sites.names[1:]:
        sites.restart(name)
    old = sites.sites[sites.names[0]].secure_aggregation
    old.credentials = replace(old.credentials, authority=sites.authority.trusted)
    assert np.array_equal(sites.compute_sum().total, sites.sum_unmasked(sites.names))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("direction", ["task", "reply"])
def test_corrupt_message_gives_correct_sum_or_error(tmp_path, step, direction):
    sites, rng = VectorSites(tmp_path, 5), np.random.default_rng(1)
    site = sites.sites[sites.names[0]]
    handle_honestly = site.handle

    def flip_bit(message):
        content = bytearray(message.SerializeToString())
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        with suppress(DecodeError):
            return type(message).FromString(bytes(content))
        return type(message)()

    def handle_task(task):
        if get_step(task) != step:
            return handle_honestly(task)
        return (
            handle_honestly(flip_bit(task))
            if direction == "task"
            else flip_bit(handle_honestly(task))
        )

    site.handle = handle_task
    for run in range(12):
        with suppress(QuorumError, UnmaskingError):
            result = sites.compute_sum(str(run))
            wrong = np.count_nonzero(result.total != sites.sum_unmasked(result.sites))
            assert wrong <= ((step, direction) == ("mask", "reply"))  # a site's vector is its own


def test_query_cannot_be_repeated_without_one_site(tmp_path):
    sites = VectorSites(tmp_path, 6)
    sites.compute_sum()
    sites.disconnected = {sites.names[0]}
    for name in sites.names:
        sites.restart(name)
    with pytest.raises(QuorumError, match="0 of 5"):
        sites.compute_sum()


def test_repeated_step_gets_identical_reply(tmp_path):
    sites = VectorSites(tmp_path, 3)
    first = []
    sites.modify_task = lambda name, task: first.append(sites.sites[name].handle(task))
    assert np.array_equal(sites.compute_sum().total, sites.sum_unmasked(sites.names))
    assert first == [reply for _, _, reply in sites.messages]


@pytest.mark.parametrize("step", STEPS)
def test_only_one_sum_is_unmasked_after_crash(tmp_path, step):
    sites = VectorSites(tmp_path, 7)

    def kill_server(name, task):
        if get_step(task) == step and name == sites.names[-1]:
            raise ServerKilled

    sites.modify_task = kill_server
    with pytest.raises(BaseExceptionGroup):
        sites.compute_sum(journal=SumJournal(tmp_path / "sums"))
    sites.modify_task, sites.disconnected = lambda *_: None, {sites.names[0]}
    for name in sites.names:
        sites.restart(name)
    for _ in range(2):
        result = sites.compute_sum(journal=SumJournal(tmp_path / "sums"))
        assert result.sites == (sites.names if step in STEPS[3:] else sites.list_available())
        assert np.array_equal(result.total, sites.sum_unmasked(result.sites))
    sessions = {task.masking.session for _, task, _ in sites.messages if get_step(task) == "reveal"}
    assert len(sessions) == 1


def test_invalid_shares_raise_unmasking_error(tmp_path):
    sites = VectorSites(tmp_path, 3)
    site = sites.sites[sites.names[0]]
    handle_honestly = site.handle

    def handle_task(task):
        reply = handle_honestly(task)
        if get_step(task) == "reveal":
            reply.masked.post.items[1] = bytes(32)
        return reply

    site.handle = handle_task
    with pytest.raises(UnmaskingError, match="invalid"):
        sites.compute_sum()


def test_site_declines_sum_without_vector_source(tmp_path):
    sites = VectorSites(tmp_path, 4)
    del sites.sites[sites.names[0]].secure_aggregation.sources["survey"]
    assert sites.compute_sum().sites == sites.names[1:]
    assert sites.sites[sites.names[1]].handle(pb.Task(masking={"session": b"x"})).declined


@given(st.lists(st.integers(0, 4095), min_size=3, max_size=30, unique=True), st.data())
def test_secret_needs_threshold_of_shares(holders, data):
    secret, threshold = shamir.generate_secret(), data.draw(st.integers(2, len(holders)))
    shares = data.draw(
        st.permutations(list(shamir.split_secret(secret, holders, threshold).items()))
    )
    assert shamir.reconstruct_secret(dict(shares[:threshold])) == secret
    assert shamir.reconstruct_secret(dict(shares[: threshold - 1])) != secret


def test_iblt_sums_counts_of_unknown_names():
    first = {f"family é{number}": 1 + number * 3000 for number in range(320)}
    total = iblt.encode_counts(first) + iblt.encode_counts({"family é7": 4 * 10**9, "other": 1})
    assert iblt.decode_counts(total) == first | {"family é7": 4 * 10**9 + 21_001, "other": 1}
    with pytest.raises(ValueError, match="cannot be read"):
        iblt.decode_counts(total + np.uint64(1))
