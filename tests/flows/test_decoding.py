import bz2
import gzip
import lzma
import zlib
from compression import zstd

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedids_base.errors import FedidsError
from fedids_flows.reading import read_flows, stream_flows


@pytest.mark.parametrize("module", [gzip, bz2, lzma, zstd], ids=lambda module: module.__name__)
def test_compression_is_detected_by_content(module, flows, zeek_log, write_file):
    assert_frame_equal(read_flows([write_file(module.compress(zeek_log.encode()))]), flows)


def test_uncompressed_file_with_archive_suffix_is_read(flows, zeek_log, write_file):
    assert_frame_equal(read_flows([write_file(zeek_log, "conn.log.gz")]), flows)


def test_truncated_gzip_yields_every_complete_row(flows, zeek_log, write_file):
    path, batches = write_file(gzip.compress(zeek_log.encode())[:-6]), []
    with pytest.raises(FedidsError, match="truncated archive"):
        batches.extend(stream_flows([path]))
    assert_frame_equal(pl.concat(batches).drop("flow_gap"), flows)


def compress_xz(content, dictionary_bits):
    """Compress `content`, and declare a dictionary size without allocating it."""
    stream = bytearray(lzma.compress(content, preset=0))
    assert stream[12:16] == b"\x02\x00\x21\x01"  # a block header whose only filter is LZMA2
    stream[16] = 2 * (dictionary_bits - 12)
    stream[20:24] = zlib.crc32(stream[12:20]).to_bytes(4, "little")
    return bytes(stream)


def compress_zstd(content, window_bits):
    frame = bytearray((compressor := zstd.ZstdCompressor()).compress(content) + compressor.flush())
    frame[5] = (window_bits - 10) << 3
    return bytes(frame)


@pytest.mark.parametrize("compress", [compress_xz, compress_zstd])
@pytest.mark.parametrize("stream_count", [1, 2])
def test_window_is_limited_in_every_stream(compress, stream_count, flows, zeek_log, write_file):
    earlier = compress(zeek_log.encode(), 27) * (stream_count - 1)
    accepted = write_file(earlier + compress(zeek_log.encode(), 27))
    assert len(read_flows([accepted])) == stream_count * len(flows)
    with pytest.raises(FedidsError, match="window is over 128 MiB"):
        read_flows([write_file(earlier + compress(zeek_log.encode(), 28))])


@pytest.mark.parametrize("module", [gzip, bz2, lzma, zstd], ids=lambda module: module.__name__)
def test_corrupt_later_stream_is_reported(module, zeek_log, write_file):
    stream = module.compress(zeek_log.encode())
    with pytest.raises(FedidsError, match="corrupt or truncated archive"):
        read_flows([write_file(stream + stream[:1] + bytes(8) + stream[9:])])


@pytest.mark.parametrize("method", ["write_csv", "write_ndjson"])
def test_concatenated_files_may_each_have_a_bom(method, flows, write_file):
    text = "".join("\ufeff" + getattr(part, method)() for part in flows.iter_slices(50))
    assert_frame_equal(read_flows([write_file(text)]), flows)
