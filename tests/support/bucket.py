"""S3 on loopback: moto, behind a front that counts requests and fails as it is told to."""

import io
import logging
import os
import random
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

KEY, SECRET, TOKEN = "AKIAMADEUPFORTESTS00", "made/up+secret0for0tests", "made-up-session-token"
# An answer of an error; a connection closed with none; half a body; and a write whose answer is lost.
FAULTS = (500, 503, "drop", "cut", "lost")
_NUMBERS = count()


def made_up_settings(address):
    """Every provider's client gets keys and an endpoint outright, so none looks for its own."""
    return {
        "AWS_ENDPOINT_URL": address,
        "AWS_METADATA_ENDPOINT": address,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": TOKEN,
        "AWS_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "GOOGLE_BASE_URL": address,
        "GOOGLE_BEARER_TOKEN": TOKEN,
        "AZURE_STORAGE_ENDPOINT": address,
        "AZURE_STORAGE_ACCOUNT_NAME": "madeup",
        "AZURE_STORAGE_SAS_KEY": f"sv=2024-01-01&sig={TOKEN}",
    }


class Front(ThreadingHTTPServer):
    """A subclass gives `answer(method, path, headers, body)`, as a status, headers and a body."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.asked, self.faults, self.sent_bytes = [], 0, 0
        self.fault = lambda request: None  # given "METHOD /path", one of FAULTS, a whole answer, or None
        self.one_at_a_time = threading.Lock()  # or a conditional write would not be atomic

    def use_tls(self, folder):
        """Before it serves. Gives the file of its own certificate, which nothing trusts."""
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
        words += " subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        command = ["openssl", *words.split(), "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.address = self.address.replace("http", "https")
        return certificate

    def fail_one_in(self, requests, seed=0):
        rng = random.Random(seed)
        self.fault = lambda request: rng.choice(FAULTS) if rng.random() * requests < 1 else None

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that is killed hangs up
            super().handle_error(request, client_address)


class S3(Front):
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        super().__init__()
        self._app = create_backend_app("s3")
        self._app.logger.setLevel(logging.CRITICAL)

    def answer(self, method, path, headers, body):
        headers = headers | {"host": "localhost"}
        length = {"CONTENT_LENGTH": str(len(body))}  # which the client leaves out if it is 0
        answer = self._app.test_client().open(
            path, method=method, headers=headers, data=body, environ_overrides=length
        )
        return answer.status_code, dict(answer.headers), answer.data

    def new_bucket(self):
        return Objects(f"bucket-{next(_NUMBERS)}")


class Objects:
    """A bucket as moto holds it, reached without any of memfit's code."""

    def __init__(self, name):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self.name, self.url, self._backend = name, f"s3://{name}", s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._backend.create_bucket(name, "us-east-1")

    def __setitem__(self, key, data):
        self._backend.put_object(self.name, key, data.encode() if isinstance(data, str) else data)

    def __getitem__(self, key):
        return self._backend.get_object(self.name, key).value

    def __delitem__(self, key):
        self._backend.delete_object(self.name, key)

    def listed(self, start=""):
        return sorted(key for key in list(self._backend.get_bucket(self.name).keys) if key.startswith(start))

    def upload(self, folder, start):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self[f"{start}/{path.relative_to(folder)}"] = path.read_bytes()

    def download(self, start, folder):
        for key in self.listed(f"{start}/"):
            (path := folder / key.removeprefix(f"{start}/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self[key])
        return folder

    def table(self, start):
        import pyarrow as pa
        import pyarrow.parquet as pq

        return pa.concat_tables(pq.read_table(io.BytesIO(self[key])) for key in self.listed(start))


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        front, length = self.server, int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return
        while self.headers["Transfer-Encoding"] == "chunked":  # as pyarrow sends, in benchmarks/cloud.py
            body += self.rfile.read(size := int(self.rfile.readline(), 16))
            self.rfile.readline()
            if not size:
                del self.headers["Transfer-Encoding"]
        front.asked.append(request := f"{self.command} {self.path}")
        fault = front.fault(request)
        front.faults += fault is not None
        if isinstance(fault, tuple):
            status, headers, body = fault
        elif fault in (500, 503, "drop"):
            status, headers, body = fault, {}, b"<Error><Code>InternalError</Code></Error>"
        else:
            given = {name.lower(): value for name, value in self.headers.items()}
            with front.one_at_a_time:
                status, headers, body = front.answer(self.command, self.path, given, body)
        self.close_connection = fault in ("drop", "cut", "lost")
        if fault in ("drop", "lost"):
            return
        self.send_response_only(status)
        headers = {name.title(): value for name, value in headers.items()}
        if self.command != "HEAD":
            headers["Content-Length"] = len(body)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            front.sent_bytes += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET
