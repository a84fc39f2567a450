"""Programs written for sentence-transformers and LangChain, run on those libraries and on a `Predictor`."""

import asyncio
import inspect
import json
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import InMemoryVectorStore
from sentence_transformers import CrossEncoder, SentenceTransformer, util
from sentence_transformers.sentence_transformer import modules

import memfit
from support import texts

TEXTS = [texts.prose(seed, 3 + 2 * seed) for seed in range(9)]
PROMPTS = {"query": "query: ", "document": "passage: ", "topic": "Name the topic of this: "}
pytestmark = pytest.mark.filterwarnings("ignore:a text was cut")


def both(zoo, folder, *after, encoder=(), **settings):
    first = modules.Transformer(str(zoo("modernbert")), **dict(encoder))
    theirs = SentenceTransformer(modules=[first, *after], device="cpu", **settings)
    theirs.save(str(folder), create_model_card=False)
    return memfit.load(folder), SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def models(zoo, tmp_path_factory):
    pooling, lengths = modules.Pooling(32, include_prompt=False), {"query_length": 14}
    folder = tmp_path_factory.mktemp("embedder")
    return both(zoo, folder, pooling, encoder=lengths, prompts=PROMPTS, default_prompt_name="topic")


def assert_alike(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, list):
        got, wanted = torch.stack(got), torch.stack(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    steps = np.asarray(wanted).dtype.kind in "iu"  # a value at the edge of a level may fall on either side
    difference = np.abs(np.asarray(got, float) - np.asarray(wanted, float))
    assert difference.max() <= 1 and difference.mean() < 0.1 if steps else difference.max() < 1e-4


@pytest.mark.parametrize("method", ["encode", "encode_query", "encode_document"])
def test_each_keyword_gives_what_sentence_transformers_gives(models, method):
    for options in [
        {},
        {"prompt": "Say: "},
        {"prompt": ""},
        {"prompt_name": "query"},
        {"normalize_embeddings": True, "batch_size": 2, "show_progress_bar": False, "device": "cpu"},
        {"truncate_dim": 8, "normalize_embeddings": True},
        {"truncate_dim": 99},
        {"convert_to_tensor": True},
        {"convert_to_numpy": False},
        *({"precision": precision} for precision in ("int8", "uint8", "binary", "ubinary")),
    ]:
        assert_alike(*(getattr(model, method)(TEXTS, **options) for model in models))
    assert_alike(*(getattr(model, method)(inputs=TEXTS[3]) for model in models))


def test_no_keyword_is_passed_over(models, zoo):
    """Each one that the library has is tried above, known to change no result, or refused."""
    followed = {
        "self",
        "inputs",
        "prompt",
        "prompt_name",
        "precision",
        "truncate_dim",
        "normalize_embeddings",
    }
    followed |= {"convert_to_numpy", "convert_to_tensor", "query", "documents", "top_k", "return_documents"}
    harmless = {"batch_size", "show_progress_bar", "chunk_size"}
    ours, ranker = models[0], memfit.load(zoo("modernbert", "rerank"))
    for name in {*inspect.signature(SentenceTransformer.encode).parameters} - followed - harmless:
        with pytest.raises(memfit.InputError, match=name):
            ours.encode(TEXTS, **{name: "other"})
    others = {*inspect.signature(CrossEncoder.rank).parameters} - followed - harmless - {"activation_fn"}
    for name in {*others, "prompt", "prompt_name"}:
        with pytest.raises(memfit.InputError, match=name):
            ranker.rank("query", TEXTS, **{name: "other"})
    for name in ("truncate_dim", "default_prompt_name", "similarity_fn_name"):
        with pytest.raises(AttributeError, match=name):
            setattr(ours, name, 8)


def test_texts_come_in_any_container(models):
    ours, theirs = models
    for rows in (tuple(TEXTS), np.array(TEXTS), pd.Series(TEXTS, index=range(9, 0, -1)), iter(TEXTS)):
        assert_alike(ours.encode(rows), theirs.encode(TEXTS))
    assert ours.encode([]).shape == (0, 32)


def test_mistakes_are_named(models, zoo):
    ours, tagger = models[0], memfit.load(zoo("modernbert", "ner"))
    for call, message in [
        (lambda: ours.encode(["a", None]), "row 2, is null"),
        (lambda: ours.encode("a", prompt_name="code"), "it has query, document, topic"),
        (lambda: ours.encode("a", prompt="a", prompt_name="query"), "prompt and prompt_name both"),
        (lambda: ours.encode("a", prompt=3), "prompt takes text"),
        (lambda: ours.encode("a", precision="int8"), "give several"),
        (lambda: ours.encode("a", truncate_dim=0), "truncate_dim takes"),
        (lambda: ours.rank("a", TEXTS), "rank is for the task rerank"),
        (lambda: ours.predict(TEXTS, horizon=3), "horizon does not apply"),
        (lambda: tagger.encode("a"), "this Predictor's is ner"),
        (lambda: tagger.predict(TEXTS, prompt="a"), "prompt does not apply"),
        (lambda: memfit.load(zoo("modernbert"), prompts=["a"]), "prompts takes names"),
    ]:
        with pytest.raises(memfit.InputError, match=message):
            call()
    assert tagger.dimension is None


@pytest.mark.parametrize("measure", ["cosine", "dot", "euclidean", "manhattan"])
def test_a_cut_unit_vector_and_its_similarity(zoo, tmp_path, measure, monkeypatch):
    steps, prompts = (modules.Pooling(32), modules.Normalize()), {"passage": "text: "}
    pair = both(zoo, tmp_path, *steps, truncate_dim=8, similarity_fn_name=measure, prompts=prompts)
    assert_alike(*(model.encode_document(TEXTS) for model in pair))
    assert pair[0].dimension == pair[0].get_sentence_embedding_dimension() == 8
    vectors = pair[0].encode(TEXTS)
    assert_alike(*(model.similarity(vectors[0], torch.tensor(vectors[1:])) for model in pair))
    assert_alike(*(model.similarity_pairwise(vectors[:4], vectors[5:]) for model in pair))
    monkeypatch.delitem(sys.modules, "torch")
    assert type(pair[0].similarity(vectors, vectors)) is np.ndarray


def test_calls_with_other_prompts_do_not_meet(models):
    ours, theirs = models
    rows, prompts = TEXTS * 30, ["", "One: ", "A much longer prompt than that: "]
    wanted = {prompt: np.tile(theirs.encode(TEXTS, prompt=prompt), (30, 1)) for prompt in prompts}
    in_turns = zip(*(ours.predict(rows, prompt=prompt) for prompt in prompts), strict=True)
    with ThreadPoolExecutor(3) as pool:
        at_once = pool.map(lambda prompt: ours.encode(rows, prompt=prompt), prompts)
        for prompt, *found in zip(prompts, np.array(list(in_turns)).swapaxes(0, 1), at_once, strict=True):
            for vectors in found:
                assert_alike(vectors, wanted[prompt])


def test_prompts_and_a_length_that_the_program_sets(zoo):
    folder = str(zoo("modernbert"))
    pair = (
        memfit.load(folder, prompts={"query": "q: "}),
        SentenceTransformer(folder, prompts={"query": "q: "}),
    )
    for model in pair:
        model.max_seq_length, model.prompts["document"] = 12, "d: "
    with pytest.raises(memfit.InputError, match="out of range"):
        pair[0].max_seq_length = 10**6
    for ours in (pair[0], pickle.loads(pickle.dumps(pair[0]))):
        assert_alike(ours.encode_query(TEXTS), pair[1].encode_query(TEXTS))
        with pytest.warns(UserWarning, match="12 tokens") as caught:
            ours.counts["truncated"] = 0
            assert_alike(ours.encode_document(TEXTS), pair[1].encode_document(TEXTS))
        assert (ours.max_length, caught[0].filename) == (12, __file__)
    loaded = memfit.load(folder, prompt="p: ", max_length=12)
    assert_alike(loaded.encode_query(TEXTS), pair[1].encode(TEXTS, prompt="p: "))


def assert_same_hits(got, wanted):
    assert [hit | {"score": 0} for hit in got] == [hit | {"score": 0} for hit in wanted]
    assert [hit["score"] for hit in got] == pytest.approx([hit["score"] for hit in wanted], abs=1e-4)


@pytest.mark.parametrize("saved", [None, "config", "Identity", "Tanh"])
def test_rank_follows_the_saved_activation(zoo, tmp_path, saved):
    folder = shutil.copytree(zoo("modernbert", "rerank"), tmp_path / "model")
    if saved == "config":
        named = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | named)
        )
    elif saved:
        model, folder = (
            CrossEncoder(str(folder), activation_fn=getattr(torch.nn, saved)()),
            tmp_path / "saved",
        )
        model.save(str(folder), create_model_card=False)
    pair = memfit.load(folder), CrossEncoder(str(folder), device="cpu")
    for options in ({}, {"top_k": 3, "return_documents": True}, {"activation_fn": torch.nn.Softplus()}):
        assert_same_hits(*(model.rank("the ferry", TEXTS, **options) for model in pair))
    assert pair[0].rank("the ferry", []) == []


def test_predict_takes_the_keywords_that_a_cross_encoder_is_usually_given(zoo):
    folder, pairs = zoo("modernbert", "rerank"), [("the ferry", text) for text in TEXTS]
    options = {"batch_size": 2, "show_progress_bar": False}
    expected = CrossEncoder(str(folder), device="cpu").predict(pairs, **options)
    np.testing.assert_allclose(list(memfit.load(folder).predict(pairs, **options)), expected, atol=1e-4)


def search(embedder, ranker):
    """As sentence-transformers' users write it."""
    corpus = embedder.encode_document(TEXTS, convert_to_tensor=True, show_progress_bar=False)
    query = embedder.encode_query("Who left Lisbon?", convert_to_tensor=True)
    scores, places = torch.topk(embedder.similarity(query, corpus)[0], k=5)
    hits = [{"corpus_id": int(at), "score": float(score)} for score, at in zip(scores, places, strict=True)]
    hits += util.semantic_search(query, corpus, top_k=5)[0]
    return hits + ranker.rank("Who left Lisbon?", [TEXTS[at] for at in places], top_k=3)


def test_a_search_script(models, zoo):
    ranker = str(zoo("modernbert", "rerank"))
    assert_same_hits(search(models[0], memfit.load(ranker)), search(models[1], CrossEncoder(ranker)))


@pytest.mark.slow
def test_a_search_script_on_published_models():
    embedder, ranker = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    wanted = search(SentenceTransformer(embedder), CrossEncoder(ranker))
    assert_same_hits(search(memfit.load(embedder), memfit.load(ranker)), wanted)


def test_langchains_vector_store(models):
    ours, theirs = models
    store = InMemoryVectorStore.from_texts(TEXTS[:5], ours)
    asyncio.run(store.aadd_texts(TEXTS[5:]))
    scores = theirs.similarity(theirs.encode_query("the ferry"), theirs.encode_document(TEXTS))[0]
    wanted = sorted(zip(scores.tolist(), TEXTS, strict=True), reverse=True)[:4]
    searches = store.similarity_search_with_score, store.asimilarity_search_with_score
    for found in (searches[0]("the ferry"), asyncio.run(searches[1]("the ferry"))):
        assert [document.page_content for document, _ in found] == [text for _, text in wanted]
        assert [score for _, score in found] == pytest.approx([score for score, _ in wanted], abs=1e-4)
    assert isinstance(ours, Embeddings)
    assert type(ours.embed_query("a")[0]) is float
