"""Servers on loopback: a web server that can misbehave, and an S3."""

import json
import random
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FAULTS = ("refuse", "cut", "stall", "corrupt")


class WebServer(ThreadingHTTPServer):
    """Serves `root`, also under the paths of a hub's data set owner/name."""

    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.fault_share, self.is_down, self.query, self.stall_seconds = 0, False, None, 1
        self.requests, self.sent, self.faults = [], [], []
        self.random = random.Random(0)
        self.on_request = lambda: None

    def handle_error(self, *_):
        pass  # killed clients


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, address = self.server, urlsplit(self.path)
        server.requests.append((address.path, self.headers.get("authorization")))
        server.on_request()
        fault = server.random.choice(FAULTS) if server.random.random() < server.fault_share else None
        server.faults.append(fault)
        if tree := re.fullmatch("/api/datasets/owner/name/tree/main/?(.*)", unquote(address.path)):
            return self._answer(200, self._tree(server.root / tree[1]))
        file = server.root / unquote(address.path).removeprefix("/datasets/owner/name/resolve/main").lstrip("/")
        if server.is_down or fault == "refuse":
            return self._answer(503)
        if server.query not in (None, address.query):
            return self._answer(403)
        if not file.is_file():
            return self._answer(404)
        body, status, headers = file.read_bytes(), 200, {"ETag": f'"{file.stat().st_mtime_ns}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            body, status = body[first : last + 1], 206 if first <= last else 416
        if fault == "corrupt" and body:
            body = bytearray(body)
            body[server.random.randrange(len(body))] ^= 1
        self._answer(status, body, headers, fault)

    do_HEAD = do_GET

    def _tree(self, folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        facts = [(str(path.relative_to(self.server.root)), path.stat()) for path in files]
        return json.dumps([{"type": "file", "path": n, "size": s.st_size, "oid": "0"} for n, s in facts]).encode()

    def _answer(self, status, body=b"", headers=(), fault=None):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault in ("cut", "stall"):
            body, self.close_connection = body[: len(body) // 2], True
        with suppress(OSError):
            self.wfile.write(body)
        self.server.sent.append(len(body))
        time.sleep(self.server.stall_seconds * (fault == "stall"))


@contextmanager
def web_server(root):
    with WebServer(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def s3_server():
    """Yields the environment that reaches it. It has one bucket, `bucket`."""
    import urllib.request

    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/bucket", method="PUT")).close()
    yield {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
    server.stop()
