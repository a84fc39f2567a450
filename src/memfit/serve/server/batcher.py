"""One model's waiting requests, and how they are cut into batches."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import orjson

from memfit.serve.server.allowance import Hold
from memfit.serve.server.planner import REQUEST_BYTES, ROW_BYTES
from memfit.serve.server.profile import REPLY_BYTES, Profile
from memfit.serve.server.refusals import Failed, Refusal
from memfit.serve.server.wire import Message

# After one death a batch's rows run again as usual, and after two alone, so that only the request that
# kills workers fails.
_DEATHS_TO_RUN_ALONE: Final = 2


class Request:
    """Rows, options and results are all kept as bytes, which are compact and of a known size."""

    def __init__(
        self,
        profile: Profile,
        rows: Sequence[bytes],
        options: Mapping[str, Any],
        hold: Hold,
        common: Mapping[str, str] | None = None,
    ) -> None:
        """`common` has the fields that all the rows share."""
        self.rows, self.hold, self._profile = rows, hold, profile
        self.options = orjson.dumps(options, option=orjson.OPT_SORT_KEYS)  # equal ones share a pass
        self.common = orjson.dumps(common or {})
        self._sizing = profile.sizing(options)
        self.results = [b""] * len(rows)
        self.chunks: dict[int, list[bytes]] = {}  # by row: what comes before a result that is very large
        self._counted: dict[int, int] = {}  # the bytes held for each such row
        self.tokens = 0  # as the model counted them
        self.arrived = time.monotonic()
        self.done: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        self._unanswered = len(rows)
        results = sum(map(self.result_bytes, rows))
        hold.grow(REQUEST_BYTES + self.own_bytes + sum(map(len, rows)) + ROW_BYTES * len(rows) + results)

    @property
    def own_bytes(self) -> int:
        return len(self.options) + len(self.common)

    def row_tokens(self, row: bytes) -> int:
        return self._profile.tokens(len(row) + len(self.common), self._sizing)

    def result_bytes(self, row: bytes, max_row_bytes: int = 0) -> int:
        return self._profile.result_bytes(len(row), self._sizing, max_row_bytes)

    def extend(self, at: int, chunk: bytes, is_first: bool) -> None:
        """A row that is run again, after its worker was lost, begins with a first chunk again."""
        if is_first:
            self.chunks[at] = []
        self.chunks[at].append(chunk)
        size_bytes = sum(map(len, self.chunks[at])) + ROW_BYTES * len(self.chunks[at])
        counted = self._counted.get(at) or self.result_bytes(self.rows[at])
        self.hold.grow(max(0, size_bytes - counted))
        self._counted[at] = max(size_bytes, counted)

    def answer(self, start: int, results: list[bytes], tokens: int) -> None:
        end = start + len(results)
        guessed = sum(self.result_bytes(self.rows[at]) for at in range(start, end) if at not in self.chunks)
        self.hold.grow(sum(map(len, results)) - guessed)
        self.results[start:end] = results
        self.tokens += tokens
        self._unanswered -= len(results)
        if not self._unanswered:
            self.done.set_result(None)


@dataclass(slots=True)
class Piece:
    """Some consecutive rows of a request."""

    request: Request
    start: int
    end: int
    tokens: int
    deaths: int = 0  # of workers that held it


@dataclass(slots=True)
class _Room:
    """What a batch can still take."""

    tokens: int
    row_bytes: int
    reply_bytes: int

    @property
    def is_overdrawn(self) -> bool:
        return min(self.tokens, self.row_bytes, self.reply_bytes) < 0


class Batch:
    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces, self.tokens = pieces, sum(piece.tokens for piece in pieces)

    def message(self) -> Message:
        parts = [
            (one.request.options, one.request.common, one.start, one.request.rows[one.start : one.end])
            for one in self.pieces
        ]
        return {"parts": parts}


class Batcher:
    def __init__(self, max_row_bytes: int) -> None:
        self._max_row_bytes = max_row_bytes
        self._pieces: deque[Piece] = deque()
        self._others_turn = False
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._pieces)

    @property
    def requests(self) -> int:
        return len({piece.request for piece in self._pieces})

    @property
    def oldest_arrival(self) -> float:
        return self._pieces[0].request.arrived

    def tokens_ahead(self, own_tokens: int) -> int:
        """Of a new request. A long one at the front gets only every other batch."""
        first = self._pieces[0].tokens if self._pieces else 0
        return self.tokens - first + min(first, self.tokens - first + own_tokens)

    def add(self, request: Request, tokens: int) -> None:
        self._pieces.append(Piece(request, 0, len(request.rows), tokens))
        self.tokens += tokens

    def take(self, max_tokens: int) -> Batch:
        """The oldest rows, up to `max_tokens` and a worker's room; and one row in any case."""
        pieces, taken = self._pieces, list[Piece]()
        passed = pieces.popleft() if self._others_turn and len(pieces) > 1 else None
        room = _Room(max_tokens, self._max_row_bytes, REPLY_BYTES)
        while pieces and not (taken and pieces[0].deaths >= _DEATHS_TO_RUN_ALONE):
            piece = pieces[0]
            end, tokens = self._fill(piece, room, at_least_one=not taken)
            if end > piece.start:
                taken.append(Piece(piece.request, piece.start, end, tokens, piece.deaths))
                piece.start, piece.tokens = end, piece.tokens - tokens
                self.tokens -= tokens
            if end < piece.end:
                break
            if pieces.popleft().deaths >= _DEATHS_TO_RUN_ALONE:
                break
        self._others_turn = not passed and len(taken) == 1 and bool(pieces) and pieces[0].tokens > max_tokens
        self._others_turn &= bool(pieces) and pieces[0].request is taken[0].request
        if passed:
            pieces.appendleft(passed)
        return Batch(taken)

    def _fill(self, piece: Piece, room: _Room, at_least_one: bool) -> tuple[int, int]:
        """Where the rows that fit end, and their tokens."""
        request, tokens = piece.request, 0
        room.row_bytes -= request.own_bytes
        for at in range(piece.start, piece.end):
            row = request.rows[at]
            cost = request.row_tokens(row)
            room.tokens -= cost
            room.row_bytes -= len(row) + ROW_BYTES
            room.reply_bytes -= request.result_bytes(row, self._max_row_bytes)
            if room.is_overdrawn and not (at_least_one and at == piece.start):
                return at, tokens
            tokens += cost
        return piece.end, tokens

    def extend(self, batch: Batch, place: int, row: int, is_first: bool, chunk: bytes) -> None:
        """Take a chunk of the result for a row of the batch's piece at `place`."""
        piece = batch.pieces[place]
        try:
            if not piece.request.done.done():
                piece.request.extend(piece.start + row, chunk, is_first)
        except Refusal as refusal:
            self.drop(piece.request, refusal.with_traceback(None))

    def deliver(self, batch: Batch, outcomes: Sequence[Message]) -> None:
        for piece, outcome in zip(batch.pieces, outcomes, strict=True):
            if piece.request.done.done():
                continue
            if "raised" in outcome:
                failure = Failed("the model failed on this request: the server's log says why")
                self.drop(piece.request, Refusal(outcome["raised"]) if outcome["bad_input"] else failure)
                continue
            try:
                piece.request.answer(piece.start, outcome["results"], outcome["tokens"])
            except Refusal as refusal:  # its results were far larger than is usual
                self.drop(piece.request, refusal.with_traceback(None))

    def retry(self, batch: Batch) -> None:
        """Put a lost batch back, at the front."""
        for piece in reversed(batch.pieces):
            piece.deaths += 1
            if piece.deaths > _DEATHS_TO_RUN_ALONE:
                self.drop(piece.request, Failed(f"{piece.deaths} workers in a row died on this request"))
            elif not piece.request.done.done():
                self._pieces.appendleft(piece)
                self.tokens += piece.tokens
        self._others_turn = False

    def drop(self, request: Request, refusal: Refusal | None = None) -> None:
        """End a request now. Its memory is freed even if a worker has some of its rows."""
        if not request.done.done():
            request.done.set_result(refusal)
            request.rows, request.results, request.chunks = (), [], {}
            self._pieces = deque(piece for piece in self._pieces if piece.request is not request)
            self.tokens = sum(piece.tokens for piece in self._pieces)
            self._others_turn = False

    def refuse_all(self, refusal: Refusal) -> None:
        for piece in list(self._pieces):
            self.drop(piece.request, refusal)
