"""The TPU scripts, against a stand-in for gcloud whose "hosts" are a local folder."""

import os
import subprocess

import pytest

from tests.processes import ROOT

GCLOUD = """#!/usr/bin/env bash
case $4 in
  describe) echo "$HOSTS" ;;
  scp) cp "$5" "$HOME/${6#*:}" ;;
  ssh) cd "$HOME" && bash -c "$(sed 's/^--command=//' <<<"${!#}")" ;;
esac
"""
ECHO = '#!/usr/bin/env bash\nprintf "%s\\n" "$@"\n'


@pytest.fixture
def run(tmp_path):
    programs = {
        "bin/gcloud": GCLOUD, "bin/python3": ECHO, "speculative/.uv/bin/uv": ECHO,
        "speculative/.venv/bin/speculative": ECHO,
    }  # fmt: skip
    for name, text in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    variables = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}

    def script(name, *arguments, hosts=1):
        command = [ROOT / "scripts" / name, "tpu", "zone", *arguments]
        environment = variables | {"HOSTS": str(hosts)}
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    return script


def test_the_launcher_keeps_arguments_whole_and_joins_a_pod(run):
    text = "it's $HOME; a text"
    assert run("tpu_launch.sh", "generate", text) == ["generate", text]
    assert run("tpu_launch.sh", "generate", text, hosts=4) == [
        "generate",
        "--coordinator=auto",
        text,
    ]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="it archives the last commit")
def test_the_setup_copies_the_project_and_installs_its_extras(run, tmp_path):
    assert ".[tpu,seqio]" in run("tpu_setup.sh")
    assert (tmp_path / "speculative/setup.py").is_file()
