"""In place of text-embeddings-inference and Cohere: against `tokenizers`, `transformers` and the clients."""

import json
import os
import shutil
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from tokenizers import Tokenizer

import memfit
from memfit.cli import command_parser
from memfit.serve.options import ServeOptions
from support.command import MEMFIT, MIB, smallest_budget
from support.server import Server, hold_to_schema

KEY, ORIGIN = "made-up", "https://app.example"
TEXTS = ["Marta left Lisbon on Monday.", " Où est ma  carte? 卡在哪里 🙂", "word " * 700, "a"]
FAMILIES = ("bert", "roberta", "xlm-roberta")


def embedder(source, folder, pooling, **own):
    shutil.copytree(source, folder)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "config_sentence_transformers.json").write_text(
        json.dumps({"prompts": {"query": "Où: "}} | own)
    )
    return folder


@pytest.fixture(scope="module")
def folders(zoo, tmp_path_factory):
    pooling = {"pooling_mode_cls_token": True, "include_prompt": False}
    first = embedder(zoo("bert", "embed"), tmp_path_factory.mktemp("tei") / "first", pooling)
    others = {family: zoo(family, "embed") for family in FAMILIES[1:]}
    return {"bert": first, **others, "rerank": zoo("bert", "rerank"), "classify": zoo("bert", "classify")}


@pytest.fixture(scope="module")
def server(folders):
    models = [f"{name}={folder}" for name, folder in folders.items()]
    flags = "--budget", "900MiB", "--api-key", KEY, "--cors-allow-origin", f"{ORIGIN}/", "--top-k", 2
    with Server(*models, *flags, "--max-workers", 1, key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def documented(server):
    document = server.ok("/openapi.json")

    def ask(path, body=None):
        answer = server.ok(path, body)
        hold_to_schema(document, path, body, answer)
        return answer

    return ask


def library(folder):
    tokenizer = Tokenizer.from_str(
        transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()
    )
    tokenizer.no_truncation()
    return tokenizer


def states(folder, inputs):
    """Of texts or of lists of ids."""
    tokenizer, model = (
        kind.from_pretrained(folder) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    every = [tokenizer(one, truncation=True).input_ids if isinstance(one, str) else one for one in inputs]
    with torch.no_grad():
        return [model(torch.tensor([ids])).last_hidden_state[0].numpy() for ids in every]


def unit(vectors):
    return np.array(vectors) / np.linalg.norm(vectors, axis=-1, keepdims=True)


def tokens(tokenizer, text, special):
    found, records = tokenizer.encode(text, add_special_tokens=special), []
    for number, token, added, (start, end) in zip(
        found.ids, found.tokens, found.special_tokens_mask, found.offsets, strict=True
    ):
        places = (None, None) if added else (len(text[:start].encode()), len(text[:end].encode()))
        record = {"id": number, "text": token if added else text[start:end], "special": bool(added)}
        records.append(record | dict(zip(("start", "stop"), places, strict=True)))
    return records


@pytest.mark.slow_but("bert", "roberta")
@pytest.mark.parametrize("family", FAMILIES)
def test_tokenize_and_decode_are_the_librarys(server, documented, folders, family):
    tokenizer, texts = library(folders[family]), [*TEXTS, " ", "é words, " * 900]
    for special in (True, False):
        found = server.ok("/tokenize", {"inputs": texts, "model": family, "add_special_tokens": special})
        assert found == [tokens(tokenizer, text, special) for text in texts]
        ids = [tokenizer.encode(text).ids for text in texts]
        spelled = documented("/decode", {"ids": ids[:4], "model": family, "skip_special_tokens": special})
        assert spelled == tokenizer.decode_batch(ids[:4], skip_special_tokens=special)
    assert server.ok("/decode", {"ids": ids[-1], "model": family}) == [tokenizer.decode(ids[-1])]


def test_tokenize_takes_a_prompt_and_any_text_model(documented, folders):
    tokenizer = library(folders["bert"])
    assert documented("/tokenize", {"inputs": "a", "prompt_name": "query"}) == [
        tokens(tokenizer, "Où: a", True)
    ]
    assert documented("/tokenize", {"inputs": "a", "model": "rerank"}) == [tokens(tokenizer, "a", True)]


def test_embed_all_gives_every_state_of_a_model_that_pools_one(server, documented, folders):
    expected = states(folders["bert"], TEXTS)
    bodies = [("/embed", {"inputs": TEXTS, "normalize": False}), ("/embed_all", {"inputs": TEXTS})] * 2
    answers = list(map(server.receive, [server.send(*one) for one in bodies]))
    for pooled, every in zip(answers[::2], answers[1::2], strict=True):
        np.testing.assert_allclose(pooled.json, [one[0] for one in expected], atol=2e-5)
        for found, wanted in zip(every.json, expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-5)
    (prompted,) = states(folders["bert"], ["Où: a"])
    np.testing.assert_allclose(
        documented("/embed_all", {"inputs": "a", "prompt_name": "query"})[0], prompted, atol=2e-5
    )
    # The prompt is left out of the pooling, so the first token after it is taken.
    found = server.ok("/embed", {"inputs": "a", "prompt_name": "query", "normalize": False})
    np.testing.assert_allclose(found[0], prompted[-2], atol=2e-5)
    assert server.ok("/pools")["queued_bytes"] == 0


def test_token_ids_are_taken_as_they_are(server, documented, folders):
    own = library(folders["roberta"]).encode(TEXTS[0]).ids
    inputs = [own, TEXTS[1], [7, 8, 9], [5] * 600]
    expected = states(folders["roberta"], [*inputs[:3], [5] * 512])
    vectors = unit([one.mean(axis=0) for one in expected])
    np.testing.assert_allclose(
        documented("/embed", {"inputs": inputs, "model": "roberta"}), vectors, atol=2e-5
    )
    np.testing.assert_allclose(
        server.ok("/embed_all", {"inputs": [7, 8, 9], "model": "roberta"})[0], expected[2], atol=2e-5
    )
    for base in ("", "/v1"):
        with openai.OpenAI(base_url=server.url + base, api_key=KEY, max_retries=0) as client:
            answer = client.embeddings.create(model="roberta", input=[own])
            np.testing.assert_allclose(answer.data[0].embedding, vectors[0], atol=2e-5)
            assert answer.usage.prompt_tokens == len(own)
            with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length"):
                client.embeddings.create(model="roberta", input=[7, 8, 9])
    as_text, as_ids = "left", library(folders["bert"]).encode("left").ids
    found = server.ok("/embed", {"inputs": [as_text, as_ids], "prompt_name": "query"})
    np.testing.assert_allclose(*found, atol=2e-5)


def test_similarity_and_sagemakers_routes(server, documented, folders):
    vectors = unit([one[0] for one in states(folders["bert"], TEXTS)])
    body = {"inputs": {"source_sentence": TEXTS[0], "sentences": TEXTS}, "parameters": {"truncate": True}}
    for path in ("/similarity", "/invocations"):
        np.testing.assert_allclose(documented(path, body), vectors @ vectors[0], atol=2e-5)
    np.testing.assert_allclose(server.ok("/invocations", {"inputs": TEXTS}), vectors, atol=2e-5)
    assert server.ask("/ping", None, {}).status == 200


@pytest.mark.filterwarnings("ignore:a text was cut")
def test_coheres_clients(server, documented, folders):
    def ranked(texts):
        with memfit.load(folders["rerank"], threads=1) as model:
            scores = list(model.predict(("Who left?", text) for text in texts))
        return [(at, pytest.approx(scores[at], abs=2e-5)) for at in np.argsort(scores)[::-1]]

    def pairs(answer):
        return [(one.index, one.relevance_score) for one in answer.results]

    asked, expected = {"model": "rerank-v3.5", "query": "Who left?"}, ranked(TEXTS)
    with cohere.ClientV2(KEY, base_url=server.url) as client:
        assert (
            pairs(client.rerank(**asked, documents=TEXTS, top_n=3, max_tokens_per_doc=4000)) == expected[:3]
        )
        count = len(library(folders["rerank"]).encode("word word", add_special_tokens=False))
        cut = client.rerank(**asked, documents=TEXTS[2:], max_tokens_per_doc=count)
        assert pairs(cut) == ranked(["word word", "a"])
    with cohere.Client(KEY, base_url=server.url) as client:
        answer = client.rerank(**asked, documents=TEXTS, return_documents=True)
        assert [one.document.text for one in answer.results] == [TEXTS[at] for at, _ in expected]
        records = [{"title": "Lisbon", "text": text, "id": str(at)} for at, text in enumerate(TEXTS)]
        answer = client.rerank(
            **asked, documents=records, rank_fields=["title", "text"], return_documents=True
        )
        assert pairs(answer) == ranked([f"Lisbon\n{text}" for text in TEXTS])
        assert [one.document.dict() for one in answer.results] == [
            records[one.index] for one in answer.results
        ]
        with pytest.raises(cohere.UnprocessableEntityError) as refused:
            client.rerank(**asked, documents=TEXTS, max_chunks_per_doc=10)
        assert "input 3 is longer than 512" in refused.value.body.message
    with cohere.ClientV2("wrong", base_url=server.url) as client, pytest.raises(cohere.UnauthorizedError):
        client.rerank(**asked, documents=TEXTS)
    for path in ("/v1/rerank", "/v2/rerank"):
        documented(path, asked | {"documents": TEXTS})


def test_a_flag_is_for_the_models_that_take_it(server, folders):
    assert len(server.predict("classify", ["a"])[0]) == 2
    assert isinstance(server.predict("rerank", [["a", "b"]])[0], float)
    with pytest.raises(memfit.InputError, match="--stride does not apply to any of the models"):
        memfit.serve({"a": folders["roberta"], "b": folders["rerank"]}, stride=4, dry_run=True)


def test_only_the_named_origin_may_call(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example", None)):
        before = server.ask("/embed", None, asking | {"Origin": origin}, method="OPTIONS")
        keyless = server.ask("/embed", {"inputs": "a"}, {"Origin": origin})
        assert (before.status, keyless.status) == (200 if allowed else 400, 401)
        assert [one.headers["access-control-allow-origin"] for one in (before, keyless)] == [allowed] * 2


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/embed", {"inputs": [[5], []]}, 400, "inputs[1] is empty"),
        ("/embed", {"inputs": "a", "dimensions": 2, "parameters": {"dimensions": 3}}, 422, "give one"),
        ("/embed", {"inputs": [-1]}, 422, ">= 0"),
        ("/embed", {"inputs": [[5], [999_999]]}, 422, "input 2 has the id 999999"),
        ("/embed", {"inputs": [5] * 513, "truncate": False}, 422, "longer than 512"),
        ("/embed_all", {"inputs": TEXTS, "truncate": False}, 422, "input 3 is longer than 512"),
        ("/embed_all", {"inputs": "a", "normalize": True}, 422, "`normalize`"),
        ("/embed_all", {"inputs": ["word " * 400] * 1000}, 413, "send fewer inputs"),
        ("/decode", {"ids": []}, 400, "ids is empty"),
        ("/decode", {"ids": [999_999]}, 422, "does not have"),
        ("/tokenize", {"inputs": [[5]]}, 422, "Expected `str`"),
        ("/tokenize", {"inputs": "a", "prompt_name": "other"}, 422, "it has query"),
        ("/tokenize", {"inputs": "a", "prompt_name": "query", "model": "rerank"}, 422, "has no prompts"),
        ("/similarity", {"inputs": {"source_sentence": "a", "sentences": []}}, 400, "sentences is empty"),
        ("/similarity", {"inputs": "a"}, 422, "inputs must be an object"),
        ("/v1/rerank", {"query": "a", "documents": [{"body": "b"}]}, 422, "no text under 'text'"),
        (
            "/v1/rerank",
            {"query": "a", "documents": [{"text": "b", "id": 10**30}], "return_documents": True},
            422,
            "cannot be given back",
        ),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "model": "bert"}, 404, "choose from rerank"),
        ("/v2/rerank", {"query": "a", "documents": []}, 400, "documents is empty"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "relevant_spans": {}}, 422, "`relevant_spans`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_clear_answer(server, path, body, status, words):
    answer = server.ask(path, body)
    assert answer.status == status and words in answer.json["error"]
    assert server.ok("/pools")["queued_bytes"] == 0


def test_the_servers_own_process_holds_no_numpy_and_no_tokenizer(server):
    server.ok("/tokenize", {"inputs": "a"})
    mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "/numpy/" not in mapped and "/tokenizers/" not in mapped and "/msgspec/" in mapped


def parsed(line):
    return ServeOptions.parse(vars(command_parser("serve").parse_args(line.split())))


def test_its_variables_count_only_if_the_model_is_named_its_way(monkeypatch):
    variables = {"PORT": "80", "HOSTNAME": "3f2a9c", "POOLING": "last-token", "MAX_CLIENT_BATCH_SIZE": "8"}
    for name, value in (variables | {"MODEL_ID": "owner/m", "AUTO_TRUNCATE": "false"}).items():
        monkeypatch.setenv(name, value)
    ours = parsed("owner/other")
    assert (ours.host, ours.port, ours.pooling, ours.cors_allow_origin) == ("127.0.0.1", 8080, None, None)
    theirs = parsed("--json-output --hf-token secret")
    assert (theirs.host, theirs.port, theirs.max_inputs, theirs.auto_truncate) == ("0.0.0.0", 80, 8, False)
    assert theirs.models["owner/m"].pooling == "last" and "secret" not in repr(theirs)
    assert theirs.hub_variables == (("HF_TOKEN", "secret"),) and "--json-output has no" in theirs.notes[0]
    flagged = parsed("-p 1 --host localhost --auto-truncate --served-model-name x --pooling splade")
    assert (flagged.port, flagged.host, flagged.auto_truncate) == (1, "localhost", True)
    assert flagged.models["x"].task == "sparse"
    monkeypatch.setenv("PORT", "tcp://10.0.0.1:80")
    with pytest.raises(memfit.InputError, match="PORT must be a whole number"):
        parsed("")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--model-id o/m --dense-path 2_Dense_256", "would change the vectors"),
        ("--model-id o/m --dtype float16", "float16 is not available"),
        ("--model-id o/m --default-prompt a --prompt b", "another name for --prompt"),
        ("o/m --max-batch-tokens 512", "go with --model-id"),
        ("o/m --cors-allow-origin app.example", "takes origins"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_refused(line, words):
    with pytest.raises(memfit.InputError, match=words):
        parsed(line)


def as_tei(folder, *flags):
    command = *MEMFIT, "serve", "--model-id", folder, "--hostname", "127.0.0.1", "-p", "0"
    return Server(*flags, command=list(map(str, command)), env=os.environ | {"REVISION": "main"})


def test_its_command_line_gives_its_vectors(zoo, tmp_path):
    """It takes a bare BERT's first token, no prompt unless it is told to, and no tokenizer's settings."""
    folder = shutil.copytree(zoo("bert", "fill-mask"), tmp_path / "bare")
    ids = library(folder).encode(long := TEXTS[0] + TEXTS[2]).ids
    vectors = unit([one[0] for one in states(folder, [TEXTS[0], [*ids[:63], ids[-1]]])])
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"model_max_length": 16, "truncation_side": "left"}))
    own = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(own))
    flags = "--max-batch-tokens 64 --auto-truncate false --served-model-name e --max-concurrent-requests 9"
    with as_tei(folder, *flags.split(), "--tokenization-workers", 2) as server:
        info = server.ok("/info")
        assert (info["max_input_length"], info["max_concurrent_requests"], info["auto_truncate"]) == (
            64,
            9,
            False,
        )
        found = InferenceClient(server.url, token=KEY).feature_extraction(TEXTS[0])
        np.testing.assert_allclose(found, vectors[:1], atol=2e-5)
        assert server.ask("/embed", {"inputs": TEXTS[2]}).status == 422
        found = server.ok("/embed", {"inputs": long, "truncate": True})
        np.testing.assert_allclose(found, vectors[1:], atol=2e-5)
        refused = server.ask("/v1/embeddings", {"input": TEXTS[2]}).json
        assert refused["code"] == 422 and refused["message"] == refused["error"]["message"]
        assert "access-control-allow-origin" not in server.ask("/info", None, {"Origin": ORIGIN}).headers
        assert "--tokenization-workers has no effect" in server.log


@pytest.mark.slow
def test_its_classifier_answers_at_the_root(zoo):
    """With a softmax, whatever its problem_type; and --pooling is passed over."""
    folder = zoo("bert", "classify", problem_type="multi_label_classification")
    theirs = transformers.pipeline(
        "text-classification", str(folder), top_k=None, function_to_apply="softmax"
    )
    with as_tei(folder, "--pooling", "cls") as server:
        expected = server.ok("/predict", {"inputs": "a"})
        assert expected == [pytest.approx(one, abs=2e-5) for one in theirs(["a"])[0]]
        assert server.ok("/", {"inputs": "a"}) == server.ok("/invocations", {"inputs": "a"}) == expected
        assert list(map(dict, InferenceClient(server.url, token=KEY).text_classification("a"))) == expected


@pytest.mark.slow
def test_the_smallest_budget_holds_under_the_largest_answers(zoo):
    model = zoo("bert", "embed", hidden=256)
    budget = smallest_budget(model, verb="serve")
    asked = [
        ("/embed_all", {"inputs": ["word " * 600] * 5}, 200),
        ("/embed_all", {"inputs": ["!" * 510] * 12}, 413),  # four times the tokens that were guessed
        ("/tokenize", {"inputs": "!" * 120_000}, 200),
        ("/tokenize", {"inputs": ["!" * 250_000] * 2}, 413),
        ("/decode", {"ids": [500] * 32_000}, 200),
        ("/embed", {"inputs": [[500] * 512] * 62}, 200),
    ]
    with Server(model, "--budget", budget, watch=True) as server:
        assert [server.ask(path, body).status for path, body, _ in asked] == [status for *_, status in asked]
        racing = map(server.receive, [server.send(path, body) for path, body, _ in asked * 2])
        assert {answer.status for answer in racing} <= {200, 413, 429}
        assert server.ok("/pools")["queued_bytes"] == 0 and "has grown" not in server.log
    assert server.peak_bytes <= int(budget.removesuffix("MiB")) * MIB
