"""Models on the hub, through its real client and a stand-in for its server."""

import hashlib
import http.server
import importlib.util
import json
import shutil
import threading
from pathlib import Path

import huggingface_hub.constants
import huggingface_hub.hf_api
import numpy as np
import pytest

import speculative
from speculative import Error
from speculative.loading import quantized_cache
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.names import open_checkpoint
from tests import processes

FIRST, SECOND = "1" * 40, "2" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, name, _, revision, filename = self.path.split("/", 5)
        hub = self.server
        commit = hub.branches.get(revision, revision)
        path = Path(hub.commits.get(commit, "missing"), filename)
        fault = "GatedRepo" if name in hub.gated else None if path.is_file() else "EntryNotFound"
        fault = fault if commit in hub.commits else "RevisionNotFound"
        content = b"" if fault else path.read_bytes()
        self.send_response({None: 200, "GatedRepo": 401}.get(fault, 404))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(content)))
        self.send_header(*("X-Error-Code", fault) if fault else ("ETag", digest(content)))
        self.end_headers()
        return content

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            return self.list_files()
        self.server.downloads.append(self.path)
        self.wfile.write(self.do_HEAD())

    def list_files(self):
        hub, revision = self.server, self.path.partition("/revision/")[2] or "main"
        commit = hub.branches.get(revision, revision)
        files = [{"rfilename": path.name} for path in Path(hub.commits.get(commit, "-")).glob("*")]
        self.send_response(hub.status if files else 404)
        if not files:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.end_headers()
        self.wfile.write(json.dumps({"id": "me/t5", "sha": commit, "siblings": files}).encode())

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def server(folders, tmp_path, monkeypatch):
    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.commits, hub.downloads = {FIRST: folders.t5, SECOND: folders.t5_draft}, []
    hub.branches = {"main": FIRST, "v1": FIRST}
    hub.status, hub.gated = 200, {"gated"}
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    for name, value in {
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    yield hub
    hub.shutdown()
    hub.server_close()


def tokens(target, **keywords):
    generator = speculative.load(target, "none", **keywords)
    return generator.generate(["a fox"], max_new_tokens=12)[0].tokens


@pytest.mark.slow
def test_the_latest_commit_is_used_and_offline_the_cached_one(server, folders, monkeypatch):
    first, second = tokens(folders.t5), tokens(folders.t5_draft)
    assert tokens("me/t5") == first != second
    server.branches["main"] = SECOND
    assert tokens("me/t5") == second
    assert tokens("me/t5", revision="v1") == tokens("me/t5", revision=FIRST) == first
    with pytest.raises(Error, match="me/t5 at the revision v2"):
        tokens("me/t5", revision="v2")
    with pytest.raises(Error, match="revision is for a model on the hub"):
        tokens(folders.t5, revision="v1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert tokens("me/t5") == second


@pytest.mark.parametrize("status", [429, 503])
def test_while_the_hub_fails_only_cached_models_load(server, status):
    expected, downloads = tokens("me/t5"), len(server.downloads)
    assert tokens("me/t5") == expected and len(server.downloads) == downloads
    server.status = status
    assert tokens("me/t5") == expected
    for name, revision in (("me/other", None), ("me/t5", SECOND)):
        with pytest.raises(Error, match=f"Cannot get the model {name}.*{status}"):
            tokens(name, revision=revision)


def test_a_new_commit_that_is_not_served_leaves_the_cached_one(server, monkeypatch):
    expected = tokens("me/t5")
    server.branches["main"], server.gated = SECOND, {"t5"}
    assert tokens("me/t5") == expected
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert tokens("me/t5") == expected


def test_a_new_process_names_a_model_that_is_not_cached(tmp_path):
    script = (
        "import speculative\n"
        "try: speculative.load('me/t5')\n"
        "except speculative.Error as error: print(error)"
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert "Cannot get the model me/t5" in processes.run("-c", script, environment=offline)[0]


def test_a_run_keeps_its_commit(server, cli, tmp_path):
    (tmp_path / "in.txt").write_text("a fox\nmy dog\n")
    flags = "evaluate", "--target=me/t5", "--gamma=0", "--draft=none", "--max_new_tokens=4"
    flags += "--input", tmp_path / "in.txt", "--output_dir", tmp_path / "run"
    assert cli(*flags).status == 0 and FIRST in (tmp_path / "run/config.gin").read_text()
    server.branches["main"] = SECOND
    assert cli(*flags).status == 0
    assert "The revision of me/t5 changed" in cli(*flags, "--revision=main").err


def test_an_edited_snapshot_does_not_get_its_old_int8_copy(server, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(quantized_cache, "SMALLEST_BYTES", 0)
    before = tokens("me/t5", dtype="int8")
    (weights,) = (tmp_path / "hub").rglob("model.safetensors")
    weights.write_bytes(Path(folders.t5_draft, weights.name).read_bytes())
    assert tokens("me/t5", dtype="int8") == tokens(folders.t5_draft, dtype="int8") != before


def test_a_gated_model_names_the_licence_and_the_login(server, folders, monkeypatch, caplog):
    with pytest.raises(Error, match="licence .* `hf auth login`"):
        speculative.load("me/gated")
    monkeypatch.setattr(Checkpoint, "sibling", "me/gated")
    assert speculative.load(folders.t5).drafter and "hf auth login" in caplog.text


def test_bin_files_are_refused_before_they_are_downloaded(server, folders, tmp_path, monkeypatch):
    folder = server.commits[FIRST] = shutil.copytree(folders.t5, tmp_path / "pickled")
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(np.zeros(9).tobytes())
    model, find = open_checkpoint("me/t5"), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "torch" else find(n))
    with pytest.raises(Error, match="the torch extra"):
        model.fetch()
    assert server.downloads and not any(".bin" in path for path in server.downloads)
