"""Decompression and text decoding, for every reader."""

import lzma
import re
import zlib
from compression import bz2, gzip, zstd
from compression._common._streams import DecompressReader
from functools import partial
from io import BufferedIOBase, BufferedReader, BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

import numpy as np

MAX_LINE_BYTES = 1 << 20
MAX_WINDOW_BYTES = 128 << 20  # of xz's dictionary. This is also zstd's default limit.
DECOMPRESSION_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
# xopen would replace this table, but it loses the last rows of a truncated gzip file.
_MODULES = {
    rb"\x1f\x8b": gzip,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2,
    rb"\xfd7zXZ\0": lzma,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": zstd,
}
# The public file classes accept no memory limit, and silently stop at a corrupt later stream.
_STRICT_DECOMPRESSORS: dict[object, Any] = {
    bz2: bz2.BZ2Decompressor,
    lzma: partial(lzma.LZMADecompressor, memlimit=MAX_WINDOW_BYTES + (1 << 20)),
}


def open_compressed(head: bytes, file: Path | BufferedReader) -> Any:
    """Open `file` for decompression, or return None if its `head` has no known magic number."""
    module = next((module for magic, module in _MODULES.items() if re.match(magic, head)), None)
    archive = module.open(file) if module else None
    if archive and (decompressor := _STRICT_DECOMPRESSORS.get(module)):
        archive._buffer = BufferedReader(DecompressReader(archive._fp, decompressor))
    return archive


def strip_compression_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSION_SUFFIXES) else name


def read_until_error(file: BufferedIOBase, size: int) -> tuple[bytes, bool]:
    """Return up to `size` bytes and whether `file` is corrupt there. `read` would lose them."""
    parts = []
    try:
        while size > 0 and (part := file.read1(min(size, 1 << 18))):
            parts.append(part)
            size -= len(part)
    except DECOMPRESSION_ERRORS:
        return b"".join(parts), True
    return b"".join(parts), False


def is_binary(head: bytes) -> bool:
    return b"\0" in head[:64]


def decode_text(content: bytes) -> str:
    """Decode `content` with universal newlines and no BOM, even between concatenated files."""
    return TextIOWrapper(BytesIO(content), "utf-8-sig", "replace").read().replace("\ufeff", "")


def normalize_text(content: bytes) -> bytes:
    """Return `content` as the UTF-8 of `decode_text`, which most logs already are."""
    return content if content.isascii() and b"\r" not in content else decode_text(content).encode()


def count_byte(block: bytes, byte: str) -> int:
    """Count the occurrences of `byte` in `block`, several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte)))
