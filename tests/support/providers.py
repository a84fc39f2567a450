"""Stand-ins on loopback for Google Cloud Storage, Azure Blob Storage and the hub's datasets.

Each has only the requests that memfit's clients make, as the provider's reference describes them.
"""

import hashlib
import json
import re
from itertools import count
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from support.bucket import S3, TOKEN, Front

_DATE = "Wed, 01 Jan 2025 00:00:00 GMT"


def _ranged(data, headers, answered):
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("range", ""))):
        return 200, answered | {"Content-Length": len(data)}, data
    start, stop = int(span[1]), min(int(span[2]) + 1, len(data))
    return 206, answered | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


class Google(S3):
    """Its XML API is S3's, but for the names of some headers, and conditions on a write by generation."""

    def answer(self, method, path, headers, body):
        if headers["authorization"] != f"Bearer {TOKEN}":
            return 401, {}, b""
        if method == "PUT":
            headers = {name: value for name, value in headers.items() if not name.startswith("if-")}
        if generation := headers.get("x-goog-if-generation-match"):
            tag = f'"{int(generation):032x}"'
            headers |= {"if-none-match": "*"} if generation == "0" else {"if-match": tag}
        if source := headers.get("x-goog-copy-source"):
            headers["x-amz-copy-source"] = unquote(source)
        path, mark, query = path.partition("?")
        status, answered, body = super().answer(method, quote(unquote(path)) + mark + query, headers, body)
        if tag := re.fullmatch(r'"(\w+)"', {**answered}.get("ETag") or answered.get("etag", "")):
            answered["x-goog-generation"] = int(tag[1], 16)
        return status, answered, body


class Azure(Front):
    def __init__(self):
        super().__init__()
        self.blobs, self._blocks, self._tags = {}, {}, count(1)
        self.copy_looks = 0  # how many requests for a copy find it pending, and so empty
        self._pending = {}

    def put(self, name, data):
        self._pending.pop(name, None)
        self.blobs[name] = data, f"0x{next(self._tags):X}"
        return 201, {"ETag": f'"{self.blobs[name][1]}"'}, b""

    def answer(self, method, path, headers, body):
        query, name = dict(parse_qsl(urlsplit(path).query)), self._name(path)
        if query.get("sig") != TOKEN:
            return 403, {}, b"<Error><Code>AuthenticationFailed</Code></Error>"
        if query.get("comp") == "list":
            return self._list(query)
        if query.get("comp") == "batch":
            return self._delete(body.decode())
        if query.get("comp") == "block":
            self._blocks[query["blockid"]] = body
            return 201, {}, b""
        if method != "PUT" and name in self._pending:
            source, looks = self._pending[name]
            if not next(looks, None) and source in self.blobs:
                self.put(name, self.blobs[source][0])
        data, tag = self.blobs.get(name, (None, None))
        if data is None and method != "PUT":
            return 404, {}, b"<Error><Code>BlobNotFound</Code></Error>"
        if headers.get("if-match", f'"{tag}"') != f'"{tag}"':
            return 412, {}, b"<Error><Code>ConditionNotMet</Code></Error>"
        if method != "PUT":
            return _ranged(data, headers, {"ETag": f'"{tag}"', "Last-Modified": _DATE})
        if tag and headers.get("if-none-match") == "*":
            return 409, {}, b"<Error><Code>BlobAlreadyExists</Code></Error>"
        if query.get("comp") == "blocklist":
            body = b"".join(self._blocks[one] for one in re.findall(r"<Uncommitted>(.*?)<", body.decode()))
        if source := headers.get("x-ms-copy-source"):
            if self.copy_looks:
                _, answered, _ = self.put(name, b"")
                self._pending[name] = self._name(source), iter([True] * self.copy_looks)
                return 202, answered | {"x-ms-copy-status": "pending"}, b""
            body = self.blobs[self._name(source)][0]
        return self.put(name, body)

    def _name(self, path):
        return unquote(urlsplit(path).path).removeprefix("/box/")

    def _list(self, query):
        start = query.get("marker") or query.get("startFrom", "")
        names = sorted(
            name for name in self.blobs if name.startswith(query.get("prefix", "")) and name >= start
        )
        blobs = "".join(  # here alone, a tag has no quotes
            f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
            f"<Etag>{self.blobs[name][1]}</Etag><Content-Length>{len(self.blobs[name][0])}</Content-Length>"
            "<Content-Type>application/octet-stream</Content-Type></Properties></Blob>"
            for name in names[:3]
        )
        more = f"<NextMarker>{escape(names[3])}</NextMarker>" if names[3:] else ""
        return 200, {}, f"<EnumerationResults><Blobs>{blobs}</Blobs>{more}</EnumerationResults>".encode()

    def _delete(self, body):
        parts = []
        for number, path in enumerate(re.findall(r"DELETE (\S+) HTTP", body)):
            status = "202 Accepted" if self.blobs.pop(self._name(path), None) else "404 Not Found"
            head = f"--end\r\nContent-Type: application/http\r\nContent-ID: {number}"
            parts.append(f"{head}\r\n\r\nHTTP/1.1 {status}\r\nx-ms-version: 2023-11-03\r\n\r\n")
        return 202, {"Content-Type": "multipart/mixed; boundary=end"}, f"{''.join(parts)}--end--\r\n".encode()


class DatasetHub(Front):
    """It has the private dataset acme/rows, and sends a file's reader on to another path, as to a CDN."""

    def __init__(self):
        super().__init__()
        self.commits, self.branches = {}, {}

    def publish(self, files, branch="main"):
        self.branches[branch] = commit = f"{len(self.commits) + 10:040x}"
        self.commits[commit] = files

    def answer(self, method, path, headers, body):
        url = urlsplit(path)
        route = re.fullmatch(r"(?:/api|/cdn)?/datasets/acme/rows(?:/([\w-]+)/([^/]+)/?(.*))?", url.path)
        if not route or headers.get("authorization") != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = route[1] or "revision", unquote(route[2] or "main"), unquote(route[3] or "")
        if (files := self.commits.get(commit := self.branches.get(revision, revision))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        entries = [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in sorted(files.items())
        ]
        if kind == "revision":
            return 200, {}, json.dumps({"id": "acme/rows", "sha": commit}).encode()
        if kind == "paths-info":
            asked = dict(parse_qsl(body.decode()))["paths"]
            return 200, {}, json.dumps([one for one in entries if one["path"] == asked]).encode()
        if kind == "tree" and (
            under := [one for one in entries if one["path"].startswith(name and f"{name}/")]
        ):
            at = int(dict(parse_qsl(url.query)).get("cursor", 0))
            link = (
                {"Link": f'<{self.address}{url.path}?cursor={at + 2}>; rel="next"'} if under[at + 2 :] else {}
            )
            return 200, link, json.dumps(under[at : at + 2]).encode()
        if kind != "resolve" or name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if not path.startswith("/cdn"):
            return 302, {"Location": f"/cdn{path}?Signature={TOKEN}"}, b""
        return _ranged(files[name], headers, {})
