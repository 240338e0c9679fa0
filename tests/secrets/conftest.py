import base64
import hashlib
import re
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from hftrain import masking


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, by path or by `?key=`, to those who know `server.login`."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.logins.append(self.headers["Authorization"])
        name = parse_qs(url.query).get("key", [""])[0]
        status, headers, body = (
            200,
            {"Accept-Ranges": "bytes"},
            server.files.get(name) or server.files.get(url.path[1:]),
        )
        if server.login and server.logins[-1] != "Basic " + base64.b64encode(server.login.encode()).decode():
            status, body = 401, b""
        elif url.path in server.redirects:
            status, body, headers["Location"] = 302, b"", server.redirects[url.path]
        elif body is None:
            status, body = 404, b""
        elif span := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(body)}"
            status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def serve(files, login=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.files, server.login, server.redirects, server.logins = files, login, {}, []
            server.host = f"127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield serve


@pytest.fixture(autouse=True)
def _fresh_start(tmp_path, monkeypatch):
    """Each test stands for a new process, in an empty folder that also holds the data cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(masking, "shown_as", {})
