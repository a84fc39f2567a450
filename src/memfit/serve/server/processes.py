"""The server's handles on its processes.

The fork server has done the imports. It forks a model process for each model, which forks its workers.
Each has a socket to the server, whose end of file says that the process and its memory are gone.
"""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from memfit.errors import MemfitError
from memfit.job.children import child_command, error_from_json
from memfit.memory.meter import shared_out_bytes
from memfit.serve.server.wire import LENGTH, Message, frame

_LOOK_SECONDS = 0.01


class Gone(MemfitError):
    """A process ended, failed at its work or was not ready in time. Another may do better."""


class Outgrown(Exception):
    """A process was ended, since it took more memory than was set aside for it."""


class Parent:
    """A process that forks on request."""

    _socket: socket.socket

    def fork(self, request: Message) -> "Child":
        ours, theirs = socket.socketpair()
        # If this process has died, so has the child, as far as anyone can tell.
        with theirs, suppress(OSError):
            socket.send_fds(self._socket, [frame(request)], [theirs.fileno()])
        return Child(ours, self)

    def kill(self) -> None:
        raise NotImplementedError


class Child(Parent):
    def __init__(self, ours: socket.socket, parent: Parent) -> None:
        self._socket, self._parent = ours, parent
        self.pid: int | None = None
        self.state: Literal["starting", "ready", "stopping"] = "starting"
        self._gone, self._ticks = False, list[bytes]()

    async def ready(self, timeout_seconds: float | None) -> Message:
        """Wait for what the process has to say once it has started. Always follow with `end`."""
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        try:
            async with asyncio.timeout(timeout_seconds):
                self.pid = (await self.receive())["pid"]
                answer = {} if self.state == "stopping" else await self.receive()
        except TimeoutError:
            raise Gone(f"was not ready in {timeout_seconds:g} s") from None
        if "raised" in answer:
            raise error_from_json(answer)
        if self.state == "stopping":
            raise Gone("was stopped")
        self.state = "ready"
        return answer

    def send(self, message: Message) -> None:
        self._writer.write(frame(message))

    async def receive(self) -> Message:
        try:
            (size_bytes,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return msgspec.msgpack.decode(await self._reader.readexactly(size_bytes), type=Message)
        except (asyncio.IncompleteReadError, ConnectionError):
            self._gone = True
            raise Gone("died") from None

    def kill(self) -> None:
        self.state = "stopping"
        if self.pid is not None and not self._gone:  # after that, the number may be another process's
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    async def end(self) -> None:
        """Returns once the process has given its memory back."""
        self.kill()
        if self.pid is None and not self._gone:  # it was never forked, so its parent is stuck
            self._parent.kill()
        try:
            with suppress(ConnectionError):
                while await self._reader.read(1 << 16):
                    pass
        finally:
            self._gone = True
            self._writer.transport.abort()

    def cpu_seconds(self) -> float:
        """Of all its threads so far."""
        return sum(map(int, _stat(Path(f"/proc/{self.pid}"))[11:13])) / os.sysconf("SC_CLK_TCK")

    def is_stalled(self) -> bool:
        """Whether it has used no CPU since the last look, and wants none: a busy machine can starve it."""
        folder = Path(f"/proc/{self.pid}")
        try:
            before, self._ticks = self._ticks, _stat(folder)[11:13]
            return before == self._ticks and all(_stat(one)[0] != b"R" for one in (folder / "task").iterdir())
        except OSError:
            return False


def _stat(folder: Path) -> list[bytes]:
    """A process's or a thread's figures, from its state on."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


async def _limit(child: Child, most_bytes: int) -> None:
    while child.pid is None or _tree_bytes(child.pid) <= most_bytes:
        await asyncio.sleep(_LOOK_SECONDS)
    child.kill()


def _tree_bytes(pid: int) -> int:
    """With the download that it may have started."""
    children = []
    with suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return sum(map(shared_out_bytes, (pid, *map(int, children))))


class ForkServer(Parent):
    """Started when it is first needed, and again if it has died."""

    def __init__(self, module: str, variables: Mapping[str, str]) -> None:
        """`variables` are added to its environment."""
        self._module, self._variables = module, variables
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self._process.poll() is None else None

    def fork(self, request: Message) -> Child:
        if self.pid is None:
            self.kill()
            self._socket, theirs = socket.socketpair()
            with theirs:
                command, variables = child_command(self._module, str(theirs.fileno()))
                variables |= self._variables
                for name in ("MEMFIT_API_KEY", "API_KEY"):
                    variables.pop(name, None)
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, env=variables, pass_fds=[theirs.fileno()]
                )
        return super().fork(request)

    async def ask(self, request: Message, most_bytes: int | None = None) -> Message:
        """Have a child do one thing, and end. It is ended sooner if it takes more than `most_bytes`."""
        child = self.fork(request)
        limiting = None if most_bytes is None else asyncio.create_task(_limit(child, most_bytes))
        try:
            return await child.ready(None)
        except Gone:
            if limiting and limiting.done():
                raise Outgrown from None
            raise MemfitError(f"the process that opened {request['options'].model} died") from None
        finally:
            if limiting:
                limiting.cancel()
            await child.end()

    def kill(self) -> None:
        """Every process that descends from it dies too."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._socket.close()
            self._process = None
