"""Packing sequences, with no padding, into tiles: what one thread takes through a model.

Within a tile, sequences of one length form a group, stored position by position: all their first
tokens, then all their second ones. A head then pools a whole group in one call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Group:
    start: int  # its first row in the tile
    length: int
    members: tuple[int, ...]  # the sequences' places in the wave

    @property
    def end(self) -> int:
        return self.start + self.length * len(self.members)

    def view(self, rows: NDArray[Any]) -> NDArray[Any]:
        """This group's part of a tile's rows, as [position, sequence, ...]."""
        return rows[self.start : self.end].reshape(self.length, len(self.members), *rows.shape[1:])


@dataclass(frozen=True, slots=True)
class Tile:
    groups: tuple[Group, ...]

    @property
    def tokens(self) -> int:
        return self.groups[-1].end

    @property
    def members(self) -> list[int]:
        return [member for group in self.groups for member in group.members]

    def views(self, rows: NDArray[Any]) -> Iterator[NDArray[Any]]:
        return (group.view(rows) for group in self.groups)

    def first_tokens(self) -> "Tile":
        """The layout once every sequence is cut down to its first token."""
        return Tile((Group(0, 1, tuple(self.members)),))


def pack(lengths: Sequence[int], tile_tokens: int, threads: int) -> list[Tile]:
    """Tiles of at most `tile_tokens`, or of one longer sequence; fullest first, so threads end together."""
    share = -(-sum(lengths) // threads)
    room = min(tile_tokens, share)
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    tiles = []
    front, back = 0, len(waiting)
    while front < back:
        members, used = [waiting[front]], lengths[waiting[front]]
        front += 1
        # Neighbours in length first, since they share groups; then the shortest, to fill what is left.
        while front < back and used + lengths[waiting[front]] <= room:
            members.append(waiting[front])
            used += lengths[waiting[front]]
            front += 1
        while front < back and used + lengths[waiting[back - 1]] <= room:
            back -= 1
            members.append(waiting[back])
            used += lengths[waiting[back]]
        tiles.append(_lay_out(members, lengths))
    return sorted(tiles, key=lambda tile: -tile.tokens)


def _lay_out(members: list[int], lengths: Sequence[int]) -> Tile:
    groups: list[Group] = []
    for length, same in groupby(members, key=lengths.__getitem__):
        groups.append(Group(groups[-1].end if groups else 0, length, tuple(same)))
    return Tile(tuple(groups))
