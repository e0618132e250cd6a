"""The sensor. No module of this package imports torch.

Data flows one way: `ingest` orders log records into batches, `enrichment` derives columns from
them, `state` joins them with each device's history, `rules` turns them into findings, and `cases`
stores those until they get a verdict. `sensor` connects these stages.
"""
