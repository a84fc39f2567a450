"""Messages between the server and its processes: a JSON header, then a payload of bytes."""

import socket
import struct
from collections.abc import Iterable
from typing import Any, Final

import msgspec

from memfit.job.children import plain_option

Header = dict[str, Any]
SIZES: Final = struct.Struct("<II")


def frame(header: Header, payload: Iterable[bytes] = ()) -> bytes:
    head, parts = msgspec.json.encode(header, enc_hook=plain_option), list(payload)
    return b"".join((SIZES.pack(len(head), sum(map(len, parts))), head, *parts))


class Channel:
    """A child's end of its socket. It raises EOFError once the server has gone."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)

    def send(self, header: Header, payload: Iterable[bytes] = ()) -> None:
        try:
            self._socket.sendall(frame(header, payload))
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> tuple[Header, bytes, list[int]]:
        """The header, the payload, and the sockets that came with them."""
        try:
            start, descriptors, _, _ = socket.recv_fds(self._socket, SIZES.size, 1)
            head_bytes, payload_bytes = SIZES.unpack(self._read(SIZES.size, start))
            return msgspec.json.decode(self._read(head_bytes)), self._read(payload_bytes), descriptors
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._socket.close()

    def _read(self, count: int, data: bytes = b"") -> bytes:
        while len(data) < count:
            if not (more := self._socket.recv(count - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data
