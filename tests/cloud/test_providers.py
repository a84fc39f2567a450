"""Google's and Azure's buckets, the hub's datasets, and every provider's credentials."""

import io
import os
import random
import traceback
from contextlib import closing

import botocore.session
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

import memfit
from memfit.errors import InputError, MemfitError
from memfit.job.cloud.bucket import bucket_of
from memfit.job.cloud.faults import ObjectChanged
from memfit.job.cloud.settings import store_settings
from memfit.job.cloud.urls import parse_url
from memfit.job.output import bucket_state
from memfit.tables.open import open_source
from memfit.tables.rows import ReadOptions
from support.bucket import KEY, S3, SECRET, TOKEN, serving
from support.providers import Azure, DatasetHub, Google


def texts(name):
    with closing(open_source([name], ReadOptions((), None))) as source:
        return [row.cells["text"] for row in source.read()], source.identity()


def parquet(*rows):
    pq.write_table(pa.table({"text": rows}), sink := io.BytesIO())
    return sink.getvalue()


@pytest.mark.parametrize("kind", [Google, Azure])
def test_google_and_azure(kind, point_at, zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_state, "PART_BYTES", 1)
    with serving(kind()) as server:
        point_at(server)
        root = f"gs://{server.new_bucket().name}" if kind is Google else "az://box"
        client = bucket_of(parse_url(root))
        for n in range(5):
            client.put(f"in/rows ü {n}.parquet", parquet(f"row {n}"))
        memfit.predict(zoo(), f"{root}/in/rows*", f"{root}/out/", quiet=True)
        assert texts(f"{root}/out")[0] == [f"row {n}" for n in range(5)]
        assert [one.key for one in client.objects(".")] == [".out.memfit/state"]
        first = client.swap("lease", b"1", None)
        client.swap("lease", b"2", client.get("lease")[1])
        for stale in (None, first):
            with pytest.raises(ObjectChanged):
                client.swap("lease", b"3", stale)
        with pytest.raises(ObjectChanged):
            client.read(first, 0, 1, len)
        (tmp_path / "large").write_bytes(data := os.urandom(6 << 20))
        client.upload("large", tmp_path / "large")
        assert client.get("large")[0] == data


def test_a_copy_that_azure_finishes_later(point_at, zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_state, "PART_BYTES", 1)
    (tmp_path / "in.parquet").write_bytes(parquet("a", "b"))
    with serving(Azure()) as server:
        point_at(server)
        server.copy_looks = 2
        memfit.predict(zoo(), tmp_path / "in.parquet", "az://box/soon/", quiet=True)
        assert texts("az://box/soon")[0] == ["a", "b"]
        server.copy_looks = 1000
        with pytest.raises(MemfitError, match="has not finished copying"):
            memfit.predict(zoo(), tmp_path / "in.parquet", "az://box/late/", quiet=True)
        server.copy_looks = 0
        memfit.predict(zoo(), tmp_path / "in.parquet", "az://box/late/", quiet=True)
        assert texts("az://box/late")[0] == ["a", "b"]


@pytest.fixture
def hub(point_at, monkeypatch):
    with serving(DatasetHub()) as server:
        point_at(server)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            server.address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        yield server


def test_a_dataset_on_the_hub(hub):
    root, shards = (
        "hf://datasets/acme/rows",
        {f"data/train-0000{n}-of-00003.parquet": parquet(f"{n}") for n in range(3)},
    )
    files = {"README.md": b"# Rows", "data/test-00000-of-00001.parquet": parquet("test"), **shards}
    hub.publish(files)
    hub.publish({"default/train/0000.parquet": parquet("converted")}, "refs/convert/parquet")
    rows, identity = texts(f"{root}/data/train-*")
    assert rows == ["0", "1", "2"]
    assert texts(f"{root}/data/test-00000-of-00001.parquet")[0] == ["test"]
    for revision in ("~parquet", "refs/convert/parquet", "refs%2Fconvert%2Fparquet"):
        assert texts(f"{root}@{revision}/default")[0] == ["converted"]
    for name, message in [
        (root, f"the splits train, test: give one, such as '{root}/data/train-\\*'"),
        (f"{root}/no.csv", "does not exist"),
        (f"{root}@v9/data", "no such revision"),
        ("hf://datasets/acme/other/a.csv", "set HF_TOKEN if it is private"),
        ("hf://acme/rows/a.csv", "is named as hf://datasets/OWNER/NAME"),
    ]:
        with pytest.raises(InputError, match=message):
            texts(name)
    hub.publish(files | {"README.md": b"# Other words"})
    faults = iter([503, None, "drop", None, None, "cut"] * 4)
    hub.fault = lambda request: next(faults, None) if "/cdn/" in request else None
    assert texts(f"{root}/data/train-*") == (rows, identity) and hub.faults
    with closing(open_source([f"{root}/data/train-*"], ReadOptions((), None))) as source:
        hub.publish(files | dict.fromkeys(shards, parquet("a later commit")))
        assert [row.cells["text"] for row in source.read()] == rows
    assert texts(f"{root}/data/train-*")[1] != identity


def told(call):
    """All that a log could show of its error."""
    with pytest.raises(MemfitError) as failure:
        call()
    chain, error = [], failure.value
    while error:
        chain.append(repr(error))
        error = error.__cause__ or error.__context__
    return "".join(chain + traceback.format_exception_only(failure.value))


def test_credentials_in_a_url_are_refused_and_not_repeated(s3, bucket, zoo, tmp_path):
    (tmp_path / "in.csv").write_text("text\na\n")
    for url in (
        f"s3://{KEY}:{SECRET}@bucket/a.jsonl",
        f"az://box/a.jsonl?sv=2024&sig={TOKEN}",
        f"hf://me:{TOKEN}@datasets/a/b/c.jsonl",
        f"https://host.invalid/a.jsonl?X-Amz-Credential={KEY}",
        f"https://host.invalid/{TOKEN}/a.jsonl",
    ):
        for given in ({"inputs": url}, {"output": url}, {"receipt": url}, {"reuse": url}):
            arguments = {"inputs": "in.csv", "output": "out.jsonl", "quiet": True} | given
            said = told(lambda arguments=arguments: memfit.predict(zoo(), **arguments))
            assert not any(secret in said for secret in (KEY, SECRET[:6], TOKEN)), said
    assert not s3.asked


@pytest.mark.parametrize("status", [400, 403, 404, 500, pytest.param("drop", marks=pytest.mark.slow)])
def test_what_a_server_or_a_library_says_is_not_repeated(s3, bucket, status):
    body = f"<Error><Code>SignatureDoesNotMatch</Code><AWSAccessKeyId>{KEY}</AWSAccessKeyId>{TOKEN}</Error>"
    s3.fault = lambda request: status if status == "drop" else (status, {}, body.encode())
    for root in (bucket.url, "gs://box", "az://box"):  # Azure's signature is in each request's URL
        said = told(lambda root=root: bucket_of(parse_url(root)).put("a", b""))
        assert f"{root}/a" in said and KEY not in said and TOKEN not in said and "127.0.0.1" not in said
    assert any(TOKEN in request for request in s3.asked)


@pytest.mark.slow
def test_a_server_with_a_certificate_of_its_own(point_at, tmp_path, monkeypatch):
    certificate = (server := S3()).use_tls(tmp_path)
    with serving(server):
        point_at(server)
        url = parse_url(server.new_bucket().url)
        monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
        with monkeypatch.context() as bare:
            bare.setenv("SSL_CERT_FILE", os.devnull)
            bare.setenv("SSL_CERT_DIR", str(tmp_path / "disk"))
            assert "no root certificates" in told(lambda: bucket_of(url))
        assert "certificate is not trusted" in told(lambda: bucket_of(url).head("a"))
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        bucket_of(url).put("a", b"b")
        assert bucket_of(url).get("a")[0] == b"b"


def test_the_settings_of_the_providers_own_tools(point_at, s3, tmp_path, monkeypatch):
    """No client is made here."""
    point_at(s3)
    (tmp_path / "keys").write_text("[default]\naws_access_key_id = A\naws_secret_access_key = B%\n")
    (tmp_path / "config").write_text("[default]\nregion = eu-west-1\n[profile sso]\nsso_session = work\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "keys")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    assert store_settings("s3") == {"endpoint": s3.address}
    for name in ("AWS_ACCESS_KEY_ID", "AWS_REGION"):
        monkeypatch.delenv(name)
    keys = {"access_key_id": "A", "secret_access_key": "B%"}
    assert store_settings("s3") == keys | {"region": "eu-west-1", "endpoint": s3.address}
    for profile, message in ("sso", "aws configure export-credentials"), ("typo", "no such profile"):
        monkeypatch.setenv("AWS_PROFILE", profile)
        assert message in told(lambda: store_settings("s3"))
    (tmp_path / "keys").write_text(SECRET)
    assert SECRET not in told(lambda: store_settings("s3"))
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=Yg=="
    )
    assert store_settings("az") == {"account_name": "a", "account_key": "Yg==", "endpoint": s3.address}


@pytest.mark.parametrize("variable", [None, "AWS_PROFILE", "AWS_DEFAULT_PROFILE"])
def test_a_profile_is_read_as_botocore_reads_it(tmp_path, monkeypatch, variable):
    """No request is sent."""
    (tmp_path / "config").write_text(
        "[profile default]\nregion = eu-west-1\nendpoint_url = http://127.0.0.1:1\n"
        "aws_access_key_id = A\naws_secret_access_key = B\n"
        "[profile lab]\nregion = eu-west-2\nendpoint_url = http://127.0.0.1:2\nservices = own\n"
        "aws_access_key_id = C\naws_secret_access_key = D\n"
        "[services own]\nsqs =\n  endpoint_url = http://127.0.0.1:3\n"
        "s3 =\n  endpoint_url = http://127.0.0.1:4\n"
    )
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    if variable:
        monkeypatch.setenv(variable, "lab")
    session = botocore.session.Session()
    keys, client = session.get_credentials(), session.create_client("s3").meta
    assert store_settings("s3") == {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "region": client.region_name,
        "endpoint": client.endpoint_url,
    }


def test_a_url_is_refused_or_spelled_back_as_it_was_given():
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        rest = "".join(
            rng.choices(["a", "b1", "/", "/", ".", "ü", " ", "*", "?", "=", "@", ":", "%2F", "\n"], k=6)
        )
        try:
            url = parse_url(name := f"s3://b{rest}")
        except InputError:
            continue
        accepted += 1
        assert str(url) == name.removesuffix("/") and not {"@", ":"} & set(url.bucket)
        assert not url.key or url.parent / url.name == url
    assert accepted > 50
