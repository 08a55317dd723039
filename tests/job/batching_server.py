"""Stands in for an old vLLM: a batch with a queue behind it, counters, and no stream interval."""

import argparse
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--batch", type=int, help="its own limit, which it does not tell")
parser.add_argument("--step-s", type=float, default=0.02)
args, _ = parser.parse_known_args()

sequences = []  # the first of them are the batch
totals = {"tokens": 0, "most_running": 0, "most_held": 0, "streamed": 0}
lock = threading.Lock()


def step():
    with lock:
        batch, held = sequences[: args.batch], len(sequences)
    if any("KILL" in sequence["prompt"] for sequence in batch):
        os._exit(1)
    if any("HANG-ONCE" in sequence["prompt"] for sequence in batch) and not Path("hung").exists():
        Path("hung").touch()
        threading.Event().wait()
    totals["tokens"] += len(batch)
    totals["most_running"] = max(totals["most_running"], len(batch))
    totals["most_held"] = max(totals["most_held"], held)
    Path("totals.new").write_text(json.dumps(totals))
    Path("totals.new").replace("totals.json")
    for sequence in batch:
        sequence["left"] -= 1
        if not sequence["left"]:
            with lock:
                sequences[:] = [other for other in sequences if other is not sequence]
            sequence["done"].set()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        running = min(len(sequences), args.batch)
        counters = f"vllm:generation_tokens_total {totals['tokens']}\nvllm:num_requests_running {running}\n"
        self.reply(counters if self.path == "/metrics" else '{"data": []}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, tokens = body["prompt"], body["max_tokens"]
        totals["streamed"] += prompt.startswith("say") and body.get("stream", False)
        with lock:
            sequences.append({"prompt": prompt, "left": tokens, "done": (done := threading.Event())})
        done.wait()
        choice = {"text": "ha" * 80 if "LOOP" in prompt else f"Echo {prompt}", "finish_reason": "length"}
        self.reply(
            json.dumps({"choices": [choice], "usage": {"prompt_tokens": 2, "completion_tokens": tokens}})
        )

    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 4096


threading.Thread(target=Server(("127.0.0.1", args.port), Handler).serve_forever, daemon=True).start()
while True:
    time.sleep(args.step_s)
    step()
