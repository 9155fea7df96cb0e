"""A file server on loopback, which also answers as much of the Hugging Face API as a download uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.faults = []  # what goes wrong with the next requests: "cut", "html" or "500"
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.faults.pop(0) if self.server.faults else None
        body = self._answer(fault)
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def _answer(self, fault=None):
        path = unquote(urlsplit(self.path).path)
        body = self.server.files.get(re.sub(r"^/(.*/resolve/[^/]+/)?", "", path))
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in self.server.files.items()
            ]
            body = json.dumps(listing).encode()
        if fault == "html":
            body = b"<!DOCTYPE html><html><body>Quota exceeded</body></html>"
        self.send_response(500 if fault == "500" else 404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass
