from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows

START, DEVICE, PEER = 1_767_225_600, "192.168.7.20", "198.51.100.7"


def test_ctu_13_export_is_read(write_file):
    text = (
        "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes,Label"
    )
    for rest in (
        f"tcp,{DEVICE},1027,   ->,{PEER},25,S_,3,186,186,flow=From-Botnet-V42-TCP-Attempt-SPAM",
        f"udp,{DEVICE},1025,  <->,{PEER},53,CON,2,203,64,flow=From-Normal-V42-Jist",
        f"icmp,{DEVICE},0x0103,   ->,{PEER},0x0000,URH,1,70,70,flow=To-Background-CVUT-Proxy",
        f"arp,{DEVICE},,  who,{PEER},,CON,2,120,60,flow=Background",
    ):
        text += f"\n2026/01/01 00:00:00.500000,1.5,{rest}"
    stats = ReadStats()
    flows = read_flows([write_file(text, "a.binetflow").parent], stats=stats)
    assert flows["ts", "id.orig_p", "id.resp_p", "conn_state", "label"].rows() == [
        (START + 0.5, 1027, 25, "S0", "malicious"),
        (START + 0.5, 1025, 53, "SF", "benign"),
        (START + 0.5, 3, 1, "OTH", None),
    ]
    assert (stats.skipped, stats.other_records, "resp_pkts" in flows) == (0, 1, False)


def test_export_resaved_by_spreadsheet_is_read(write_file):
    text = "StartTime;Dur;Proto;SrcAddr;Sport;DstAddr;Dport;State;TotPkts;SrcPkts\n"
    text += f"2026/01/01 00:00:00;1,125;TCP;{DEVICE};1027.0;{PEER};25;S_RA;2.0;1.0\n"
    flows = read_flows([write_file(text)])["duration", "id.orig_p", "conn_state", "resp_pkts"]
    assert flows.rows() == [(1.125, 1027, "REJ", 1)]
