"""`POST /models/{name}/predict`: the rows and results of `predict` and `forecast`."""

import math
from array import array
from collections.abc import Iterable
from functools import cache
from typing import Any, Final, get_type_hints

import msgspec
import orjson

from memfit.forecast.request import LARGEST_VALUE, WITH_COVARIATES
from memfit.memory.sizes import format_size
from memfit.serve.http.bodies import (
    Body,
    Count,
    Document,
    ShortText,
    check_count,
    checked,
    encode_rows,
    take_object,
)
from memfit.serve.http.catalog import Catalog, Endpoint, Submission, as_list, in_path
from memfit.serve.options import ServedModelOptions
from memfit.serve.server.batcher import Request
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Refusal, TooLarge

_BOUNDED: Final[dict[Any, Any]] = {int: Count | None, int | None: Count | None, str | None: ShortText | None}
_LABELS_BYTES: Final = 16 << 10


class RowsBody(Body):
    inputs: list[Any]
    parameters: Document = {}  # noqa: RUF012 - msgspec copies it


class _Covaried(Body):
    target: list[float | None]
    past_covariates: dict[str, list[float | str | bool | None]] | None = None
    future_covariates: dict[str, list[float | str | bool | None] | None] | None = None


class _SeriesBody(RowsBody):
    inputs: list[list[float | None] | _Covaried | None]


@cache
def parameters_type(names: tuple[str, ...]) -> type[Body]:
    """A parameter has the type of the option of its name."""
    hints = get_type_hints(ServedModelOptions)
    fields = [(name, _BOUNDED.get(hints[name], hints[name]), None) for name in names]
    return msgspec.defstruct("Parameters", fields, bases=(Body,))  # type: ignore[return-value]


def read_parameters(given: Document, pool: Pool) -> Document:
    profile = pool.profile
    parameters = checked(dict(given), parameters_type(profile.parameters), f"the task {profile.task}")
    options = {name: getattr(parameters, name) for name in given}
    for name, example in profile.required.items():
        if name not in options:
            raise Refusal(f'{name} is missing: add "parameters": {orjson.dumps({name: example}).decode()}')
    if len(orjson.dumps(options.get("labels"))) > _LABELS_BYTES:
        raise Refusal(f"labels take more than {_LABELS_BYTES:,} bytes in all: send fewer, or shorter ones")
    return profile.forecasting.settle(options) if profile.forecasting else options


def _read(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    profile, options = pool.profile, read_parameters(take_object(document, "parameters"), pool)
    if profile.forecasting:
        check_count(series := checked(document, _SeriesBody).inputs, catalog.settings)
        rows = [
            _with_covariates(one, number, catalog.settings.max_row_bytes)
            if isinstance(one, _Covaried)
            else _packed(one, number, profile.max_length)
            for number, one in enumerate(series, 1)
        ]
    else:
        rows = encode_rows(checked(document, RowsBody).inputs, profile.wanted, catalog.settings)
    return Submission(pool, rows, _render, options)


def _with_covariates(row: _Covaried, number: int, most_bytes: int) -> bytes:
    """A worker reads it, and checks the rest. MessagePack keeps an infinity, which JSON would make a gap."""
    try:
        packed = msgspec.msgpack.encode(row)
    except UnicodeEncodeError:
        raise Refusal(f"input {number} has a name or a category that is not valid Unicode") from None
    if len(packed) > most_bytes:
        raise TooLarge(
            f"input {number} is over the limit of {format_size(most_bytes)}: send less of its past, or raise "
            "the server's max_row_bytes"
        )
    return WITH_COVARIATES + packed


def _packed(series: list[float | None] | None, number: int, context: int) -> bytes:
    """As doubles. A gap is NaN, and a null row is empty. One point beyond `context` shows that it was cut."""
    if series is None:
        return b""
    points = series[-context - 1 :]
    if all(point is None for point in points[-context:]):
        where = f" among its last {context:,} points" * (len(series) > context)
        raise Refusal(f"input {number} has no numbers{where}")
    if not all(point is None or abs(point) <= LARGEST_VALUE for point in points):
        raise Refusal(f"input {number} has a number that is not finite, or is too large to forecast")
    return array("d", [math.nan if point is None else point for point in points]).tobytes()


def _render(request: Request) -> Iterable[bytes]:
    return as_list(request, b'{"results":', b"}")


PREDICT: Final = Endpoint(in_path, _read)
