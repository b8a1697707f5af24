"""A small HTTP service to copy. Its threads share one generator, and so the target's passes.

    python examples/service.py google/flan-t5-base 8000
    curl -N localhost:8000 -H 'Content-Type: application/json' \\
        -d '{"text": "Translate to German: Good morning.", "temperature": 0.7}'

It answers with JSON Lines: the pieces of the text as they come, and then the result. It has no
authentication, so it listens on loopback only.
"""

import contextlib
import json
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import speculative

# Other keywords could name a file, or make the generator compile for each request.
SETTINGS = {"temperature", "top_k", "top_p", "min_p", "seed", "max_new_tokens", "chat"}
MAX_BODY_BYTES = 1 << 20


class Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN  # The default of 5 resets clients that come at once.


def make_server(generator: speculative.Generator, port: int) -> Server:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                request = self.read_request()
                stream = generator.stream(request.pop("text"), **request)
            except (ValueError, speculative.Error) as error:
                self.begin(400)
                self.send({"error": str(error)})
                return
            # A client that hangs up closes the stream, which frees its place in the batch.
            with contextlib.closing(stream), contextlib.suppress(ConnectionError):
                self.begin(200)
                try:
                    for piece in stream:
                        self.send({"piece": piece})
                    assert stream.result is not None
                    self.send({"result": stream.result.to_json()})
                except speculative.Error as error:
                    self.send({"error": str(error)})

        def read_request(self) -> dict:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 < size <= MAX_BODY_BYTES:
                raise ValueError(f"Send a body of 1 to {MAX_BODY_BYTES} bytes.")
            request = json.loads(self.rfile.read(size))
            # A web page can post plain text to loopback, but not JSON.
            is_json = self.headers.get_content_type() == "application/json"
            if not (
                is_json and isinstance(request, dict) and request.keys() - SETTINGS == {"text"}
            ):
                raise ValueError(f"Send application/json with text, and any of {sorted(SETTINGS)}.")
            return request

        def begin(self, status: int) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/jsonl")
            self.end_headers()

        def send(self, line: dict) -> None:
            self.wfile.write(json.dumps(line).encode() + b"\n")

    return Server(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    if len(sys.argv) != 3 or not sys.argv[2].isdecimal():
        sys.exit("usage: service.py TARGET PORT")
    try:
        server = make_server(speculative.load(sys.argv[1]), int(sys.argv[2]))
    except (speculative.Error, OSError, OverflowError) as error:
        sys.exit(f"error: {error}")
    print(f"Listening on port {server.server_port}.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()
