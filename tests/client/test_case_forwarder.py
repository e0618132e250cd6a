import json
from contextlib import closing

import fedids
from fedids_client.case_forwarder import CaseForwarder
from fedids_detection.store import SensorStore
from support.cases import detect_with_state
from support.traffic import get_host_address, make_flows


def test_verdict_is_applied_once_and_only_with_consent(tmp_path):
    detect_with_state(tmp_path, make_flows(60, 2323, peer=get_host_address))
    [case] = fedids.cases(tmp_path)
    request = {"case_id": case["id"], "verdict": "infected", "revision": case["revision"]}
    document = json.dumps(request | {"author": "ana"})
    with closing(SensorStore(tmp_path)) as store:
        refusing, accepting = (CaseForwarder(None, tmp_path, accepts) for accepts in (False, True))
        assert "--accept-verdicts" in refusing.apply_verdict(store, document)
        assert accepting.apply_verdict(store, document) == ""
        fedids.verdict(tmp_path, case["id"], "cleaned")
        assert accepting.apply_verdict(store, document) == ""
        assert "has changed" in accepting.apply_verdict(store, json.dumps(request))
        assert accepting.apply_verdict(store, "{}")
    verdicts = fedids.case(tmp_path, case["id"])["verdicts"]
    assert [verdict["verdict"] for verdict in verdicts] == ["infected", "cleaned"]
