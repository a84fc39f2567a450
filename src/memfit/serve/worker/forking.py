"""Forking a child for each socket that the server sends."""

import gc
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from memfit.errors import MemfitError
from memfit.job.children import die_with, error_as_json
from memfit.serve.server.wire import Channel, Message

Role = Callable[[Channel, Message], None]


def fork_on_request(channel: Channel, role: Role) -> None:
    """Until the server has gone. This process must have no other thread."""
    parent = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel collects them
    gc.freeze()  # a collection writes to every object, which would make the child copy its page
    with suppress(EOFError):
        while True:
            request, descriptors = channel.receive()
            for descriptor in descriptors:
                with suppress(OSError):  # to the server, a child that could not be forked has died
                    if os.fork() == 0:
                        channel.close()
                        _live(parent, Channel(descriptor), request, role)
                os.close(descriptor)


def _live(parent: int, channel: Channel, request: Message, role: Role) -> NoReturn:
    try:
        die_with(parent)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        channel.send({"pid": os.getpid()})
        try:
            role(channel, request)
        except MemfitError as error:
            channel.send(error_as_json(error))
        except OSError as error:
            channel.send(error_as_json(MemfitError(str(error))))
        channel.receive()  # the server ends this process, and so knows that the number is still its own
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
