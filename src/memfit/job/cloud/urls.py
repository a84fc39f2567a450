"""The URLs of objects. One that may hold a credential is refused without being repeated."""

import os
import re
from typing import Final, NamedTuple

from memfit.errors import InputError

HUB: Final = "hf"
_SCHEMES: Final = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", HUB: HUB}
_URL: Final = re.compile(r"(?s)([A-Za-z][A-Za-z0-9+.-]+)://?(.*)")  # `Path` makes one slash of the two
_BUCKET: Final = re.compile(r"[\w$][\w.-]*", re.ASCII)
# The hub's own spellings of a revision, two of which have slashes.
_DATASET: Final = re.compile(r"(?s)(datasets/[\w.-]+/[\w.-]+(?:@(?:refs/(?:convert|pr)/)?[^/@]+)?)(?:/(.*))?")
_SIGNED: Final = re.compile(r"\?[\w-]{2,}=")  # but ? alone is a wildcard


class Url(NamedTuple):
    scheme: str  # as it was spelled
    bucket: str  # on the hub: datasets/OWNER/NAME, with any @REVISION
    key: str  # with no slash at either end

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    @property
    def provider(self) -> str:
        return _SCHEMES[self.scheme.lower()]

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return self._replace(key=self.key.rpartition("/")[0])

    def __truediv__(self, name: str) -> "Url":
        return self._replace(key=f"{self.key}/{name}".lstrip("/"))


def is_url(name: str | os.PathLike[str]) -> bool:
    return _URL.match(os.fspath(name)) is not None


def is_object_url(name: str | os.PathLike[str]) -> bool:
    return (url := _URL.match(os.fspath(name))) is not None and url[1].lower() in _SCHEMES


def refuse_credentials(name: str | os.PathLike[str]) -> None:
    if (url := _URL.match(os.fspath(name))) and (
        re.match(r"[^/]*@|[^/]*:(?![0-9]*(?:/|$))", url[2]) or _SIGNED.search(url[2])
    ):
        raise InputError(
            f"a URL that starts with {url[1]}:// has a user, a password or a signature in it, which logs "
            "would keep: take that out, and give credentials in the environment (see docs/cloud.md)"
        )


def parse_url(name: str | os.PathLike[str]) -> Url:
    """Of a name that a user gave."""
    refuse_credentials(name)
    return split_url(name)


def split_url(name: str | os.PathLike[str]) -> Url:
    url = _URL.match(os.fspath(name))
    assert url, "ask is_url first"
    scheme, rest = url.groups()
    # Only the scheme is repeated: the rest of a URL that we do not know may be a secret.
    if scheme.lower() not in _SCHEMES:
        raise InputError(
            f"{scheme}://... is a URL of a kind that memfit cannot use: give s3://, gs://, az://, "
            "hf://datasets/ or a local path"
        )
    if scheme.lower() == HUB:
        if not (dataset := _DATASET.fullmatch(rest)):
            raise InputError("a dataset on the hub is named as hf://datasets/OWNER/NAME[@REVISION]/PATH")
        bucket, key = dataset[1], dataset[2] or ""
    else:
        bucket, _, key = rest.partition("/")
        if not _BUCKET.fullmatch(bucket):
            raise InputError(
                f"{scheme}:// must be followed by one bucket's name, as in {scheme}://data/rows.csv"
            )
    key = key.removesuffix("/")
    if key and re.search(r"(?:^|/)\.{0,2}(?:/|\Z)|[\0-\x1f\x7f\ud800-\udfff]", key):
        raise InputError(
            f"{scheme}://{bucket}/{ascii(key)[1:-1]} has //, a folder named . or .., or a character that "
            "cannot be in an object's name: correct it"
        )
    return Url(scheme, bucket, key)


def parse_target(name: str | os.PathLike[str]) -> Url:
    """Of something to write."""
    url = parse_url(name)
    if url.provider == HUB:
        raise InputError(f"{url} is a URL on the hub, which memfit only reads: name a bucket or a local path")
    if not url.key:
        raise InputError(f"cannot write to the whole of {url}: name a file or a folder inside it")
    return url
