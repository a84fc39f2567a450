"""A Unigram model in a few flat arrays: a trie of its pieces, and the best split of many words at once.

It adds the same floats in the same order as `tokenizers`, and breaks ties the same way.
"""

from itertools import pairwise

import numpy as np

from memfit.tokenize.runs import Ints, bounds_of
from memfit.tokenize.unigram_file import UnigramFile

_CODE_BITS = 21
NO_CHARACTER = (1 << _CODE_BITS) - 1  # stands for any that no piece has
_UNKNOWN_PENALTY = 10.0
_BLOCK_CHARACTERS = 8192  # words are split about this many characters at a time
# With fewer edges at one depth than this, a loop in Python is faster than a step in numpy.
_FEWEST_EDGES = 48
_LOOP_EDGES = 4096


class Unigram:
    """Node n of the trie has the key `_keys[n]`: its parent's number, then its character. The root is 0."""

    def __init__(self, file: UnigramFile) -> None:
        self.size, self.unknown_id = file.pieces, int(file.settings["model"]["unk_id"])
        codes, lengths = np.empty(file.characters, np.uint32), np.empty(file.pieces, np.uint8)
        # One more score than there are pieces: that of a character which is no piece.
        self._scores, pieces, characters = np.empty(file.pieces + 1), 0, 0
        for block in file.blocks():
            these = slice(pieces, pieces + len(block.lengths))
            lengths[these], self._scores[these] = block.lengths, block.scores()
            codes[characters : characters + len(block.codes)] = block.codes
            pieces, characters = these.stop, characters + len(block.codes)
        self._scores[-1] = self._scores[:-1].min() - _UNKNOWN_PENALTY
        self._build(codes, lengths)

    def _build(self, codes: Ints, lengths: Ints) -> None:
        """A level at a time, which leaves the keys sorted."""
        starts, levels, count = bounds_of(lengths), [np.array([-1])], 1
        self._nodes = np.zeros(self.size, np.int32)  # of each piece
        for depth in range(int(lengths.max())):
            longer = np.flatnonzero(lengths > depth)
            keys = self._nodes[longer].astype(np.int64) << _CODE_BITS | codes[starts[longer] + depth]
            order = np.argsort(keys)
            keys = keys[order]
            is_new = np.diff(keys, prepend=-1) != 0
            self._nodes[longer[order]] = count - 1 + np.cumsum(is_new, dtype=np.int32)
            levels.append(keys[is_new])
            count += len(levels[-1])
        self._keys = np.concatenate(levels)
        bounds = bounds_of(np.array([len(level) for level in levels])).tolist()
        self._levels = [(start, self._keys[start:end]) for start, end in pairwise(bounds[1:])]
        self._ids = np.full(
            count, -1, np.int32
        )  # of the piece that ends at each node; the last, of equal ones
        np.maximum.at(self._ids, self._nodes, np.arange(self.size, dtype=np.int32))

    def token_to_id(self, piece: str) -> int | None:
        return self._find([ord(character) for character in piece])

    def _find(self, codes: list[int]) -> int | None:
        node = 0
        for code in codes:
            key = node << _CODE_BITS | code
            node = int(self._keys.searchsorted(key))
            if node == len(self._keys) or self._keys[node] != key:
                return None
        return int(self._ids[node]) if self._ids[node] >= 0 else None

    def id_to_token(self, number: int) -> str | None:
        if not 0 <= number < self.size:
            return None
        node, piece = int(self._nodes[number]), ""
        while node:
            node, code = divmod(int(self._keys[node]), 1 << _CODE_BITS)
            piece = chr(code) + piece
        return piece

    def split(self, codes: Ints, is_first: Ints) -> tuple[Ints, Ints]:
        """Where each token starts, and its id. Words lie end to end, and `is_first` marks their starts."""
        firsts = np.flatnonzero(is_first)
        cuts = [0]
        if len(codes) > _BLOCK_CHARACTERS:
            cuts = firsts[np.diff(firsts // _BLOCK_CHARACTERS, prepend=-1) != 0].tolist()
        starts, ids = [], []
        for begin, end in pairwise([*cuts, len(codes)]):
            found = self._split(codes[begin:end], is_first[begin:end])
            starts.append(found[0] + begin)
            ids.append(found[1])
        return np.concatenate(starts), np.concatenate(ids)

    def _split(self, codes: Ints, is_first: Ints) -> tuple[Ints, Ints]:
        if not len(codes):
            return np.empty(0, np.int32), np.empty(0, np.int32)
        starts, ends, ids = self._edges(codes, is_first)
        places = np.arange(len(codes))
        depths = places - np.maximum.accumulate(places * is_first)
        depths = depths.astype(np.min_scalar_type(len(codes)))[starts]
        order = depths.argsort(kind="stable")
        starts, ends, ids = starts[order], ends[order], ids[order]
        del order
        # Every word sets out from a score of zero, which is kept at place 0, where nothing ends.
        sources = np.where(is_first[starts], 0, starts)
        winners = _best_edges(sources, ends, self._scores[ids], np.bincount(depths), len(codes))
        earlier, end, chosen = starts[winners].tolist(), len(codes), []
        while end:
            chosen.append(end)
            end = earlier[end]
        path = winners[chosen[::-1]]
        return self._fuse_unknown(starts[path], ids[path], codes, is_first)

    def _edges(self, codes: Ints, is_first: Ints) -> tuple[Ints, Ints, Ints]:
        """Every piece that occurs within a word, and -1 for each character that is not a piece."""
        starts, keys = np.arange(len(codes)), codes.astype(np.int64)
        following = np.concatenate((np.where(is_first, NO_CHARACTER, keys), [NO_CHARACTER]))
        found = []
        for length, (first_node, level) in enumerate(self._levels, 1):
            nodes = level.searchsorted(keys)
            hits = (level.take(nodes, mode="clip") == keys).nonzero()[0]
            nodes = nodes[hits] + first_node
            if length == 1:
                ids = np.full(len(codes), -1, np.int32)
                ids[hits] = self._ids[nodes]
                found.append((starts, starts + 1, ids))
            if not len(hits):
                break
            starts = starts[hits]
            ends = starts + length
            if length > 1:
                ids = self._ids[nodes]
                whole = (ids >= 0).nonzero()[0]
                found.append((starts[whole], ends[whole], ids[whole]))
            keys = nodes << _CODE_BITS | following[ends]
        starts, ends, ids = map(np.concatenate, zip(*found, strict=True))
        return starts, ends, ids

    def _fuse_unknown(self, starts: Ints, ids: Ints, codes: Ints, is_first: Ints) -> tuple[Ints, Ints]:
        """A run of unknown tokens within a word becomes one, and is then looked up by its spelling."""
        ids[ids < 0] = self.unknown_id
        unknown = ids == self.unknown_id
        joins = np.flatnonzero(unknown[1:] & unknown[:-1] & ~is_first[starts[1:]]) + 1
        if not len(joins):
            return starts, ids
        fused = np.unique(joins - 1 - np.arange(len(joins)))
        starts, ids = np.delete(starts, joins), np.delete(ids, joins)
        ends = np.append(starts[1:], len(codes))
        for token in fused[codes[starts[fused]] != NO_CHARACTER].tolist():
            if (found := self._find(codes[starts[token] : ends[token]].tolist())) is not None:
                ids[token] = found
        return starts, ids


def _best_edges(sources: Ints, ends: Ints, scores: Ints, counts: Ints, characters: int) -> Ints:
    """For each place, the last edge of the best path to it. The edges come by depth, `counts` at each."""
    best, winners = np.full(characters + 1, -np.inf), np.zeros(characters + 1, np.intp)
    best[0] = done = 0
    for count in counts.tolist():
        if count < _FEWEST_EDGES:
            break
        step = slice(done, done + count)
        totals = best[sources[step]] + scores[step]
        better = (totals > best[ends[step]]).nonzero()[0]
        reached = ends[step][better]
        best[reached], winners[reached] = totals[better], better + done
        done += count
    if done == len(ends):
        return winners
    best_list, winner_list = best.tolist(), winners.tolist()
    for begin in range(done, len(ends), _LOOP_EDGES):
        columns = (column[begin : begin + _LOOP_EDGES].tolist() for column in (sources, ends, scores))
        for edge, source, end, score in zip(range(begin, len(ends)), *columns, strict=False):
            score += best_list[source]
            if score > best_list[end]:
                best_list[end], winner_list[end] = score, edge
    return np.array(winner_list)
