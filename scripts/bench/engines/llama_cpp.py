"""llama.cpp's server on loopback, with bfloat16 weights, and its draft in Q8_0.

LLAMA_CPP names its source folder, in which build/bin/llama-server was built for this CPU.
"""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from bench.engines import Engine, Rows

_DRAFT_TOKENS = 5


def _converted(model: str, precision: str) -> str:
    import huggingface_hub

    path = Path(os.environ["BENCHMARK_CACHE"], f"{Path(model).name}-{precision}.gguf")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        files = ["*.json", "*.safetensors", "*.txt"]
        folder = huggingface_hub.snapshot_download(model, allow_patterns=files)
        converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
        partial = f"{path}.part"
        flags = "--outtype", precision, "--outfile", partial
        subprocess.run([sys.executable, converter, folder, *flags], check=True)
        os.rename(partial, path)
    return str(path)


class Runner(Engine):
    def __init__(self, target: str, draft: str | None = None, caches_prompts: bool = False) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._caches_prompts = caches_prompts
        flags = {"model": _converted(target, "bf16"), "host": "127.0.0.1", "port": port}
        flags |= {"threads": os.environ["OMP_NUM_THREADS"], "ctx-size": 2048, "parallel": 1}
        if draft:
            flags |= {"model-draft": _converted(draft, "q8_0"), "spec-type": "draft-simple"}
            flags |= {"spec-draft-n-max": _DRAFT_TOKENS}
        arguments = [text for name, value in flags.items() for text in (f"--{name}", str(value))]
        program = Path(os.environ["LLAMA_CPP"], "build/bin/llama-server")
        server = subprocess.Popen([program, *arguments], stderr=subprocess.DEVNULL)
        atexit.register(server.terminate)
        self.pid = server.pid
        while server.poll() is None:
            with contextlib.suppress(OSError):
                self._ask("health")
                return
            time.sleep(0.1)
        raise SystemExit(f"{program} stopped; run it alone to see why.")

    def generate(self, inputs: Rows, limit: int) -> Rows:
        how = {"n_predict": limit, "temperature": 0, "return_tokens": True}
        how |= {"cache_prompt": self._caches_prompts}
        how |= {k: v for k, v in self.options.items() if k in ("grammar", "json_schema")}
        return [self._ask("completion", prompt=ids, **how)["tokens"] for ids in inputs]

    def _ask(self, path: str, **fields: Any) -> Any:
        body = json.dumps(fields).encode() if fields else None
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self._url}/{path}", body) as answer:
            return json.load(answer)
