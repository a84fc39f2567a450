"""Messages between the server and its processes: a length, then that many bytes of MessagePack."""

import socket
import struct
from typing import Any, Final

import msgspec

from memfit.job.children import plain_option

Message = dict[str, Any]
LENGTH: Final = struct.Struct("<I")
_ENCODER: Final = msgspec.msgpack.Encoder(enc_hook=plain_option)


def frame(message: Message) -> bytearray:
    framed = bytearray(LENGTH.size)
    _ENCODER.encode_into(message, framed, LENGTH.size)
    LENGTH.pack_into(framed, 0, len(framed) - LENGTH.size)
    return framed


class Channel:
    """A child's end of its socket. It raises EOFError once the server has gone."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)

    def send(self, message: Message) -> None:
        try:
            self._socket.sendall(frame(message))
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> tuple[Message, list[int]]:
        """With the sockets that came with it."""
        try:
            start, descriptors, _, _ = socket.recv_fds(self._socket, LENGTH.size, 1)
            (size_bytes,) = LENGTH.unpack(self._read(LENGTH.size, start))
            return msgspec.msgpack.decode(self._read(size_bytes)), descriptors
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
