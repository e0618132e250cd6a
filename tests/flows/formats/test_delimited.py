from fedids_flows.reading import read_flows


def test_unbalanced_quotes_do_not_merge_rows(write_file):
    rows = ["src_ip,dst_ip,note", '::1,::2,"a', "::3,::4,b", '::5,::6,c"', "::7,::8,d"]
    assert read_flows([write_file("\n".join(rows))])["id.orig_h"].to_list() == [
        "::1",
        "::3",
        "::5",
        "::7",
    ]
