"""The encodings of TensorBoard's files: protocol buffers, checksummed records, and PNG."""

from __future__ import annotations

import functools
import itertools
import os
import socket
import struct
import time
import zlib
from typing import Any

_file_numbers = itertools.count()


def _varint(number: int) -> bytes:
    number %= 2**64
    parts = bytearray()
    while number >= 128:
        parts.append(number % 128 + 128)
        number //= 128
    return bytes([*parts, number])


def field(number: int, value: int | float | str | bytes | None) -> bytes:
    """Encodes one field of a message. A float is a `double`, bytes may be a nested message, and None is
    absent.
    """
    if value is None:
        return b""
    if isinstance(value, int):
        return _varint(number * 8) + _varint(value)
    if isinstance(value, float):
        return _varint(number * 8 + 1) + struct.pack("<d", value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number * 8 + 2) + _varint(len(data)) + data


def float32_field(number: int, value: float) -> bytes:
    try:
        return _varint(number * 8 + 5) + struct.pack("<f", value)
    except OverflowError:
        return float32_field(number, value * float("inf"))


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ (0x82F63B78 if crc & 1 else 0) for crc in table]
    return table


def _checksum(data: bytes) -> bytes:
    """Returns the CRC-32C, rotated and offset as the record format asks."""
    table = _crc_table()
    crc = 0xFFFFFFFF
    for byte in data:
        crc = table[crc & 255 ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


class EventFile:
    """A new file of events in a folder. Each event is written at once, so a crash loses none."""

    def __init__(self, folder: str, suffix: str) -> None:
        os.makedirs(folder, exist_ok=True)
        origin = f"{int(time.time()):010}.{socket.gethostname()}.{os.getpid()}.{next(_file_numbers)}"
        self._path = os.path.join(folder, f"events.out.tfevents.{origin}{suffix}")
        self.write(field(3, "brain.Event:2"))

    def write(self, contents: bytes, step: Any = None, walltime: float | None = None) -> None:
        event = field(1, time.time() if walltime is None else float(walltime))
        event += field(2, None if step is None else int(step)) + contents
        length = struct.pack("<Q", len(event))
        with open(self._path, "ab") as file:
            file.write(length + _checksum(length) + event + _checksum(event))


def png(pixels: Any) -> bytes:
    """Encodes an array of bytes whose shape is (height, width, 3 or 4)."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2 if channels == 3 else 6, 0, 0, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
