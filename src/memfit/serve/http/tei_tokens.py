"""The routes of text-embeddings-inference that deal in tokens. Workers answer them, since they have the
tokenizer.
"""

from collections.abc import Mapping
from typing import Final

from memfit.serve.http import tei
from memfit.serve.http.bodies import (
    TEXT_ROW,
    Body,
    Count,
    Document,
    ShortText,
    checked,
    encode_inputs,
    encode_rows,
    texts,
)
from memfit.serve.http.catalog import Catalog, Endpoint, Submission, as_list
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Failed, Refusal


class TokenizeBody(Body):
    inputs: str | list[str]
    model: str | None = None
    add_special_tokens: bool = True
    prompt_name: ShortText | None = None


class DecodeBody(Body):
    ids: list[Count | list[Count]]
    model: str | None = None
    skip_special_tokens: bool = True


def _with_tokenizer(catalog: Catalog) -> list[Pool]:
    return [pool for pool in catalog.pools.values() if pool.profile.has_tokenizer]


def _first(catalog: Catalog, _: Mapping[str, str]) -> Pool:
    if not (pools := _with_tokenizer(catalog)):
        raise Failed("this route needs a model with a tokenizer, and the server has none")
    return pools[0]


def _read_tokenize(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body = checked(document, TokenizeBody)
    pool = catalog.chosen_among(body.model, pool, _with_tokenizer(catalog))
    options: Document = {"gives": "tokens", "special": body.add_special_tokens}
    if body.prompt_name is not None:
        if "prompt_name" not in pool.profile.parameters:
            raise Refusal(f"{pool.name} has no prompts: leave prompt_name out")
        options["prompt_name"] = body.prompt_name
    rows = encode_rows(texts(body.inputs, "inputs"), TEXT_ROW, catalog.settings)
    return Submission(pool, rows, as_list, options)


def _read_decode(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body = checked(document, DecodeBody)
    pool = catalog.chosen_among(body.model, pool, _with_tokenizer(catalog))
    rows = encode_inputs(body.ids, "ids", catalog.settings)[0]
    return Submission(pool, rows, as_list, {"gives": "text", "special": not body.skip_special_tokens})


def _read_embed_all(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body = checked(document, tei.InputsBody)
    if not pool.profile.state_width:
        raise Failed(f"{pool.name} gives only its pooler's output: use /embed")
    rows, options = body.rows(catalog.settings, gives="states")
    return Submission(pool, rows, as_list, options)


TOKENIZE: Final = Endpoint(_first, _read_tokenize, may_choose=True)
DECODE: Final = Endpoint(_first, _read_decode, may_choose=True)
EMBED_ALL: Final = tei.route(_read_embed_all, "embed")
