"""Two hosts agree, whatever each of them finds."""

import json
import socket

import pytest

from tests import processes, tiny


@pytest.mark.slow
def test_hosts_with_other_files_choose_and_fail_alike(tmp_path):
    # A sibling is the default only for a much larger target.
    target = tiny.write_t5(tmp_path / "target", d_model=256, d_ff=2048, num_decoder_layers=4)
    draft = tiny.write_t5(tmp_path / "draft", num_decoder_layers=1)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = []
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        arguments = "tests/devices/unlike_hosts.py", address, rank, target, draft, folder
        hosts.append(processes.start(*arguments, environment={"SPECULATIVE_CACHE": str(folder)}))
    try:
        first, second = (json.loads(processes.finish(h)[0].splitlines()[-1]) for h in hosts)
    finally:
        for host in hosts:
            host.kill()

    for case, cause in (("missing draft", "is not a folder"), ("unread target", "No space left")):
        assert cause in second[case] and first.pop(case) == f"In process 1: {second.pop(case)}"
    assert first == second
    assert "Processes 0 and 1 found different versions of run" in first["other step"]
    assert "small" in first["sibling"]
    assert first["missing sibling"] == first["unread sibling"] in ("copy", "copy,self")
    compiled, total = first["one saved"]
    assert compiled > 0 and first["both saved"] == [0, total]


@pytest.mark.slow
def test_hosts_take_up_what_they_compiled_in_the_background_together(folders, load):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = "tests/devices/compiling_hosts.py"
    hosts = [processes.start(script, address, rank, folders.llama) for rank in range(2)]
    try:
        first, second = (json.loads(processes.finish(h)[0].splitlines()[-1]) for h in hosts)
    finally:
        for host in hosts:
            host.kill()
    (alone,) = load(folders.llama, "none").generate(["a fox"], min_new_tokens=16, max_new_tokens=16)
    assert first == second and first["outputs"] == [alone.tokens] and first["jobs"]
