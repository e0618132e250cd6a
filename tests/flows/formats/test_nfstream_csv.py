from fedids_flows.reading import read_flows

START, DEVICE, PEER = 1_767_225_600, "192.168.7.20", "198.51.100.7"


def test_records_are_stitched_with_label_and_without_guessed_service(write_file):
    text = "src_ip,src_port,dst_ip,dst_port,protocol,bidirectional_first_seen_ms,"
    text += "bidirectional_last_seen_ms,src2dst_packets,dst2src_packets,src2dst_bytes,"
    text += "application_name,application_is_guessed,requested_server_name,Label\n"
    text += (
        f"{DEVICE},40000,{PEER},443,6,{START}000,{START + 9}000,5,4,1,TLS.Google,0,a.example,0\n"
    )
    text += f"{PEER},443,{DEVICE},40000,6,{START + 200}000,{START + 201}000,2,1,1,TLS,1,,0\n"
    text += f"{DEVICE},40001,{PEER},443,6,{START + 300}000,{START + 300}000,1,0,1,TLS,1,,Mirai\n"
    flows = read_flows([write_file(text)])
    assert flows["id.orig_p", "service", "duration", "orig_pkts", "resp_pkts", "label"].rows() == [
        (40000, "ssl", 201, 6, 6, "benign"),
        (40001, None, 0, 1, 0, "malicious"),
    ]
    assert not {"conn_state", "orig_bytes", "orig_ip_bytes"} & set(flows.columns)
