"""Markers that identify an image, a video or a JSON report as an unmodified gan-controls output.

A marker holds the SHA-256 of all bytes before it. Editors often keep a file's metadata, so a
constant marker would also claim a file that the user has since edited.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_PREFIX = b"gan-controls sha256:"
_TAIL_BYTES = 256  # More than any format's marker and trailer.


def _encode_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def _encode_png_text(text: bytes) -> bytes:
    return _encode_png_chunk(b"tEXt", b"Comment\0" + text)


def _encode_gif_comment(text: bytes) -> bytes:
    return b"\x21\xfe" + bytes([len(text)]) + text + b"\0"


def _encode_mp4_free_box(text: bytes) -> bytes:
    return struct.pack(">I", 8 + len(text)) + b"free" + text


def _encode_json_member(text: bytes) -> bytes:
    return b',\n  "written_by": "' + text + b'"'


class _Format(NamedTuple):
    encode: Callable[[bytes], bytes]  # wraps text as the format's metadata
    trailer: bytes  # ends every file of the format; the marker precedes it


_FORMATS = {
    ".png": _Format(_encode_png_text, _encode_png_chunk(b"IEND", b"")),
    ".gif": _Format(_encode_gif_comment, b";"),
    ".mp4": _Format(_encode_mp4_free_box, b""),
    ".json": _Format(_encode_json_member, b"\n}\n"),
}


def _create_tail(body: bytes, file_format: _Format) -> bytes:
    digest = hashlib.sha256(body).hexdigest().encode()
    return file_format.encode(_PREFIX + digest) + file_format.trailer


def add_marker(content: bytes, suffix: str) -> bytes:
    """Return an encoded file with a marker in its metadata.

    Args:
        content: A PNG, GIF89a or MP4 file, or a nonempty, indented JSON object and a newline.
        suffix: The format: ".png", ".gif", ".mp4" or ".json".
    """
    file_format = _FORMATS[suffix]
    body = content.removesuffix(file_format.trailer)
    return body + _create_tail(body, file_format)


def has_valid_marker(path: Path) -> bool:
    """Return whether `path`, local or in a bucket, is exactly what `add_marker` returned."""
    file_format = _FORMATS.get(path.suffix.lower())
    if file_format is None or not path.is_file():
        return False
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TAIL_BYTES, 0))
        if _PREFIX not in file.read():  # A user's video can be too large to read.
            return False
        file.seek(0)
        body = file.read(max(size - len(_create_tail(b"", file_format)), 0))
        return file.read() == _create_tail(body, file_format)
