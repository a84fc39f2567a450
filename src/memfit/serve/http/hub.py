"""What `huggingface_hub.InferenceClient` sends. It posts every task to the bare address that it was given."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Final

from memfit.serve.http import native, tei
from memfit.serve.http.bodies import (
    TEXT_ROW,
    Body,
    Document,
    add_parameters,
    checked,
    encode_rows,
    take_object,
)
from memfit.serve.http.catalog import Catalog, Endpoint, Submission, as_list, in_path, listed
from memfit.serve.server.batcher import Request
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Refusal
from memfit.tables.rows import InputColumn

_PAIR_OR_TEXT: Final = ((InputColumn("query", "text", ""), InputColumn("text", "text_pair", "")), *TEXT_ROW)


class _HubBody(Body):
    inputs: Any


def _default(catalog: Catalog, _: Mapping[str, str]) -> Pool:
    return next(iter(catalog.doing("embed") or catalog.pools.values()))


def _read(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    profile = pool.profile
    if profile.forecasting:  # that client has no such task
        return native.PREDICT.read(catalog, pool, document)
    tei.drop_hub_options(document)
    given = take_object(document, "parameters")
    if "model" in document | given:
        raise Refusal("this route does not take model in the body: name it in the path, as in /models/NAME")
    if profile.task in _AS_TEI:
        add_parameters(document, given)
        return _AS_TEI[profile.task](catalog, pool, document)
    options, inputs = _read_parameters(given, pool), checked(document, _HubBody).inputs
    is_batch = isinstance(inputs, list)
    items, wanted = inputs if is_batch else [inputs], profile.wanted
    if profile.task == "classify":  # the client also sends pairs, and takes even one answer out of a list
        if any(isinstance(item, dict) and "text_pair" in item for item in items):
            tei.require_pairs(pool)
            items, wanted = (
                [item if isinstance(item, dict) else {"text": item} for item in items],
                _PAIR_OR_TEXT,
            )
        return Submission(pool, encode_rows(items, wanted, catalog.settings), as_list, options)
    rows = encode_rows(items, wanted, catalog.settings)
    return Submission(pool, rows, partial(_renamed, profile.hub.keys, is_batch), options)


def _read_parameters(given: Document, pool: Pool) -> Document:
    dialect = pool.profile.hub
    options: Document = {"raw": not dialect.reads_null} | ({"top_k": 1 << 30} if dialect.all_records else {})
    for key in given.keys() & dialect.choices:
        if (value := given.pop(key)) not in (choices := dialect.choices[key]):
            raise Refusal(f"{key} must be {' or '.join(str(one).lower() for one in choices)}, or be left out")
        options["raw"] |= value == dialect.raw_choice
    ours = {dialect.parameters.get(key, key): value for key, value in given.items()}
    return options | native.read_parameters(ours, pool)


def _renamed(keys: Mapping[str, str], is_batch: bool, request: Request) -> Iterable[bytes]:
    """A quote inside a string is escaped, so only keys can match."""

    def rename(result: bytes) -> bytes:
        for ours, theirs in keys.items():
            result = result.replace(f'"{ours}":'.encode(), f'"{theirs}":'.encode())
        return result

    return listed(map(rename, request.results)) if is_batch else map(rename, request.results)


def _first(catalog: Catalog, _: Mapping[str, str]) -> Pool:
    return next(iter(catalog.pools.values()))


def _read_invocation(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    """As text-embeddings-inference does on SageMaker, for the tasks that it has."""
    usual = tei.USUAL_ROUTES.get(pool.profile.task)
    return usual.read(catalog, pool, document) if usual else _read(catalog, pool, document)


def _read_at_root(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    """The two spell a classifier's answer differently. The hub's client always sends `parameters`."""
    is_tei = pool.options.tei_batch_tokens and "parameters" not in document
    return (_read_invocation if is_tei else _read)(catalog, pool, document)


# The client speaks its protocol for these.
_AS_TEI: Final = {"embed": tei.read_embed_or_similarity, "sparse": tei.read_sparse, "rerank": tei.read_rerank}
AT_ROOT: Final = Endpoint(_default, _read_at_root)
BY_NAME: Final = Endpoint(in_path, _read)
INVOCATIONS: Final = Endpoint(_first, _read_invocation)
