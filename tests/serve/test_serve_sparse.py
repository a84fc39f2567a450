"""`/embed_sparse` against sentence-transformers' SparseEncoder."""

import numpy as np
import pytest
import torch
from sentence_transformers import SparseEncoder
from sentence_transformers.sparse_encoder import modules
from tokenizers import decoders

from support.command import MIB, smallest_budget
from support.server import Server, hold_to_schema

TEXTS = ["Marta left Lisbon on Monday.", "Où est ma carte?", "a"]


@pytest.fixture(scope="module")
def theirs(zoo):
    """It runs documents, and looks queries up."""
    first = modules.Transformer(str(zoo("modernbert", "fill-mask")), transformer_task="fill-mask")
    first.tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    weights = torch.rand(len(first.tokenizer), generator=torch.Generator().manual_seed(0))
    static = modules.SparseStaticEmbedding(first.tokenizer, weights)
    router = modules.Router.for_query_document([static], [first, modules.SpladePooling()])
    return SparseEncoder(modules=[router], device="cpu")


@pytest.fixture(scope="module")
def server(theirs, tmp_path_factory):
    theirs.save(str(folder := tmp_path_factory.mktemp("sparse")), create_model_card=False)
    with Server(f"m={folder}", "--max-workers", 1) as running:
        yield running


def assert_equal(found, wanted):
    whole = np.zeros(wanted.shape)
    for vector, entries in zip(whole, found, strict=True):
        indices = [entry["index"] for entry in entries]
        assert indices == sorted(set(indices)) and all(entry["value"] for entry in entries)
        vector[indices] = [entry["value"] for entry in entries]
    np.testing.assert_allclose(whole, wanted.to_dense(), atol=1e-4)


def test_every_route_gives_its_vectors(server, theirs):
    body, wanted = {"inputs": TEXTS}, theirs.encode_document(TEXTS)
    for path in ("/embed_sparse", "/invocations", "/", "/models/m"):
        assert_equal(server.ok(path, body), wanted)
    query = {"inputs": TEXTS, "prompt_name": "query"}
    assert_equal(found := server.ok("/embed_sparse", query), theirs.encode_query(TEXTS))
    hold_to_schema(server.ok("/openapi.json"), "/embed_sparse", query, found)
    null, *results = server.predict("m", [None, *TEXTS], top_k=7)
    entries = [
        [{"index": at, "value": value} for at, value in zip(*one.values(), strict=True)] for one in results
    ]
    assert_equal(entries, theirs.encode_document(TEXTS, max_active_dims=7))
    assert null is None and server.ok("/info")["model_type"] == {"embedding": {"pooling": "splade"}}
    assert server.ask("/embed", body).status == 424 and server.ok("/pools")["queued_bytes"] == 0


def test_token_ids_take_either_way_through_it(server, theirs):
    ids = [[token["id"] for token in text] for text in server.ok("/tokenize", {"inputs": TEXTS})]
    body = {"inputs": [ids[0], TEXTS[1], ids[2]]}
    assert_equal(server.ok("/embed_sparse", body), theirs.encode_document(TEXTS))
    assert_equal(server.ok("/embed_sparse", body | {"prompt_name": "query"}), theirs.encode_query(TEXTS))


@pytest.mark.slow
def test_the_smallest_budget_holds_under_vectors_that_are_not_sparse(zoo):
    model = zoo("bert", "fill-mask"), "--pooling", "splade"
    budget = smallest_budget(*model, verb="serve")
    with Server(*model, "--budget", budget, watch=True) as server:
        (vector,) = server.ok("/embed_sparse", {"inputs": " ".join(map(str, range(300)))})
        assert len(vector) > 25_000
        for inputs in (["a"] * 100, [[5]] * 300):
            assert server.ask("/embed_sparse", {"inputs": inputs}).status == 413
        assert len(server.ok("/embed_sparse", {"inputs": TEXTS})) == 3
        assert server.ok("/pools")["queued_bytes"] == 0 and "has grown" not in server.log
    assert server.peak_bytes <= int(budget.removesuffix("MiB")) * MIB
