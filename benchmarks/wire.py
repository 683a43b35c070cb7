"""Just enough of Kafka's wire format for a few admin requests, all in their flexible versions."""

import io
import socket
import struct
from collections.abc import Iterable, Iterator

from programs import RunError

HOST = "127.0.0.1"
NULL = NO_TAGS = b"\0"


def pack(layout: str, *values: int) -> bytes:
    return struct.pack(f">{layout}", *values)


def string(text: str) -> bytes:
    data = text.encode()
    return _varint(len(data) + 1) + data


def array(items: Iterable[bytes]) -> bytes:
    parts = list(items)
    return _varint(len(parts) + 1) + b"".join(parts)


def structs(items: Iterable[bytes]) -> bytes:
    return array(item + NO_TAGS for item in items)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


class Reply(io.BytesIO):
    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f">{layout}", self.read(struct.calcsize(f">{layout}")))

    def string(self) -> str:
        return self.read(self.count()).decode()

    def count(self) -> int:
        """The length of the string or array that follows. A null one is empty."""
        return max(0, self._varint() - 1)

    def structs(self) -> Iterator[None]:
        """Yields for each element of an array, whose fields the caller then reads."""
        for _ in range(self.count()):
            yield
            self.skip_tags()

    def skip_tags(self) -> None:
        for _ in range(self._varint()):
            self._varint()
            self.read(self._varint())

    def check(self, action: str) -> None:
        """Reads an error code and its message."""
        (code,), message = self.numbers("h"), self.string()
        if code:
            raise RunError(f"cannot {action}: error {code}, {message!r}")

    def _varint(self) -> int:
        (byte,) = self.numbers("B")
        return byte if byte < 128 else byte & 127 | self._varint() << 7


def ask(port: int, key: int, version: int, body: bytes) -> Reply:
    """Returns the reply from just after its throttle time, with which every one used here begins."""
    request = pack("hhih", key, version, 0, -1) + NO_TAGS + body + NO_TAGS
    try:
        with socket.create_connection((HOST, port), timeout=90) as connection, connection.makefile("rb") as stream:
            connection.sendall(pack("i", len(request)) + request)
            (size,) = Reply(stream.read(4)).numbers("i")
            reply = Reply(stream.read(size))
        reply.numbers("i")
        reply.skip_tags()
        reply.numbers("i")
    except (OSError, struct.error) as error:
        raise RunError(f"a node did not answer a request with key {key}: {error}") from error
    return reply
