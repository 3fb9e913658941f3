"""A real HTTP server on loopback that follows the Supermodel API's specification."""

import email
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "smsk_" + "test0123456789"
GRAPH = {
    "repo": "0" * 64,
    "summary": None,
    "stats": {},
    "metadata": {"languages": None},
    "domains": [
        {
            "name": "Checkout",
            "descriptionSummary": "Takes payment. And more.",
            "keyFiles": ["pay.py"],
            "subdomains": None,
        },
        {"name": "Stock", "descriptionSummary": None, "keyFiles": None},
        None,
    ],
    "graph": {
        "nodes": [
            {"id": "n1", "labels": ["Domain"], "properties": {"name": "Checkout"}},
            {"id": "n2", "labels": ["Domain"], "properties": {"name": "Stock"}},
            {"id": "n3", "labels": ["ExternalDependency"], "properties": {"name": "stripe"}},
            {"id": "n4"},
        ],
        "relationships": [{"id": "r1", "type": "domain_relates", "startNode": "n1", "endNode": "n2"}],
    },
}
DONE = (200, {"status": "completed", "jobId": "j", "result": GRAPH})
WORKING = (202, {"status": "processing", "jobId": "j", "retryAfter": 0})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.probes.append(self.path)
        self.answer(
            *(
                self.server.script.pop(0)
                if self.server.script
                else (405 if self.headers["X-Api-Key"] == KEY else 401, {})
            )
        )

    def do_POST(self):
        if self.server.early:
            self.server.posts.append({"job": self.headers["Idempotency-Key"]})
            self.answer(*self.server.early)
            return
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        [part] = email.message_from_bytes(head + self.rfile.read(int(self.headers["Content-Length"]))).get_payload()
        assert (self.path, part.get_param("name", header="Content-Disposition")) == ("/v1/graphs/supermodel", "file")
        files = zipfile.ZipFile(io.BytesIO(part.get_payload(decode=True))).namelist()
        self.server.posts.append(
            {"key": self.headers["X-Api-Key"], "job": self.headers["Idempotency-Key"], "files": files}
        )
        self.server.gate.wait(60)
        self.answer(*(self.server.script.pop(0) if self.server.script else self.server.usual))

    def answer(self, status, body, headers=None):
        data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Supermodel(ThreadingHTTPServer):
    """Answers from `script`, then with `usual`; holds its answers while `gate` is closed.

    With `early` set, it gives that answer and hangs up without reading the upload.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.usual, self.posts, self.probes, self.gate = [], DONE, [], [], threading.Event()
        self.early = None
        self.gate.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
