"""Protocol and host name detection by nDPI, on the first payloads of each connection.

This is the only module that calls nfstream's private C engine, since its public API runs Python
for every packet. The service comes from the payload alone, because malware can choose any port.
"""

from itertools import groupby
from operator import itemgetter
from typing import Any

import polars as pl

from fedids_flows.meter.frames import Buffer

MAX_INSPECTED_PACKETS = 16  # with a payload, of each connection
MAX_PENDING_FLOWS = 20_000  # beyond this, as in a flood, nDPI's state lasts for one batch
NAME_LOGS = {"TLS": "ssl", "QUIC": "ssl", "HTTP": "http"}  # by nDPI's protocol
# A real WebSocket is first recognised as HTTP, and many short binary messages resemble one.
_UNRECOGNIZED = ("", "Unknown", "WebSocket")
_DISSECTION_LIMIT, _NO_TIMEOUT = 255, 2**64 - 1  # so that only this module's limits apply
_SCHEMA = {"id": pl.Int64, "service": pl.String, "name": pl.String, "is_classified": pl.Boolean}


class ServiceClassifier:
    def __init__(self) -> None:
        self._flows: dict[int, Any] = {}  # the engine's state, by connection ID
        self._dissector: Any = None

    def classify(self, buffer: Buffer, packets: pl.DataFrame) -> pl.DataFrame:
        """Inspect `packets`, which are rows of connection ID, time, and IP start and end offsets.

        The rows of a connection must be adjacent. Return a row for each recognised connection.
        """
        from _lib_engine import ffi, lib  # type: ignore[import-not-found]

        self._dissector = self._dissector or (_create_dissector() if packets.height else None)
        packet, data, results = ffi.new("struct nf_packet *"), ffi.from_buffer(buffer.data), []
        free_flow = lambda flow: lib.meter_free_flow(flow, _DISSECTION_LIMIT, 0, 1)  # noqa: E731
        guesses = lib.NDPI_CONFIDENCE_MATCH_BY_PORT, lib.NDPI_CONFIDENCE_MATCH_BY_IP
        options = 0, 0, 0, _DISSECTION_LIMIT, self._dissector, 1
        for connection_id, rows in groupby(packets.iter_rows(), itemgetter(0)):
            flow, is_done = self._flows.pop(connection_id, None), False
            for _, time, start, end in rows:
                packet.time, packet.ip_content = time // 1000, data + start
                packet.ip_content_len = min(end - start, 0xFFFF)
                if flow is None:
                    flow = ffi.gc(lib.meter_initialize_flow(packet, *options), free_flow)
                else:
                    lib.meter_update_flow(flow, packet, _NO_TIMEOUT, _NO_TIMEOUT, *options)
                service = ffi.string(flow.application_name).decode().partition(".")[0]
                is_done = flow.confidence in guesses  # nDPI has given up
                if service not in _UNRECOGNIZED and not is_done:
                    name = ffi.string(flow.requested_server_name) if service in NAME_LOGS else b""
                    is_done = bool(name) or service not in NAME_LOGS
                    text = name.decode(errors="replace") or None
                    results.append((connection_id, service, text, is_done))
                if is_done:
                    break
            if not is_done and len(self._flows) < MAX_PENDING_FLOWS:
                self._flows[connection_id] = flow
        return pl.DataFrame(results, _SCHEMA, orient="row").unique("id", keep="last")

    def retain_flows(self, connection_ids: pl.Series) -> None:
        """Free the state of all connections but `connection_ids`."""
        pending = pl.Series(list(self._flows), dtype=pl.Int64)
        for connection_id in pending.filter(~pending.is_in(connection_ids.implode())):
            del self._flows[connection_id]


def _create_dissector() -> Any:
    from _lib_engine import ffi, lib

    sizes = [ffi.sizeof(f"struct ndpi_flow{kind}_struct") for kind in ("", "_tcp", "_udp")]
    dissector = lib.dissector_init(ffi.new("struct dissector_checker *", sizes))
    lib.dissector_configure(dissector)
    return ffi.gc(dissector, lib.dissector_cleanup)
