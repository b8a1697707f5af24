"""Several drafts in one run: their figures, their differences and the table."""

import collections
import itertools
import json

import numpy as np
import pytest

import speculative
from speculative.evaluation import evaluator, figures
from speculative.generator import Generator
from speculative.profiling import intervals
from tests import tiny

TEXTS = [" ".join(tiny.WORDS[i : i + 3]) for i in range(10)]
SETTINGS = {"gamma": 2, "max_new_tokens": 8, "temperature": 1.0}


@pytest.fixture
def compare(folders, tmp_path):
    def run(drafts=(folders.t5_draft, "random", folders.t5_draft), inputs=TEXTS, **more):
        return speculative.evaluate(folders.t5, drafts, inputs, tmp_path / "run", **SETTINGS | more)

    return run


def lines_of(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def test_each_draft_has_its_own_figures_and_its_difference(compare, folders, load, tmp_path):
    found = compare(references=TEXTS)
    assert found == json.loads((tmp_path / "run/metrics.json").read_text())
    first, worse, same = found["drafts"]
    assert [each["draft"] for each in (first, worse)] == [folders.t5_draft, "random"]
    for each in (first, worse):
        results = load(folders.t5, each["draft"]).generate(TEXTS, batch_size=1, seed=0, **SETTINGS)
        wanted = sum(len(r.tokens) for r in results) / sum(r.target_calls for r in results)
        low, high = each["tokens_per_call_interval"]
        assert low < each["tokens_per_call"] == wanted < high and each["identical"] == 1
    assert first.items() <= found.items() and not any("difference" in name for name in first)
    for name in ("tokens_per_call", "alpha", "speedup"):
        assert worse[f"{name}_difference"] == pytest.approx(worse[name] - first[name])
    assert worse["tokens_per_call_difference_interval"][1] < 0
    assert same["tokens_per_call_difference_interval"] == [0, 0]
    assert same["alpha_difference_interval"] == [0, 0] and same["bleu"] == first["bleu"]

    table = (tmp_path / "run/metrics.md").read_text()
    assert "| Draft | τ | α | Speed-up | BLEU |" in table
    assert f"| random | {worse['tokens_per_call']:.2f} ± " in table
    assert f"| random | \u2212{-worse['tokens_per_call_difference']:.2f} ± " in table
    assert r"\resultsName{t5\_draft} & +0.00" in (tmp_path / "run/metrics.tex").read_text()


def test_a_comparison_resumes_and_decodes_each_batch_once_plainly(
    compare, cli, folders, tmp_path, monkeypatch
):
    found = compare()
    before = lines_of(folder := tmp_path / "run")
    assert json.loads((folder / "run.json").read_text())["format"] == 3
    log = folder / "predictions.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:8]) + '{"index": 8, "te')
    decoded = []
    results = Generator.results

    def noted(self, prompts, options, outputs):
        decoded.append((prompts[0].index, self.draft_name if options.gamma else "plain"))
        return results(self, prompts, options, outputs)

    monkeypatch.setattr(Generator, "results", noted)
    run = cli("evaluate", "--gin_file", folder / "config.gin")
    assert run.status == 0, run.err
    names = ["plain", "random", folders.t5_draft, folders.t5_draft]
    assert sorted(decoded) == sorted(itertools.product((8, 9), names))
    assert [index for index, _ in decoded] == [8] * 4 + [9] * 4 and lines_of(folder)[:8] == before[
        :8
    ]
    resumed = json.loads(run.out)
    for name in ("tokens_per_call_difference_interval", "alpha_difference"):
        assert resumed["drafts"][1][name] == found["drafts"][1][name]

    monkeypatch.delattr(evaluator, "load_generators")
    assert compare() == resumed
    for drafts in (["random", folders.t5_draft, folders.t5_draft], folders.t5_draft):
        with pytest.raises(speculative.Error, match="holds a run whose draft is"):
            compare(drafts)
    with pytest.raises(speculative.Error, match="examples' SHA-256"):
        compare(inputs=TEXTS[1:])
    assert json.loads(cli("evaluate", "--gin_file", folder / "config.gin").out) == resumed
    before[0]["other_drafts"][1]["seconds"] = 0
    log.write_text(json.dumps(before[0]) + "\n")
    with pytest.raises(speculative.Error, match="damaged at 'other_drafts.1.seconds'"):
        compare()


def test_the_command_compares_groups_and_takes_none_and_auto(cli, folders, tmp_path):
    rows = [{"text": text, "kind": "a|b"[: 1 + 2 * (n % 2)]} for n, text in enumerate(TEXTS[:4])]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    run = cli(
        "evaluate", "--target", folders.t5, "--draft=none", "--draft=auto", "--gamma=2",
        "--input", tmp_path / "in.json", "--field=text", "--group_by=kind", "--max_new_tokens=8",
        "--output_dir", tmp_path / "run",
    )  # fmt: skip
    assert run.status == 0, run.err
    plain, chosen = json.loads(run.out)["drafts"]
    assert (plain["draft"], plain["tokens_per_call"], plain["alpha"]) == ("none", 1, None)
    assert chosen["draft"] == json.loads((tmp_path / "run/run.json").read_text())["draft"] != "auto"
    group = chosen["groups"]["a|b"]
    assert group["tokens_per_call_difference"] == group["tokens_per_call"] - 1
    assert group["examples"] == 2 and group["tokens_per_call_difference_interval"] is None
    assert r"| **a\|b** |" in (tmp_path / "run/metrics.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"drafts": []}, "list of drafts is empty"),
        ({"gamma": 0}, "nothing to compare"),
        ({"gama": 2}, "no option gama; did you mean gamma"),
        ({"inputs": []}, "list of inputs is empty"),
        ({"inputs": {"a": "b"}}, "takes a list of inputs"),
        ({"inputs": [object()]}, "give text, token ids or messages"),
        ({"references": TEXTS[1:]}, "references does not match"),
        ({"drafts": ["copy", 3]}, "draft is a int"),
    ],
)
def test_a_bad_call(compare, tmp_path, arguments, message):
    with pytest.raises(speculative.Error, match=message):
        compare(**arguments)
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_no_decoding_is_favoured_by_its_place_or_by_the_one_before(count):
    orders = [evaluator.balanced_order(count, batch) for batch in range(2 * count)]
    places = collections.Counter(pair for order in orders for pair in enumerate(order))
    follows = collections.Counter(pair for order in orders for pair in itertools.pairwise(order))
    assert list(places.values()) == [2] * count**2
    assert list(follows.values()) == [2] * (count * (count - 1))


def simulated(random, count):
    """Two drafts' records. Inputs differ in difficulty, and the machine's speed drifts.

    Each draft's expected calls and seconds are fixed shares of the tokens, which gives the truth.
    """
    tokens = random.integers(10, 60, count)
    difficulty = random.uniform(0.5, 1.5, count)
    slowdown = random.lognormal(0, 0.3, count)

    def records(share):
        calls = random.binomial(tokens, share * difficulty)
        seconds = calls * slowdown * random.gamma(100, 0.01, count)
        return [
            {"index": i, "tokens": [0] * n, "target_calls": calls[i], "seconds": seconds[i],
             "plain_length": n, "plain_seconds": n * slowdown[i], "identical": True}
            for i, n in enumerate(tokens)
        ]  # fmt: skip

    return records(0.5), records(0.4)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("count", [10, 40])
def test_the_intervals_cover_the_truth_on_simulated_runs(count, monkeypatch):
    """Plain percentiles fail this with ten inputs, and so would resampling each draft apart."""
    same_every_time = list(intervals.resamples(count))
    monkeypatch.setattr(intervals, "resamples", lambda size: same_every_time)
    random = np.random.default_rng(0)
    truth = {"tokens_per_call": 2.5, "speedup": 2.5}
    truth |= {"tokens_per_call_difference": 0.5, "speedup_difference": 0.5}
    hits = collections.defaultdict(list)
    for _ in range(500):
        first, second = simulated(random, count)
        found = figures.totals(second) | figures.speed(second, 1)
        found |= figures.differences(second, first, 1, is_spec_bench=False)
        for name, value in truth.items():
            low, high = found[f"{name}_interval"]
            hits[name].append(low <= value <= high)
    coverage = {name: np.mean(each) for name, each in hits.items()}
    assert all(0.92 <= share <= 0.98 for share in coverage.values()), coverage
