"""The flow meter, which turns batches of frames into connections and names, a column at a time.

`pcap` and `interface` locate the frames, `links` and `headers` decode them, and `formats.packets`
passes them to `connections`, `services`, `names` and `arp`. Times are integer microseconds.
"""
