"""The OpenAPI document. The tests hold real requests and answers to it."""

from typing import Any, Final

from memfit.forecast.request import MOST_LEVELS
from memfit.serve.config import ServeOptions
from memfit.serve.http.native import PARAMETERS

Schema = dict[str, Any]

_STRING, _NUMBER, _WHOLE, _SWITCH = ({"type": kind} for kind in ("string", "number", "integer", "boolean"))
_NULL: Final = {"type": "null"}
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


def _object(required: Schema, **others: Schema) -> Schema:
    optional = {name: _either(schema, _NULL) for name, schema in others.items()}
    return {"type": "object", "required": list(required), "properties": required | optional}


def _list(items: Schema, **limits: int) -> Schema:
    return {"type": "array", "items": items, **limits}


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _get(summary: str, content: Schema) -> Schema:
    return {"summary": summary, "responses": {"200": {"description": "The answer", "content": content}}}


def _post(summary: str, body: Schema, answer: Schema, named: bool = False) -> Schema:
    operation = _get(summary, _json(answer)) | {"requestBody": {"required": True, "content": _json(body)}}
    for status, text in _REFUSALS.items():
        operation["responses"][status] = {
            "description": text,
            "content": _json({"$ref": "#/components/schemas/Error"}),
        }
    if named:
        operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": _STRING}]
    return operation


def _predictions(settings: ServeOptions) -> dict[str, Schema]:
    most = {"maxItems": settings.max_inputs}
    texts = _either(_STRING, _list(_STRING, minItems=1, **most))
    shared: Schema = {
        "model": _STRING,
        "truncate": _SWITCH,
        "truncation_direction": {"enum": ["left", "right", "Left", "Right"]},
    }
    vector, labels = _list(_NUMBER), _list(_object({"label": _STRING, "score": _NUMBER}))
    span = {"text": _STRING, "start": _WHOLE, "end": _WHOLE, "score": _NUMBER}
    entities, fills = (
        _list(_object({"label": _STRING, **span})),
        _list(_object({"text": _STRING, "score": _NUMBER})),
    )
    forecast = _object({"forecast": vector, "quantiles": {"type": "object", "additionalProperties": vector}})
    result = _either(vector, labels, entities, fills, _object(span), forecast, _NUMBER, _NULL)
    row = _either(_STRING, {"type": "object"}, _list(_STRING), _list(_either(_NUMBER, _NULL)), _NULL)
    parameters = {
        key: {str: _STRING, bool: _SWITCH}.get(kind, _WHOLE)
        for one in PARAMETERS.values()
        for key, kind in one.items()
    } | {"labels": _list(_STRING, minItems=1), "quantiles": _list(_NUMBER, maxItems=MOST_LEVELS)}
    pair = _list(_STRING, minItems=1, maxItems=2)
    embedding = _object({"object": _STRING, "index": _WHOLE, "embedding": _either(vector, _STRING)})
    usage = _object({"prompt_tokens": _WHOLE, "total_tokens": _WHOLE})
    client = "What huggingface_hub's InferenceClient sends, for"
    return {
        "/models/{name}/predict": _post(
            "A result for each row, as `memfit predict` or `memfit forecast` gives",
            _object({"inputs": _list(row, **most)}, parameters=_object({}, **parameters)),
            _object({"results": _list(result)}),
            named=True,
        ),
        "/embed": _post(
            "Embeddings from the first embedder",
            _object({"inputs": texts}, normalize=_SWITCH, dimensions=_WHOLE, prompt_name=_STRING, **shared),
            _list(vector),
        ),
        "/predict": _post(
            "Every label's score from the first classifier, for a text, a pair or a batch of those",
            _object({"inputs": _either(_STRING, pair, _list(pair, **most))}, raw_scores=_SWITCH, **shared),
            _either(labels, _list(labels)),
        ),
        "/rerank": _post(
            "Texts in the order of the first reranker's scores",
            _object(
                {"query": _STRING, "texts": _list(_STRING, minItems=1, **most)},
                raw_scores=_SWITCH,
                return_text=_SWITCH,
                top_n=_WHOLE,
                **shared,
            ),
            _list(_object({"index": _WHOLE, "score": _NUMBER}, text=_STRING)),
        ),
        "/v1/embeddings": _post(
            "Embeddings of unit length, as OpenAI gives them",
            _object(
                {"input": texts},
                model=_STRING,
                dimensions=_WHOLE,
                encoding_format={"enum": ["float", "base64"]},
            ),
            _object({"object": _STRING, "data": _list(embedding), "model": _STRING, "usage": usage}),
        ),
        "/models/{name}": _post(f"{client} this model's task", {"type": "object"}, {}, named=True),
        "/": _post(f"{client} the first embedder, or else the first model", {"type": "object"}, {}),
    }


def _readings() -> dict[str, Schema]:
    worker = _object({"pid": _WHOLE, "state": {"enum": ["starting", "ready", "stopping"]}})
    pool = _object({"device": _STRING, "planned_workers": _WHOLE, "queued": _WHOLE, "workers": _list(worker)})
    pools = _object(
        {
            "budget_bytes": _WHOLE,
            "used_bytes": _WHOLE,
            "models": {"type": "object", "additionalProperties": pool},
        },
        device_budget_bytes=_WHOLE,
        device_used_bytes=_WHOLE,
    )
    info = _object({"model_id": _STRING, "model_type": {"type": "object"}, "max_input_length": _WHOLE})
    models = _object({"object": _STRING, "data": _list(_object({"id": _STRING}))})
    health = _get("Whether requests can be sent", _json(_object({"status": _STRING})))
    health["security"] = []
    health["responses"]["503"] = {"description": "Models are being preloaded"}
    return {
        "/health": health,
        "/info": _get("The first embedder, classifier or reranker, and the limits", _json(info)),
        "/v1/models": _get("The models, as OpenAI lists them", _json(models)),
        "/pools": _get("The budget, and each model's workers and queue", _json(pools)),
        "/metrics": _get("Metrics for Prometheus", {"text/plain": {"schema": _STRING}}),
        "/openapi.json": _get("This document", _json({"type": "object"})),
        "/": _get("The status page", {"text/html": {"schema": _STRING}}),
    }


def document(settings: ServeOptions, version: str) -> Schema:
    paths: dict[str, Schema] = {path: {"post": one} for path, one in _predictions(settings).items()}
    for path, one in _readings().items():
        paths.setdefault(path, {})["get"] = one
    limits = (
        f"A body may have {settings.max_body_bytes:,} bytes, nested {settings.max_nesting} deep, and "
        f"{settings.max_inputs:,} inputs of {settings.max_row_bytes:,} bytes each."
    )
    error = _object({"error": _either(_STRING, _object({"message": _STRING})), "error_type": _STRING})
    return {
        "openapi": "3.1.0",
        "info": {"title": "memfit", "version": version, "description": limits},
        "paths": paths,
        "components": {
            "schemas": {"Error": error},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if settings.api_key else [],
    }
