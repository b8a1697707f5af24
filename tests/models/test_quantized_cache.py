import shutil
import sys

import jax
import numpy as np
import psutil
import pytest

from speculative.loading import params, quantized_cache
from speculative.loading.names import open_checkpoint
from speculative.models.model import device_bytes
from tests import tiny


@pytest.fixture
def folder(folders, tmp_path, monkeypatch):
    tiny.network(folders.flan)  # The kernels are built in the usual cache.
    monkeypatch.setenv("SPECULATIVE_CACHE", str(tmp_path))
    monkeypatch.setattr(quantized_cache, "SMALLEST_BYTES", 0)
    return shutil.copytree(folders.flan, tmp_path / "model")


def load(folder):
    return tiny.network.__wrapped__(folder, "native", "int8").params  # Read afresh each time.


def test_quantized_weights_are_saved_and_made_again_if_damaged_or_stale(
    folder, tmp_path, monkeypatch
):
    reads, read = [], params.read_params
    monkeypatch.setattr(params, "read_params", lambda *given: reads.append(1) or read(*given))

    first = load(folder)
    jax.tree.map(np.testing.assert_array_equal, load(folder), first)
    assert len(reads) == 1
    (path,) = (tmp_path / "weights").iterdir()
    whole = path.read_bytes()
    copies = [whole[:-99], whole[:50] + b"7" + whole[50:], whole[:-9] + b"damaged!!", b""]
    # These headers are still valid safetensors.
    edits = (b'"I8"', b'"U8"'), (b", 8], ", b", 4], "), (b'"index"', b'"other"')
    copies += [whole.replace(*edit, 1) for edit in edits]
    for damaged in copies:
        path.write_bytes(damaged)
        jax.tree.map(np.testing.assert_array_equal, load(folder), first)
        assert path.read_bytes() == whole
    tiny.edit_tensors(folder, lambda tensors: tensors["shared.weight"].fill(1))
    load(folder)
    assert len(reads) == 2 + len(copies)


def test_a_hub_model_s_floats_are_saved_in_the_bits_that_they_need(folder, tmp_path, monkeypatch):
    def narrow(tensors):
        for array in tensors.values():
            array.view(np.uint32)[...] &= 0xFFFF0000

    def logits(revision):
        checkpoint = open_checkpoint(str(folder))
        checkpoint.revision = revision
        model = checkpoint.load(tiny.network(folder).backend)
        return tiny.forced_logits(model, [[5, 9, 1]], [[0, 7, 8]]), device_bytes(model.params)

    tiny.edit_tensors(folder, narrow)
    expected, wide_bytes = logits(None)
    assert not (tmp_path / "weights").exists()
    logits("a commit")
    monkeypatch.setattr(params, "read_params", lambda *_: pytest.fail("It was read again."))
    np.testing.assert_array_equal(logits("a commit")[0], expected)
    (path,) = (tmp_path / "weights").iterdir()
    assert path.stat().st_size < 0.8 * wide_bytes


def test_a_cache_that_cannot_be_written_gives_a_warning(folder, tmp_path, caplog):
    first = load(folder)
    (path,) = (tmp_path / "weights").iterdir()
    path.unlink()
    path.mkdir()
    jax.tree.map(np.testing.assert_array_equal, load(folder), first)
    assert "Cannot write to the cache" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's memory maps.")
def test_mapped_weights_take_no_memory_until_used_and_outlive_their_file(folder, tmp_path):
    read, mapped = load(folder), load(folder)
    (path,) = (tmp_path / "weights").iterdir()

    def resident():
        (mapping,) = (m for m in psutil.Process().memory_maps() if m.path.startswith(str(path)))
        return mapping.rss

    assert resident() == 0
    path.unlink()
    jax.tree.map(np.testing.assert_array_equal, mapped, read)
    assert resident() > 0
