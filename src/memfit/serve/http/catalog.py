"""What every protocol turns a request into, and how it finds a model."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from memfit.serve.http.bodies import Document
from memfit.serve.options import ServeOptions
from memfit.serve.server.batcher import Request
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Failed, Unknown

Render = Callable[[Request], Iterable[bytes]]


@dataclass(frozen=True)
class Submission:
    """It must not keep the parsed body alive, which can be many times the size of its rows."""

    pool: Pool
    rows: list[bytes]
    render: Render
    options: Mapping[str, Any] = field(default_factory=dict)
    common: Mapping[str, str] | None = None
    render_bytes: int = 0  # that `render` keeps of the body


Read = Callable[["Catalog", Pool, Document], Submission]


@dataclass(frozen=True)
class Endpoint:
    """`find` names the model before the body is read, so that a full queue refuses at once."""

    find: Callable[["Catalog", Mapping[str, str]], Pool]
    read: Read
    glance: Callable[[bytearray, ServeOptions], None] | None = None  # may refuse a body before it is parsed
    may_choose: bool = False  # the body may name any model of the same task


class Catalog:
    def __init__(
        self, pools: Mapping[str, Pool], settings: ServeOptions, known: Collection[str] = ()
    ) -> None:
        """`known` has every name that the server has had, with those that a reload has dropped."""
        self.pools, self.settings, self._known = pools, settings, known

    def lookup(self, name: str) -> Pool | None:
        """By its name, or by that of a hub model without its owner."""
        if name in self.pools:
            return self.pools[name]
        found = [pool for pool in self.pools.values() if pool.name.rpartition("/")[2] == name]
        return found[0] if len(found) == 1 else None

    def named(self, name: str) -> Pool:
        if pool := self.lookup(name):
            return pool
        raise Unknown(f"no model is named {name[:100]!r}: this server has {', '.join(self.pools)}")

    def doing(self, task: str) -> list[Pool]:
        return [pool for pool in self.pools.values() if pool.profile.task == task]

    def chosen(self, name: object, usual: Pool, tasks: Collection[str]) -> Pool:
        """The body's `model`, among those that do `tasks`. Where there is only one, it goes by any name
        but another model's.
        """
        if not isinstance(name, str):
            return usual
        return self.chosen_among(name, usual, [pool for task in tasks for pool in self.doing(task)])

    def chosen_among(self, name: str | None, usual: Pool, peers: list[Pool]) -> Pool:
        if name is None:
            return usual
        if (named := self.lookup(name)) and named in peers:
            return named
        if len(peers) > 1 or any(name in (other, other.rpartition("/")[2]) for other in self._known):
            names = ", ".join(pool.name for pool in peers)
            raise Unknown(f"no model for this route is named {name[:100]!r}: choose from {names}")
        return usual

    def first(self, tasks: Collection[str]) -> Pool:
        for task in tasks:
            if found := self.doing(task):
                return found[0]
        has = ", ".join(f"{pool.name} ({pool.profile.task})" for pool in self.pools.values())
        raise Failed(
            f"this route needs a model whose task is {' or '.join(tasks)}, and the server has {has}: "
            "POST /models/NAME/predict takes any of them"
        )


def first_of(*tasks: str) -> Callable[[Catalog, Mapping[str, str]], Pool]:
    return lambda catalog, _: catalog.first(tasks)


def in_path(catalog: Catalog, path: Mapping[str, str]) -> Pool:
    return catalog.named(path["name"])


def listed(items: Iterable[bytes], before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """A JSON array of `items`, in pieces."""
    yield before + b"["
    for at, item in enumerate(items):
        if at:
            yield b","
        yield item
    yield b"]" + after


def as_list(request: Request, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """The results, each after the chunks that were sent ahead of it."""
    yield before + b"["
    for at, result in enumerate(request.results):
        if at:
            yield b","
        yield from request.chunks.get(at, ())
        yield result
    yield b"]" + after
