import pytest

import fedids
from fedids_flows.conversion.dialects import BOT_IOT_HEADER
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows
from fedids_flows.schema import get_numeric_columns

# Synthetic rows with the headers and irregularities of the public data sets as downloaded.
TON_IOT = (
    "\ufeffsrc_ip,src_port,dst_ip,dst_port,proto,service,duration,src_bytes,dst_bytes,conn_state,"
    "missed_bytes,src_pkts,src_ip_bytes,dst_pkts,dst_ip_bytes,dns_query,dns_qclass,label,type\r\n",
    "10.0.0.1,5000,10.0.0.2,445,tcp,smb;gssapi,1.5,10,20,SF,0,3,130,2,100,-,0,0,normal\r\n",
    "10.0.0.1,5000,10.0.0.2,23,tcp,-,0,0,0,REJ,0,1,40,1,40,-,0,1,scanning\r\n",
)
NF = (
    "FLOW_START_MILLISECONDS,IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,PROTOCOL,L7_PROTO,"
    "IN_BYTES,IN_PKTS,OUT_BYTES,OUT_PKTS,FLOW_DURATION_MILLISECONDS,Label,Attack,Dataset\n",
    "1700000000250,10.0.0.1,5000,10.0.0.2,80,6,7.0,130,3,100,2,1500,0,Benign,NF-ToN-IoT\n",
    "1700000000250,10.0.0.1,5000,10.0.0.2,23,6,0.0,40,1,0,0,0,1,scanning,NF-ToN-IoT\n",
)
CICIDS = (
    "Flow ID, Source IP, Source Port, Destination IP, Destination Port, Protocol, Timestamp,"
    " Flow Duration, Total Fwd Packets, Total Backward Packets,Total Length of Fwd Packets,"
    " Total Length of Bwd Packets,Flow Bytes/s, Fwd Header Length, Fwd Header Length, Label\r\n",
    "a-b,10.0.0.1,5000,10.0.0.2,80,6,6/7/2017 3:30,1500000,3,2,10.0,20.0,NaN,60,60,BENIGN\r\n",
    "a-b,10.0.0.1,5000,10.0.0.2,80,6,06/07/2017 09:15:01,-1,1,0,0,0,Infinity,20,20,"
    "Web Attack \udc96 XSS\r\n" + "," * 15 + "\r\n",
)
CICIDS_TABLE = (
    " Destination Port, Flow Duration, Total Fwd Packets, Fwd Header Length, Fwd Header Length,"
    "Flow Bytes/s, Label\n",
    "80,1500000,3,60,60,20.5,BENIGN\n",
    "80,-1,1,-20,-20,Infinity,DoS Hulk\n",
)
BOT_IOT = (
    BOT_IOT_HEADER + " \n",
    '1,1526344121.5,"e","tcp","10.0.0.1","5000","10.0.0.2","80",5,300,"CON",1526344123,9,1.5,0,0,,,'
    '0,0,0,,,,,3,2,172,128,1,1,1,0,"Normal","Normal"\n',
    "2,1526344122.5,e,arp,10.0.0.1,-1,10.0.0.2,-1,1,60,INT,1526344123,9,0,0,0,,,"
    "0,0,0,,,,,1,0,60,0,1,1,1,1,Reconnaissance,Service_Scan\n",
)
BOT_IOT_BEST = (
    "pkSeqID,proto,saddr,sport,daddr,dport,stddev,N_IN_Conn_P_SrcIP,attack,category,subcategory\n",
    "1,udp,10.0.0.1,5000,10.0.0.2,53,0.5,3,0,Normal,Normal\n",
    "2,icmp,10.0.0.1,0x0303,10.0.0.2,0x5000,0.25,100,1,DDoS,UDP\n",
)
EDGE = (
    "frame.time,ip.src_host,ip.dst_host,http.request.method,tcp.flags,tcp.len,tcp.payload,"
    "mqtt.topic,Attack_label,Attack_type\n",
    " 2021 11:44:10.081753000 ,10.0.0.1,10.0.0.2,0.0,0x00000018,14.0,e000,Heat,0,Normal\n",
    "6.0,0,0,GET,2.0,0.0,0,0.0,1,MITM\n",
)
CICIOT = (
    "flow_duration,Protocol Type,Duration,Rate,Magnitue,label,Binary_label\n",
    "0.5,6.11,64.0,inf,10.4,BenignTraffic,0\n",
    "0.0,17.0,64.0,11.5,,DDoS-UDP_Flood,1\n",
)
BOTH = {"orig_pkts": 3, "resp_pkts": 2, "duration": 1.5}
IP_BYTES = BOTH | {"orig_ip_bytes": 130, "resp_ip_bytes": 100}
# The lines; the first row's values, which for a table are all its numbers; the second's family.
SETS = {
    "TON_IoT": (TON_IOT, IP_BYTES | {"service": "gssapi,smb"}, "scanning"),
    "NF": (NF, IP_BYTES | {"ts": 1700000000.25}, "scanning"),
    "CICIDS2017": (CICIDS, BOTH | {"ts": 1499355000, "resp_bytes": 20}, "web-attack-xss"),
    "Bot-IoT": (BOT_IOT, IP_BYTES, "reconnaissance"),
    "Bot-IoT, headless": (("", *BOT_IOT[1:]), IP_BYTES, "reconnaissance"),
    "Bot-IoT's best": (
        BOT_IOT_BEST,
        {"id.orig_p": 5000, "id.resp_p": 53, "n_in_conn_p_srcip": 3, "stddev": 0.5},
        "ddos",
    ),
    "CICIDS2017's table": (
        CICIDS_TABLE,
        {"id.resp_p": 80, "flow_bytes_s": 20.5, "flow_duration": 1.5e6}
        | {"fwd_header_length": 60, "total_fwd_packets": 3},
        "dos-hulk",
    ),
    "Edge-IIoTset": (EDGE, {"tcp_flags": 24, "tcp_len": 14}, "mitm"),
    "CICIoT2023": (
        CICIOT,
        {"duration": 64, "flow_duration": 0.5, "magnitue": 10.4}
        | {"protocol_type": 6.11, "rate": None},
        "ddos-udp-flood",
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_public_data_set_is_read_completely_and_trains(name, write_file):
    (header, *rows), values, family = SETS[name]
    path = write_file((header + "".join(rows) * 20).encode(errors="surrogateescape"), "set.csv")
    flows = read_flows([path], stats=(stats := ReadStats()))
    assert (stats.rows, stats.skipped) == (40, 0)
    assert flows["label", "family"].rows()[:2] == [("benign", None), ("malicious", family)]
    assert flows.select(list(values)).row(0, named=True) == values
    assert "id.resp_h" in flows or get_numeric_columns(flows) == list(values)
    assert fedids.train(path, clients=1, rounds=4, smoothing=0).metrics["auc"] == 1
