"""The routes of text-embeddings-inference 1.9."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from operator import mul
from typing import Annotated, Any, Final, Literal

import msgspec
import orjson

from memfit.serve.http.bodies import (
    TEXT_ROW,
    Body,
    Count,
    Document,
    Inputs,
    ShortText,
    add_parameters,
    checked,
    encode_inputs,
    encode_rows,
    take_object,
    texts,
)
from memfit.serve.http.catalog import Catalog, Endpoint, Read, Render, Submission, as_list, first_of, listed
from memfit.serve.options import ServeOptions
from memfit.serve.server.batcher import Request
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Empty, Refusal
from memfit.tables.rows import InputColumn

_PAIR_OR_TEXT: Final = ((InputColumn("query", "query", ""), *TEXT_ROW[0]), *TEXT_ROW)


class _TeiBody(Body, kw_only=True):
    model: str | None = None
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    def options(self, settings: ServeOptions, **others: Any) -> Document:
        """Only what departs from the model's own settings, so that usual requests share a pass."""
        others["keeps_end"] = self.truncation_direction and self.truncation_direction.lower() == "left"
        if not (settings.auto_truncate if self.truncate is None else self.truncate):
            others["too_long"] = "shorten it, or set truncate to true"
        return {key: value for key, value in others.items() if value is not None}


class InputsBody(_TeiBody):
    inputs: Inputs
    prompt_name: ShortText | None = None

    def rows(self, settings: ServeOptions, **others: Any) -> tuple[list[bytes], Document]:
        """With their options."""
        rows, has_ids = encode_inputs(self.inputs, "inputs", settings)
        ids = "any" if has_ids else None
        return rows, self.options(settings, prompt_name=self.prompt_name, ids=ids, **others)


class EmbedBody(InputsBody):
    normalize: bool = True
    dimensions: Count | None = None
    encoding_format: Literal["float"] = "float"  # huggingface_hub can ask for base64, but not read it


class _Sentences(Body):
    source_sentence: str
    sentences: str | list[str]


class SimilarityBody(Body):
    inputs: _Sentences
    parameters: Document = {}  # noqa: RUF012 - msgspec copies it


class ClassifyBody(_TeiBody):
    """`inputs` is a text, one pair, or a batch of lists that are each a text or a pair."""

    inputs: str | list[str | list[str]]
    raw_scores: bool | None = None


class RerankBody(_TeiBody):
    query: str
    texts: list[str]
    raw_scores: bool | None = None
    return_text: bool = False
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None


class _HubOptions(Body):
    wait_for_model: Any = None
    use_cache: Any = None


def drop_hub_options(document: Document) -> None:
    """Older clients of Hugging Face's API send these. The server always waits, and has no cache."""
    checked(take_object(document, "options"), _HubOptions, "options")


def read_embed(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body = checked(document, EmbedBody)
    rows, options = body.rows(catalog.settings, dimensions=body.dimensions)
    return Submission(pool, rows, as_list, options | {"unit" if body.normalize else "raw": True})


def read_sparse(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    rows, options = checked(document, InputsBody).rows(catalog.settings, entries=True)
    return Submission(pool, rows, as_list, options)


def read_similarity(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    asked = checked(take_object(document, "inputs"), _Sentences, "inputs")
    inputs = texts(asked.source_sentence, "source_sentence") + texts(asked.sentences, "sentences")
    submission = read_embed(catalog, pool, document | {"inputs": inputs, "normalize": True})
    return replace(submission, render=_cosines)


def _cosines(request: Request) -> Iterable[bytes]:
    """Null where a vector is, or has a NaN."""
    vectors = (None if b"null" in result else orjson.loads(result) for result in request.results)
    source = next(vectors)
    return listed(orjson.dumps(source and vector and sum(map(mul, source, vector))) for vector in vectors)


def read_embed_or_similarity(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    read = read_similarity if isinstance(document.get("inputs"), dict) else read_embed
    return read(catalog, pool, document)


def require_pairs(pool: Pool) -> None:
    if not pool.profile.takes_pairs:
        raise Refusal(f'{pool.name} reads one text, and no pair: send a batch as [["a"], ["b"]]')


def _read_predict(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body, items = checked(document, ClassifyBody), []
    is_batch = bool(body.inputs) and isinstance(body.inputs[0], list)
    batch: Any = body.inputs if is_batch else [body.inputs]
    for at, item in enumerate(batch):
        is_pair = isinstance(item, list) and any(item)  # of which one half may be empty
        parts = item if is_pair else texts(item, f"inputs[{at}]" if is_batch else "inputs")
        if len(parts) > 2:
            raise Refusal('a list of strings is one text or one pair: send a batch as [["a"], ["b"], ["c"]]')
        if len(parts) == 2:
            require_pairs(pool)
        if len(parts) < len(pool.profile.wanted[0]):
            raise Refusal(f"{pool.name} scores pairs: send [query, text]")
        items.append(dict(zip(("query", "text")[-len(parts) :], parts, strict=True)))
    options = body.options(
        catalog.settings, raw_scores=body.raw_scores, top_k=len(pool.profile.results.labels)
    )
    rows = encode_rows(items, _PAIR_OR_TEXT, catalog.settings)
    return Submission(pool, rows, as_list if is_batch else lambda request: request.results, options)


def read_rerank(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body = checked(document, RerankBody)
    if not body.texts:
        raise Empty("texts is empty: send at least one text")
    options = body.options(catalog.settings, raw_scores=body.raw_scores)
    return pairs(
        catalog, pool, body.query, body.texts, partial(_ranked, body.return_text, body.top_n), options
    )


def pairs(
    catalog: Catalog, pool: Pool, query: str, others: list[str], render: Render, options: Document
) -> Submission:
    """The query is kept once, not once for each text."""
    (encoded,) = encode_rows(texts(query, "query"), TEXT_ROW, catalog.settings, "query")
    rows = encode_rows(others, TEXT_ROW, catalog.settings)
    return Submission(pool, rows, render, options, {"query": orjson.loads(encoded)["text"]})


def best_first(request: Request) -> list[int]:
    scores = [orjson.loads(score) or 0.0 for score in request.results]
    return sorted(range(len(scores)), key=scores.__getitem__, reverse=True)


def _ranked(with_text: bool, top_n: int | None, request: Request) -> Iterable[bytes]:
    return listed(
        b'{"index":%d,"score":%b%b'
        % (at, request.results[at], b"," + request.rows[at][1:] if with_text else b"}")
        for at in best_first(request)[:top_n]
    )


def describe(catalog: Catalog, pool: Pool, version: str, max_requests: int) -> dict[str, Any]:
    """`GET /info`."""
    profile, labels = pool.profile, dict(enumerate(pool.profile.results.labels))
    kind = {"embed": "embedding", "sparse": "embedding", "rerank": "reranker"}.get(profile.task, "classifier")
    pooling = profile.results.pooling.replace("lasttoken", "last_token").replace("pooler_output", "cls")
    names = {
        "id2label": {str(number): label for number, label in labels.items()},
        "label2id": {label: number for number, label in labels.items()},
    }
    return {
        "model_id": pool.options.model if profile.commit else pool.name,  # never a path
        "model_sha": profile.commit,
        "model_dtype": pool.options.dtype,
        "served_model_name": pool.name,
        "model_type": {kind: {"pooling": pooling} if kind == "embedding" else names},
        "max_concurrent_requests": max_requests,
        "max_input_length": profile.max_length,
        "max_batch_tokens": pool.plan.way.batch_tokens,
        "max_batch_requests": None,
        "max_client_batch_size": catalog.settings.max_inputs,
        "auto_truncate": catalog.settings.auto_truncate,
        "tokenization_workers": pool.plan.workers,
        "version": version,
        "sha": None,
        "docker_label": None,
    }


def route(read: Read, *tasks: str) -> Endpoint:
    """text-embeddings-inference has one model. Here a body may name one of several."""

    def read_chosen(catalog: Catalog, pool: Pool, document: Document) -> Submission:
        add_parameters(document, take_object(document, "parameters"))  # where older clients put their fields
        drop_hub_options(document)
        return read(catalog, catalog.chosen(document.get("model"), pool, tasks), document)

    return Endpoint(first_of(*tasks), read_chosen, may_choose=True)


EMBED: Final = route(read_embed, "embed")
EMBED_SPARSE: Final = route(read_sparse, "sparse")
SIMILARITY: Final = route(read_similarity, "embed")
PREDICT: Final = route(_read_predict, "classify", "rerank")
RERANK: Final = route(read_rerank, "rerank")
# What it runs for a model of each task, where no route is named.
USUAL_ROUTES: Final = {
    "embed": route(read_embed_or_similarity, "embed"),
    "sparse": EMBED_SPARSE,
    "classify": PREDICT,
    "rerank": RERANK,
}
