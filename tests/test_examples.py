import http.client
import json
import re
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def tokens_per_call(printed):
    assert "The same tokens as plain decoding: True" in printed
    return float(re.search(r"each call: (.+)", printed)[1])


def test_a_flax_model(example):
    assert tokens_per_call(example("flax_model.py")) > 1.5


def test_a_verifier(example):
    verdicts = re.findall(r"(\w+): (.*exact)", example("own_verifier.py"))
    assert verdicts == [("cautious", "exact"), ("careless", "not exact")]


def test_medusa_heads_learn_from_the_target_s_states(example, folders, tmp_path):
    (tmp_path / "texts").write_text("a fox\nthe lazy dog\nseven wizards\n" * 7)
    flags = tmp_path / "texts", "--target", folders.t5, "--prefix=", "--steps"
    untrained, trained = (tokens_per_call(example("medusa.py", *flags, n)) for n in (0, 150))
    assert untrained < 1.5 < 2.5 < trained


def test_the_service_streams_each_client_its_own_answer(folders, load):
    generator = load(folders.llama, "none")
    server = runpy.run_path(str(ROOT / "examples/service.py"))["make_server"](generator, 0)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def ask(request):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("POST", "/", json.dumps(request), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, [json.loads(line) for line in response]

    settings = [{"temperature": 1.0, "seed": seed, "max_new_tokens": 9} for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(ask, [{"text": "a fox"} | own for own in settings]))
    for own, (status, (*pieces, last)) in zip(settings, answers, strict=True):
        (alone,) = generator.generate(["a fox"], **own)
        assert status == 200 and last["result"]["tokens"] == alone.tokens
        assert "".join(line["piece"] for line in pieces) == alone.text
    with ThreadPoolExecutor(64) as pool:
        crowd = list(pool.map(ask, [{"text": "a fox"} | settings[0]] * 64))
    expected = answers[0][1][-1]["result"]["tokens"]
    assert [lines[-1]["result"]["tokens"] for _, lines in crowd] == [expected] * 64
    for wrong in ([], {"text": "a", "top_p": 7}, {"text": "a", "generation_config": "a.json"}):
        status, (answer,) = ask(wrong)
        assert status == 400 and answer["error"]
    server.shutdown()
    server.server_close()


def test_reinforcement_raises_the_reward_and_self_follows(example, folders):
    printed = example("reinforce.py", "--target", folders.flan, "--learning_rate", 3e-3)
    first, *_, last = ([*map(float, line.split()[1:4])] for line in printed.splitlines()[1:])
    reward, own, fixed = last
    assert reward > first[0] and own > 0.8 > 0.5 > fixed
