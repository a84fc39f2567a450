"""Every route of one server, against `predict`, `transformers` and the real clients."""

import base64
import html
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

import memfit
from memfit.serve.options import ServeOptions
from support.server import Server, config, hold_to_schema

PROBES = ("/health", "/ping")
KEY = "open-sesame"
TASKS = ("embed", "classify", "ner", "qa", "rerank")
MARKUP = 'x<img src onerror>"&amp;<b>'
TEXTS = ["Marta left Lisbon on Monday.", "Où est ma carte? 卡在哪里 🙂", "word " * 700, "a"]
ROWS = {
    "embed": [*TEXTS, None, "", {"text": "in an object"}],
    "classify": TEXTS,
    "ner": [*TEXTS, ["Marta", "left", "Lisbon"], {"tokens": ["One"]}, ""],
    "qa": [{"question": "Who left?", "context": text} for text in TEXTS],
    "rerank": [["Who left?", text] for text in TEXTS],
}


@pytest.fixture(scope="module")
def folders(zoo, tmp_path_factory):
    found = {task: zoo("bert", task) for task in TASKS}
    found["embed"] = shutil.copytree(found["embed"], tmp_path_factory.mktemp("served") / "embedder")
    (found["embed"] / "config_sentence_transformers.json").write_text('{"prompts": {"query": "query: "}}')
    return found


@pytest.fixture(scope="module")
def server(folders):
    models = [f"{task}={folder}" for task, folder in folders.items()]
    environment = os.environ | {"MEMFIT_API_KEY": KEY}
    with Server(
        *models, f"{MARKUP}={folders['ner']}", "--budget", "900MiB", key=KEY, env=environment
    ) as running:
        yield running


@pytest.fixture(scope="module")
def documented(server):
    """Makes a request, and holds it and its answer to the OpenAPI document."""
    document = server.ok("/openapi.json")

    def ask(path, body=None, name=""):
        answer = server.ok(path.format(name=name), body)
        hold_to_schema(document, path, body, answer)
        return answer

    return ask


def predicted(folder, rows, **options):
    with memfit.load(folder, threads=1, **options) as model:
        return [one.tolist() if isinstance(one, np.ndarray) else one for one in model.predict(rows)]


def close(value):
    if isinstance(value, dict):
        return {key: close(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(close, value))
    return pytest.approx(value, abs=2e-5) if isinstance(value, float) else value


def unit(vectors):
    return np.array(vectors) / np.linalg.norm(vectors, axis=-1, keepdims=True)


def logits(folder, *texts, **options):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**tokenizer(*texts, truncation=True, return_tensors="pt")).logits[0].tolist()


@pytest.mark.parametrize("task", TASKS)
def test_answers_equal_predicts(documented, folders, task):
    answer = documented("/models/{name}/predict", {"inputs": ROWS[task]}, task)
    assert answer == {"results": close(predicted(folders[task], ROWS[task]))}


def test_requests_that_share_a_batch_keep_their_own_parameters(server, folders):
    cases = [
        ("embed", {}),
        ("embed", {"dimensions": 5, "prompt": "passage: "}),
        ("embed", {"prompt_name": "query", "max_length": 16}),
        ("classify", {"top_k": 2}),
        ("classify", {}),
        ("ner", {"max_length": 64, "stride": 4}),
        ("qa", {"max_length": 100}),
        ("qa", {"allow_no_answer": True}),
        ("classify", {"raw_scores": True}),
        ("rerank", {"raw_scores": True}),
    ]
    expected = [close(predicted(folders[task], ROWS[task], **options)) for task, options in cases]
    with ThreadPoolExecutor(21) as clients:
        found = clients.map(lambda case: server.predict(case[0], ROWS[case[0]], **case[1]), cases * 3)
        assert list(found) == expected * 3


def test_a_request_of_many_batches_keeps_its_order(server, folders):
    texts = [f"text number {number} " * (1 + number % 40) for number in range(700)]
    np.testing.assert_allclose(server.predict("embed", texts), predicted(folders["embed"], texts), atol=2e-5)
    assert server.predict("embed", []) == []


def test_lone_surrogates_and_nuls_are_replaced(server, folders):
    found = server.ok("/models/embed/predict", b'\xef\xbb\xbf{"inputs": ["a \\ud800 b \\u0000"]}')["results"]
    assert found == close(predicted(folders["embed"], ["a \ufffd b \ufffd"]))


def test_embed_is_text_embeddings_inferences(documented, folders):
    plain = predicted(folders["embed"], TEXTS)
    assert documented("/embed", {"inputs": TEXTS}) == close(unit(plain).tolist())
    assert documented("/embed", {"inputs": TEXTS[0], "normalize": False}) == close(plain[:1])
    prompted = predicted(folders["embed"], TEXTS, prompt="query: ", dimensions=7)
    found = documented("/embed", {"inputs": TEXTS, "prompt_name": "query", "dimensions": 7})
    assert found == close(unit(prompted).tolist())


def test_predict_takes_a_text_a_pair_or_a_batch(documented, folders):
    labels, long = ["billing", "delivery", "other"], "first " * 400 + "second " * 400

    def ranked(*texts, **options):
        scores = zip(labels, logits(folders["classify"], *texts, **options), strict=True)
        return close(
            [{"label": label, "score": score} for label, score in sorted(scores, key=lambda x: -x[1])]
        )

    def ask(inputs, **more):
        return documented("/predict", {"inputs": inputs, "raw_scores": True, **more})

    assert ask(TEXTS[0]) == ranked(TEXTS[0])
    assert ask(TEXTS[:2]) == ranked(*TEXTS[:2])
    assert ask([TEXTS[:1], TEXTS[:2]]) == [ranked(TEXTS[0]), ranked(*TEXTS[:2])]
    assert ask(long, truncation_direction="Left") == ranked(long, truncation_side="left") != ask(long)
    assert ask(TEXTS[0], raw_scores=False) == close(predicted(folders["classify"], TEXTS[:1], top_k=3)[0])


def test_rerank_orders_the_texts(documented, folders):
    scores = predicted(folders["rerank"], ROWS["rerank"])
    expected = [
        {"index": at, "score": scores[at], "text": TEXTS[at]} for at in np.argsort(scores)[::-1].tolist()
    ]
    assert documented("/rerank", {"query": "Who left?", "texts": TEXTS, "return_text": True}) == close(
        expected
    )
    raw = documented("/rerank", {"query": "Who left?", "texts": TEXTS[:1], "raw_scores": True})
    assert raw == close([{"index": 0, "score": logits(folders["rerank"], "Who left?", TEXTS[0])[0]}])


def test_rerank_keeps_top_n_and_scores_an_empty_text(documented, folders):
    texts = ["Marta left", "", "Nobody knows"]
    # In a batch: alone, transformers takes an empty second text for none.
    scores = [logits(folders["rerank"], ["Who left?"], [text])[0] for text in texts]
    expected = [{"index": at, "score": scores[at]} for at in np.argsort(scores)[::-1].tolist()]
    body = {"query": "Who left?", "texts": texts, "raw_scores": True}
    for top_n in (None, 2, 9):
        assert documented("/rerank", body | {"top_n": top_n}) == close(expected[:top_n])
    pair = documented("/predict", {"inputs": ["Who left?", ""], "raw_scores": True, "model": "rerank"})
    assert pair == close([{"label": "relevance", "score": scores[1]}])


def test_simple_aggregation_is_the_pipelines(server, folders):
    import transformers

    text = "Oyelaran photographed unremarkable saplings in Funchal."
    tag = transformers.pipeline("token-classification", model=str(folders["ner"]))
    found = {}
    for strategy in ("simple", "first"):
        ours = server.ok("/models/ner", {"inputs": text, "parameters": {"aggregation_strategy": strategy}})
        found[strategy] = [[one[key] for key in ("entity_group", "start", "end", "score")] for one in ours]
        assert found[strategy] == [
            [one["entity_group"], one["start"], one["end"], pytest.approx(one["score"], abs=1e-4)]
            for one in tag(text, aggregation_strategy=strategy)
        ]
    assert found["simple"] != found["first"]


def test_no_answer_is_null_or_the_hubs_empty_one(server):
    assert server.predict("qa", [["Who left?", ""]], allow_no_answer=True) == [None]
    body = {"inputs": {"question": "Who?", "context": ""}, "parameters": {"handle_impossible_answer": True}}
    assert server.ok("/models/qa", body) == {"answer": "", "start": 0, "end": 0, "score": 1.0}


def test_fields_that_ask_for_nothing_are_taken(server):
    plain = {"inputs": "a", "options": {"wait_for_model": True}, "parameters": {}, "unheard_of": None}
    expected = close(server.ok("/embed", {"inputs": "a"}))
    assert server.ok("/embed", plain | {"model": "any", "encoding_format": "float"}) == expected
    assert server.ok("/models/embed", plain) == expected
    assert server.ok("/v1/embeddings", {"input": "a", "user": "me"})["data"][0]["embedding"] == expected[0]
    assert len(server.ok("/embed", {"inputs": "a", "parameters": {"dimensions": 3}})[0]) == 3


def test_text_embeddings_inferences_key_is_required(monkeypatch, tmp_path):
    def key(**flags):
        return ServeOptions.parse({"models": ["m"], "config": None} | flags).api_key

    monkeypatch.delenv("MEMFIT_API_KEY", raising=False)
    monkeypatch.setenv("API_KEY", "theirs")
    assert key(host="0.0.0.0") == key() == "theirs"
    assert key(config=config(tmp_path, api_key="filed")[1]) == "filed"
    monkeypatch.setenv("MEMFIT_API_KEY", "ours")
    assert (key(), key(api_key="flag")) == ("ours", "flag")


def test_the_openai_client(server, documented, folders):
    import transformers

    expected = unit(predicted(folders["embed"], TEXTS))
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        for options in ({}, {"encoding_format": "float"}):  # the client's own default is base64
            answer = client.embeddings.create(model="text-embedding-3-small", input=TEXTS, **options)
            np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=2e-5)
        ids = transformers.AutoTokenizer.from_pretrained(folders["embed"])(TEXTS, truncation=True).input_ids
        assert (answer.model, answer.usage.prompt_tokens) == ("embed", sum(map(len, ids)))
        assert len(client.embeddings.create(model="embed", input="one", dimensions=4).data[0].embedding) == 4
        assert [model.id for model in client.models.list()] == [*TASKS, MARKUP]
        for ids in ([1, 2], [[5] * 500] * 200):
            with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
                client.embeddings.create(model="embed", input=ids)
        with pytest.raises(openai.AuthenticationError) as refused:
            client.with_options(api_key="wrong").models.list()
        assert refused.value.code == "invalid_api_key"
    packed = documented("/v1/embeddings", {"input": TEXTS[0], "encoding_format": "base64"})["data"][0]
    np.testing.assert_allclose(
        np.frombuffer(base64.b64decode(packed["embedding"]), "<f4"), expected[0], atol=2e-5
    )


def test_the_hubs_client(server, folders):
    def client(path=""):
        return InferenceClient(server.url + path, token=KEY)

    vectors, text = unit(predicted(folders["embed"], TEXTS)), TEXTS[0]
    for path in ("", "/embed", "/models/embed"):
        np.testing.assert_allclose(client(path).feature_extraction(TEXTS), vectors, atol=2e-5)
    np.testing.assert_allclose(client().sentence_similarity(text, TEXTS), vectors @ vectors[0], atol=2e-5)
    labels = client("/models/classify").text_classification(text, top_k=2)
    assert [dict(label) for label in labels] == close(predicted(folders["classify"], [text], top_k=2)[0])
    entities = [
        (one.entity_group, one.word, one.start) for one in client("/models/ner").token_classification(text)
    ]
    assert entities == [
        (one["label"], one["text"], one["start"]) for one in predicted(folders["ner"], [text])[0]
    ]
    assert entities
    answer = client("/models/qa").question_answering("Who left?", text)
    assert answer.answer == predicted(folders["qa"], ROWS["qa"][:1])[0]["text"]
    assert InferenceClient(server.url, provider="hf-inference", token=KEY).health_check()


def test_the_hubs_parameters_and_pairs_are_honoured(server):
    older = server.ok("/models/embed", {"inputs": "a", "parameters": {"dimensions": 3, "normalize": False}})
    assert older == close(server.predict("embed", ["a"], dimensions=3))
    found = server.ok("/models/classify", {"inputs": [{"text": "a", "text_pair": "b"}, {"text": "c"}, "d"]})
    assert found == close(server.ok("/predict", {"inputs": [["a", "b"], ["c"], ["d"]]}))


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/embed", b'{"inputs": ', 400, "not valid JSON"),
        ("/embed", b'{"inputs": "\xe9"}', 400, "not UTF-8"),
        ("/embed", b"", 400, "not valid JSON"),
        ("/embed", ["a"], 422, "JSON object"),
        ("/embed", {"input": "a"}, 422, "unknown field `input`: the body takes inputs"),
        ("/embed", {"inputs": None}, 422, "missing required field `inputs`"),
        ("/embed", {"inputs": []}, 400, "at least one"),
        ("/embed", {"inputs": ["a", ""]}, 400, "inputs[1] is an empty string"),
        ("/embed", {"inputs": ["a", 1]}, 422, "inputs[1] is a single token id"),
        ("/embed", {"inputs": ["a"] * 2049}, 422, "at most 2,048"),
        ("/embed", {"inputs": "a" * 300_000}, 413, "input 1 is over the limit of 256 KiB"),
        ("/embed", {"inputs": "\x01" * 60_000}, 413, "input 1 is over the limit"),
        ("/embed", {"inputs": "a" * (9 << 20)}, 413, "over the limit of 2 MiB"),
        ("/embed", b'{"inputs":' + b"[" * 100_000, 422, "nested more than 8 deep"),
        ("/embed", {"inputs": "a", "other": [[]] * 50_000}, 413, "commas and brackets"),
        ("/embed", b'{"inputs":"' + b'\\"' * 500_000, 400, "not valid JSON"),
        ("/embed", {"inputs": ["a", TEXTS[2]], "truncate": False}, 422, "input 2 is longer than 512"),
        ("/embed", {"inputs": "a", "dimensions": 33}, 422, "dimensions 33 is out of range"),
        ("/embed", {"inputs": "a", "dimensions": True}, 422, "got `bool` - at `$.dimensions`"),
        ("/embed", {"inputs": "a", "dimensions": 10**30}, 422, "dimensions"),
        ("/embed", {"inputs": "a", "prompt_name": "other"}, 422, "it has query"),
        ("/embed", {"inputs": "a", "dimensions": 40}, 422, "range: the model gives 32"),
        ("/embed", {"inputs": "a", "prompt": "query: "}, 422, "unknown field `prompt`"),
        ("/models/embed", {"inputs": "a", "parameters": {"pooling": "cls"}}, 422, "unknown field `pooling`"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "one pair"),
        ("/rerank", {"query": "", "texts": ["a"]}, 400, "query is an empty"),
        ("/rerank", {"query": "a", "texts": ["a"], "top_n": 0}, 422, ">= 1 - at `$.top_n`"),
        ("/rerank", {"query": "a", "texts": ["a"], "return_documents": True}, 422, "`return_documents`"),
        ("/embed", {"inputs": "a", "encoding_format": "base64"}, 422, "encoding_format (float)"),
        ("/embed", {"inputs": "a", "parameters": {"pooling": "cls"}}, 422, "`pooling`"),
        ("/embed", {"inputs": "a", "options": {"use_gpu": True}}, 422, "`use_gpu`"),
        ("/predict", {"inputs": "a", "top_k": 1}, 422, "`top_k`"),
        ("/predict", {"inputs": ["", ""]}, 400, "empty string"),
        ("/predict", {"inputs": "a", "model": "rerank"}, 422, "scores pairs"),
        ("/predict", {"inputs": "a", "model": "other"}, 404, "choose from classify, rerank"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, 422, "`input_type`"),
        ("/models/classify", {"inputs": "a", "top_k": 1}, 422, "`top_k`"),
        ("/models/classify/predict", {"inputs": [{"query": "a", "text": "b"}]}, 422, "give query_column"),
        ("/models/embed", {"inputs": "a", "model": "ner"}, 422, "does not take model"),
        ("/rerank", {"query": "a" * 300_000, "texts": ["a"]}, 413, "query is over the limit"),
        (
            "/models/ner",
            {"inputs": "a", "parameters": {"aggregation_strategy": "max"}},
            422,
            "first or simple",
        ),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, 422, "float or base64"),
        ("/models/embed/predict", {"inputs": "a"}, 422, "Expected `array`"),
        ("/models/embed/predict", {"inputs": ["a"], "top_k": 1}, 422, "takes inputs, parameters"),
        (
            "/models/embed/predict",
            {"inputs": ["a"], "parameters": {"model": "/etc"}},
            422,
            "the task embed takes max",
        ),
        ("/models/embed/predict", {"inputs": ["a"], "parameters": {"max_length": 513}}, 422, "to 512 tokens"),
        ("/models/qa/predict", {"inputs": [{"question": "a"}]}, 422, "input 1 has no column 'context'"),
        ("/models/ner/predict", {"inputs": ["a", ["b", None]]}, 422, "input 2: word 2"),
        ("/models/..%2F..%2Fetc/predict", {"inputs": ["a"]}, 404, "no model is named"),
        ("/models/google-bert/bert-base-cased/predict", {"inputs": ["a"]}, 404, "this server has embed"),
        ("/nowhere", None, 404, "no such route"),
        ("/embed", None, 405, "does not take GET"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_clear_answer(server, path, body, status, words):
    # A client that asks to close must still get its answer, with most of its body unread.
    answer = server.ask(path, body, {"Authorization": f"Bearer {KEY}", "Connection": "close"})
    assert (answer.status, answer.json.keys()) == (status, {"error", "error_type"})
    assert words in str(answer.json["error"])
    assert server.ok("/pools")["queued_bytes"] == 0


def test_a_body_in_chunks_is_held_to_the_limit_too(server):
    assert server.ask("/embed", iter([b'{"inputs"', b': "a"}'])).status == 200
    assert server.ask("/embed", iter([b" " * 65536] * 40)).status == 413


def test_a_bad_request_leaves_its_batch_mates_unharmed(server, folders):
    bodies = [{"inputs": "a"}, {"inputs": "a", "dimensions": 99}, {"inputs": ""}, {"inputs": "a"}] * 6
    answers = list(map(server.receive, [server.send("/embed", body) for body in bodies]))
    assert [answer.status for answer in answers] == [200, 422, 400, 200] * 6
    expected = close(unit(predicted(folders["embed"], ["a"])).tolist())
    assert all(answer.json == expected for answer in answers if answer.status == 200)


def test_the_key_guards_all_but_health(server):
    basic = {"Authorization": "Basic " + base64.b64encode(f"anyone:{KEY}".encode()).decode()}
    for path, operations in server.ok("/openapi.json")["paths"].items():
        for method in map(str.upper, operations):
            request = path.format(name="embed"), {} if method == "POST" else None
            for headers in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": "Basic é"}):
                assert server.ask(*request, headers).status == (200 if path in PROBES else 401)
            assert server.ask(*request, basic).status == (200 if method == "GET" else 401)
            assert server.ask(*request).status not in (401, 404, 405)
    assert KEY not in server.log


def test_what_the_server_says_of_itself(server, documented, folders):
    validate(server.ok("/openapi.json"))
    before = server.count("rows", "rerank")
    server.predict("rerank", ROWS["rerank"])
    assert server.count("rows", "rerank") == before + len(TEXTS)
    families = {family.name: family for family in text_string_to_metric_families(server.ask("/metrics").text)}
    assert {sample.labels["model"] for sample in families["memfit_request_seconds"].samples} == {
        *TASKS,
        MARKUP,
    }
    pools, info = documented("/pools"), documented("/info")
    assert 50 << 20 < pools["used_bytes"] < pools["budget_bytes"] == 900 << 20
    assert "the budget leaves room for" in pools["models"]["rerank"]["why"]
    assert (info["model_type"], info["max_input_length"]) == ({"embedding": {"pooling": "mean"}}, 512)
    assert str(folders["embed"]) not in json.dumps([pools, info, documented("/v1/models")])


def test_the_status_page_in_a_browser(server, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("no Chromium on the PATH")
    server.predict(quote(MARKUP), ["a"])
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --virtual-time-budget=1500 --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    address = f"http://anyone:{KEY}@127.0.0.1:{server.port}/"
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}", address]
    page = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    assert "in use, of 900 MiB" in page
    assert f"<strong>{html.escape(MARKUP, quote=False)}</strong>" in page
    assert f"worker {server.workers(MARKUP)[0]} (ready)" in page
