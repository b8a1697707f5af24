"""A checkpoint decodes as it was saved, and flags win."""

import json
import shutil

import pytest

import speculative
from speculative import Error
from speculative.loading.generation_config import follow
from speculative.options import Options

BEAMS = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True}
THEIR_BEAMS = BEAMS | {"beam_search": "transformers"}
NO_BEAMS = THEIR_BEAMS | {"num_beams": 1}
SAMPLING = {"do_sample": True, "top_p": 0.9}


@pytest.mark.parametrize(
    ("saved", "given", "expected"),
    [
        (BEAMS, {}, THEIR_BEAMS),
        (BEAMS, {"num_beams": 2}, THEIR_BEAMS | {"num_beams": 2}),
        (BEAMS, {"beam_search": "t5x"}, {"num_beams": 4}),
        (BEAMS, {"temperature": 0.5}, NO_BEAMS | {"temperature": 0.5}),
        (BEAMS, {"lenience": 0.5}, NO_BEAMS | {"lenience": 0.5}),
        (BEAMS, {"draft_nodes": 7}, NO_BEAMS | {"draft_nodes": 7}),
        (BEAMS | {"num_return_sequences": 2}, {"num_beams": 1}, NO_BEAMS),
        (BEAMS, {"generation_config": "none"}, {"generation_config": "none"}),
        (BEAMS, {"generation_config": None}, {"generation_config": "none"}),
        # A stock model's file turns nothing on, so nothing of transformers' comes along.
        ({"eos_token_id": 1}, {"num_beams": 4}, {"num_beams": 4}),
        ({"eos_token_id": 1}, {"temperature": 1.0}, {"temperature": 1.0}),
        ({"top_p": 0.9, "typical_p": 0.5}, {}, {}),
        ({"top_p": 0.9}, {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.9}),
        (SAMPLING, {}, {"temperature": 1.0, "top_k": 50, "top_p": 0.9}),
        (SAMPLING, {"temperature": 0.0}, {}),
        (SAMPLING | {"temperature": 0}, {}, {}),
        ({"suppress_tokens": [7]}, {"bad_words": "a"}, {"bad_words": ["a", [7]]}),
        (SAMPLING, {"num_beams": 2}, {"num_beams": 2}),
        ({"max_length": 20, "min_length": 5}, {}, {"max_new_tokens": 19, "min_new_tokens": 4}),
        ({"max_length": 20}, {"max_new_tokens": None}, {"max_new_tokens": 19}),
        ({"max_length": 20, "max_new_tokens": 30}, {}, {"max_new_tokens": 30}),
        ({"min_length": 9}, {"max_new_tokens": 3}, {"max_new_tokens": 3, "min_new_tokens": 3}),
        ({"max_length": 9}, {"min_new_tokens": 30}, {"max_new_tokens": 30, "min_new_tokens": 30}),
        ({"bad_words_ids": [[1], [5]], "eos_token_id": 1}, {}, {"bad_words": [[5]]}),
    ],
)
def test_what_holds(saved, given, expected):
    assert follow(given, saved, has_encoder=True).keywords == Options(**expected).keywords


def test_a_named_file_is_decoded_as_by_transformers(tmp_path):
    (path := tmp_path / "other.json").write_text('{"no_repeat_ngram_size": 2}')
    options = follow({"generation_config": path, "temperature": 1.0}, BEAMS, has_encoder=True)
    assert (options.no_repeat_ngram_size, options.top_k, options.num_beams) == (2, 50, 1)


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        (SAMPLING | {"typical_p": 0.5}, "typical_p"),
        (SAMPLING | BEAMS, "do_sample with num_beams"),
        (BEAMS | {"num_beam_groups": 2}, "num_beam_groups"),
        ({"penalty_alpha": 0.6}, "penalty_alpha"),
        ({"sequence_bias": [[[5], 1.0]]}, "sequence_bias"),
        ({"num_beams": "four"}, "num_beams is 'four'"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_the_way_out(saved, named):
    with pytest.raises(Error, match=f"{named}.*--generation_config none"):
        follow({}, saved, has_encoder=True)


def saved_with(source, folder, **settings):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_the_command_follows_the_file_until_a_flag_excludes_beams(cli, folders, load, tmp_path):
    folder = saved_with(folders.t5, tmp_path / "model", **BEAMS, max_length=8)

    def decode(*flags):
        run = cli("generate", "--target", folder, "--draft=copy", "--json", *flags, "a")
        return json.loads(run.out), run.err

    (expected,) = load(folders.t5, "none").generate(["a"], max_new_tokens=7, **THEIR_BEAMS)
    result, said = decode()
    assert result["tokens"] == expected.tokens and len(result["beams"]) == 4
    assert "warning: The output for input 1 ends at the generation config's limit of 7" in said
    assert "warning" not in decode("--max_new_tokens=3")[1]
    for flag in ("--trace", "--temperature=1", "--generation_config=none"):
        assert "beams" not in decode(flag)[0]


def test_without_an_encoder_the_saved_lengths_count_the_prompt(folders, tmp_path):
    prompts = [[65] * 4, [66] * 9]
    generator = speculative.load(saved_with(folders.gpt2, tmp_path / "a", max_length=12), "none")
    results = generator.generate(prompts)
    assert [len(result.tokens) for result in results] == [8, 3]
    with pytest.raises(Error, match="fill the generation config's max_length of 12"):
        generator.generate([[65] * 12])

    first = results[0].tokens[0]
    folder = saved_with(folders.gpt2, tmp_path / "b", min_length=6, eos_token_id=first)
    (result,) = speculative.load(folder, "none").generate(prompts[:1], max_new_tokens=9)
    assert first not in result.tokens[:2] and len(result.tokens) > 2
