"""ICMP types. Zeek's ICMP ports are the type and code, or the request and reply types."""

# For each IP version, the reply type of each request type.
REPLY_TYPES = {
    4: {8: 0, 13: 14, 15: 16, 10: 9, 17: 18},
    6: {128: 129, 133: 134, 135: 136, 130: 131, 139: 140, 144: 145},
}
COUNTERPART_TYPES = {
    version: pairs | {reply: request for request, reply in pairs.items()}
    for version, pairs in REPLY_TYPES.items()
}
