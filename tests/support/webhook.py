"""A webhook receiver on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WebhookListener:
    """A context manager that answers POSTs with `status`, and records the accepted bodies.

    It answers 400 to a body that contains any of `rejected_texts`.
    """

    def __init__(self, status=200):
        self.status, self.bodies, self.request_count = status, [], 0
        self.rejected_texts, listener = [], self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                is_rejected = any(text in json.dumps(body) for text in listener.rejected_texts)
                if (status := 400 if is_rejected else listener.status) == 200:
                    listener.bodies.append(body)
                listener.request_count += 1
                self.send_response(status)
                self.send_header("Location", "/moved")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/secret-token"

    @property
    def events(self):
        return [event for body in self.bodies for event in body["events"]]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
