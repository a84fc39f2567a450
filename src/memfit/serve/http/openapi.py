"""The OpenAPI document. Bodies' schemas are those that check them; the tests hold real answers to theirs."""

from types import GenericAlias
from typing import Any, Final, Literal

import msgspec

from memfit.serve.http import cohere, native, openai, tei, tei_tokens
from memfit.serve.http.bodies import Document
from memfit.serve.http.catalog import Catalog
from memfit.serve.http.connections import PROBES


def _record(name: str, **fields: Any) -> Any:
    """A field is a type, or a type and a default."""
    described: Any = [(key, *of) if isinstance(of, tuple) else (key, of) for key, of in fields.items()]
    return msgspec.defstruct(name, described)


def _list(item: Any) -> Any:
    return GenericAlias(list, item)


_LABEL: Final = _record("Label", label=str, score=float)
_RANKED: Final = _record("Ranked", index=int, score=float, text=(str, ""))
_RESULTS: Final = _record("Results", results=list[list[float | Document] | Document | float | None])
_EMBEDDING: Final = _record("Embedding", object=str, index=int, embedding=list[float] | str)
_USAGE: Final = _record("Usage", prompt_tokens=int, total_tokens=int)
_EMBEDDINGS: Final = _record("Embeddings", object=str, data=_list(_EMBEDDING), model=str, usage=_USAGE)
_ENTRY: Final = _record("Entry", index=int, value=float)
_TOKEN: Final = _record("Token", id=int, text=str, special=bool, start=int | None, stop=int | None)
_RELEVANT: Final = _record("Relevant", index=int, relevance_score=float, document=(Document, {}))
_RERANKED: Final = _record("Reranked", id=str, results=_list(_RELEVANT), meta=Document)
_HEALTH: Final = _record("Health", status=str)
_MODELS: Final = _record("Models", object=str, data=_list(_record("Model", id=str)))
_INFO: Final = _record("Info", model_id=str, model_type=Document, max_input_length=int)
_WORKER: Final = _record("Worker", pid=int, state=Literal["starting", "ready", "stopping"])
_POOL: Final = _record("Pool", device=str, planned_workers=int, queued=int, workers=_list(_WORKER))
_POOLS: Final = _record("Pools", budget_bytes=int, used_bytes=int, models=GenericAlias(dict, (str, _POOL)))
_ERROR: Final = _record("Error", error=_record("OpenAIError", message=str) | str, error_type=str)

# Each route's summary, its answer, and the body of a POST.
_ROUTES: Final[dict[str, tuple[Any, ...]]] = {
    "post /models/{name}/predict": ("What `predict` or `forecast` gives each row", _RESULTS, native.RowsBody),
    "post /embed": ("Embeddings from the first embedder", list[list[float]], tei.EmbedBody),
    "post /predict": ("Every label's score", _list(_LABEL | _list(_LABEL)), tei.ClassifyBody),
    "post /rerank": ("Texts in the order of the first reranker's scores", _list(_RANKED), tei.RerankBody),
    "post /v1/embeddings": ("Embeddings as OpenAI gives them", _EMBEDDINGS, openai.EmbeddingsBody),
    "post /embeddings": ("The same as /v1/embeddings", _EMBEDDINGS, openai.EmbeddingsBody),
    "post /embed_all": ("Each token's state, with no pooling", list[list[list[float]]], tei.InputsBody),
    "post /embed_sparse": ("Sparse vectors from the first such model", _list(_list(_ENTRY)), tei.InputsBody),
    "post /similarity": ("The cosine of each sentence and the source", list[float], tei.SimilarityBody),
    "post /tokenize": ("Each text's tokens", _list(_list(_TOKEN)), tei_tokens.TokenizeBody),
    "post /decode": ("The text of each list of ids", list[str], tei_tokens.DecodeBody),
    "post /v1/rerank": ("Documents in order, as Cohere gives them", _RERANKED, cohere.FirstRerankBody),
    "post /v2/rerank": ("The same, in Cohere's second version", _RERANKED, cohere.SecondRerankBody),
    "post /invocations": ("The first model's usual route, for SageMaker", Any, Document),
    "post /models/{name}": ("What huggingface_hub's InferenceClient sends for this model", Any, Document),
    "post /": ("What that client sends, for the first embedder or else the first model", Any, Document),
    "get /health": ("Whether requests can be sent", _HEALTH),
    "get /ping": ("The same, for SageMaker", _HEALTH),
    "get /info": ("The first embedder, classifier or reranker, and the limits", _INFO),
    "get /v1/models": ("The models, as OpenAI lists them", _MODELS),
    "get /pools": ("The budget, and each model's workers and queue", _POOLS),
    "get /metrics": ("Metrics for Prometheus", str),
    "get /openapi.json": ("This document", Document),
    "get /": ("The status page", str),
}
_NOT_JSON: Final = {"get /metrics": "text/plain", "get /": "text/html"}
_REFUSALS: Final = {
    "400": "The body is not JSON, or a text is empty",
    "401": "The API key is missing or wrong",
    "404": "No model has this name",
    "408": "The body did not arrive in time",
    "413": "The body or one of its rows is too large",
    "422": "The request is not valid",
    "424": "The model failed, or the server has none for this task",
    "429": "The queue is full; Retry-After says for how many seconds to wait",
}


def document(catalog: Catalog, version: str) -> Document:
    settings, paths = catalog.settings, dict[str, Document]()
    names = {name for pool in catalog.pools.values() for name in pool.profile.parameters}
    parameters = native.parameters_type(tuple(sorted(names)))
    kinds = [parameters, _ERROR, *(kind for _, *own in _ROUTES.values() for kind in own)]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    components["RowsBody"]["properties"]["parameters"] = schemas[0]

    def content(kind: Any, media: str = "application/json") -> Document:
        return {"content": {media: {"schema": schemas[kinds.index(kind)]}}}

    for route, (summary, answer, *body) in _ROUTES.items():
        method, path = route.split()
        media = _NOT_JSON.get(route, "application/json")
        responses = {"200": {"description": "The answer", **content(answer, media)}}
        operation = paths.setdefault(path, {})[method] = {"summary": summary, "responses": responses}
        if body:
            operation["requestBody"] = {"required": True, **content(*body)}
            responses |= {code: {"description": text, **content(_ERROR)} for code, text in _REFUSALS.items()}
        if "{name}" in path:
            operation["parameters"] = [
                {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
            ]
        if path in PROBES:
            operation["security"], responses["503"] = [], {"description": "Models are being preloaded"}
    limits = (
        f"A body may have {settings.max_body_bytes:,} bytes, nested {settings.max_nesting} deep, and "
        f"{settings.max_inputs:,} inputs of {settings.max_row_bytes:,} bytes each."
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "memfit", "version": version, "description": limits},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if settings.api_key else [],
    }
