"""The bytes of a journal segment: checksummed frames, each holding the records of one write."""

import struct
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

# 0xFF never occurs in UTF-8, so a search for the next frame is not misled by records.
MAGIC = b"\xffEHJ"
_FIELDS = struct.Struct("<4sQIII")  # magic, first seq, records, payload bytes, payload checksum
_HEADER = struct.Struct(_FIELDS.format + "I")  # and the checksum of those fields
HEADER_BYTES = _HEADER.size


class Frame(NamedTuple):
    seq: int
    records: int
    hashes: bytes
    """Each record's unit hash, as a little-endian u32."""
    text: bytes
    """The records, with a newline between each two."""


class Decoded(NamedTuple):
    frames: list[Frame]
    used_bytes: int
    """The bytes of whole frames and of damage. The rest is the beginning of a frame."""
    wanted_bytes: int
    """How long that next frame is, as far as is known."""
    damaged_records: int
    """An estimate of the records damaged after the last good frame. Earlier damage shows as a gap in seq."""


def encode(seq: int, hashes: Sequence[int], lines: Sequence[bytes]) -> bytes:
    payload = struct.pack(f"<{len(lines)}I", *hashes) + b"\n".join(lines)
    fields = _FIELDS.pack(MAGIC, seq, len(lines), len(payload), crc32(payload))
    return b"".join((fields, crc32(fields).to_bytes(4, "little"), payload))


def decode(data: bytes) -> Decoded:
    """Read every whole frame, skipping damage. The header's checksum tells a torn write from damage."""
    frames: list[Frame] = []
    at = good_until = 0
    wanted = HEADER_BYTES
    while at + HEADER_BYTES <= len(data):
        _, seq, records, size, payload_crc, header_crc = _HEADER.unpack_from(data, at)
        if crc32(data[at : at + _FIELDS.size]) != header_crc:
            found = data.find(MAGIC, at + 1)
            at = found if found >= 0 else len(data) - len(MAGIC) + 1
            continue
        start = at + HEADER_BYTES
        if start + size > len(data):
            wanted += size
            break
        at = start + size
        hashes, text = data[start : start + 4 * records], data[start + 4 * records : at]
        if crc32(text, crc32(hashes)) == payload_crc:
            frames.append(Frame(seq, records, hashes, text))
            good_until = at
    return Decoded(frames, at, wanted, data.count(b'{"format":', good_until, at))
