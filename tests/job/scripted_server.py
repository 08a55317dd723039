"""An OpenAI-compatible server in the test's own process, which answers as a function of each body says."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def answer(*deltas, finish="stop", **more):
    """Each delta is a token: text, or the fields of one."""
    pieces = [{"delta": {"content": each} if isinstance(each, str) else each} for each in deltas]
    usage = {"prompt_tokens": 5, "completion_tokens": len(deltas)}
    last = {"choices": [{"delta": {}, "finish_reason": finish, **more}], "usage": usage}
    return 200, [*({"choices": [piece]} for piece in pieces), last]


def error(status, message, **more):
    return status, {"error": {"message": message, **more}}


def prompt_of(body):
    return body["messages"][-1]["content"] if "messages" in body else body["prompt"]


@contextlib.contextmanager
def serving(script):
    """Yields the flag that names it, and the list of the bodies that it gets."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            self.reply(200, {"data": []})

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.reply(*script(bodies[-1]))

        def reply(self, status, value, headers=None):
            whole = isinstance(value, dict)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json" if whole else "text/event-stream")
                for header in (headers or {}).items():
                    self.send_header(*header)
                self.end_headers()
                for event in [value] if whole else value:
                    self.wfile.write(
                        (json.dumps(event) if whole else f"data: {json.dumps(event)}\n\n").encode()
                    )

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"--engine=http://127.0.0.1:{server.server_port}/v1", bodies
        finally:
            server.shutdown()
