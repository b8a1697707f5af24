"""Follows transformers' generation_config.json: its settings become defaults for ours."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from speculative.errors import Error, first_line
from speculative.io.storage import read_file
from speculative.options import DECLARATIONS, Group, Inherited, Options
from speculative.options.validation import is_whole, require

Values = Mapping[str, Any]

_OPT_OUT = "add --generation_config none to leave the file out."
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}  # transformers'.
# Settings that are not implemented, each with its neutral value, by the strategy that they affect.
_UNSUPPORTED: dict[str, dict[str, object]] = {
    "always": {
        "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "sequence_bias": None,
        "guidance_scale": 1, "exponential_decay_length_penalty": None, "force_words_ids": None,
        "constraints": None, "max_time": None, "watermarking_config": None, "token_healing": False,
        "dola_layers": None, "begin_suppress_tokens": [], "forced_decoder_ids": [],
    },
    "greedy": {"penalty_alpha": 0},
    "sampling": {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None},
    "beams": {"num_beam_groups": 1, "diversity_penalty": 0},
}  # fmt: skip
# Token ids always come from the model's own file.
_TOKEN_IDS = ("eos_token_id", "decoder_start_token_id", "forced_bos_token_id",
              "forced_eos_token_id")  # fmt: skip


def follow(
    given: Values, model_file: Values, has_encoder: bool, defaults: Values | None = None
) -> Options:
    """`given` overrides the generation config, which overrides a command's `defaults`.

    `model_file` is the content of the model's file.
    """
    given = {k: v for k, v in given.items() if v is not None or k != "max_new_tokens"}
    source = given.get("generation_config", "model") or "none"
    checked = Options(generation_config=source, bad_words=given.get("bad_words", ()))
    source = os.fspath(source)
    values = (
        {} if source == "none" else model_file if source == "model" else _read(source, model_file)
    )
    values = {name: value for name, value in values.items() if value is not None}

    has_beams = values.get("num_beams", 1) != 1
    from_file = _strategy(values, given, has_beams, is_named=source not in ("model", "none"))
    if {**(defaults or {}), **from_file, **given}.get("beam_search") == "transformers":
        from_file |= _translated(values, "beams")
    from_file |= _translated(values, "controls", "sizes") | _lengths(values, given, has_encoder)
    if "bad_words" in given:
        given["bad_words"] = _bad_words(values, checked.bad_words)
    elif values.keys() & {"bad_words_ids", "suppress_tokens"}:
        from_file["bad_words"] = _bad_words(values)
    from_file = {name: value for name, value in from_file.items() if name not in given}
    totals = {
        name: from_file.pop(name) for name in ("max_length", "min_length") if name in from_file
    }
    keywords = {**(defaults or {}), **from_file, **given, "generation_config": source}
    if "max_length" in totals:
        keywords["max_new_tokens"] = None
    renormalizes = values.get("renormalize_logits") is True
    inherited = Inherited(frozenset(from_file), has_beams, renormalizes, **totals)
    try:
        options = Options.from_keywords(keywords, inherited)
    except Error as error:
        Options.check_given(given)
        if not from_file:
            raise
        raise Error(f"With the generation config's settings: {error} Or {_OPT_OUT}") from error
    _require_supported(values, options)
    return options


def _strategy(values: Values, given: Values, has_beams: bool, is_named: bool) -> dict[str, Any]:
    """Greedy decoding, sampling or beams.

    transformers' beam search and sampling defaults apply if the file turns that strategy on, or if
    the user named the file.
    """
    samples = bool(values.get("do_sample") and values.get("temperature", 1))
    excludes_beams = (
        given.get("temperature") or given.get("draft_nodes") or given.get("lenience", 1) != 1
    )
    beams = given.get("num_beams", 1 if excludes_beams else values.get("num_beams", 1))
    is_sampled = given.get("temperature", samples and given.get("num_beams", 1) == 1)
    if is_sampled and beams != 1 and not given.keys() & {"temperature", "num_beams"}:
        raise Error(
            "The generation config sets do_sample with num_beams, and sampled beams are not "
            f"implemented; set temperature or num_beams, or {_OPT_OUT}"
        )

    from_file = {"num_beams": beams} if has_beams else {}
    if has_beams or is_named:
        from_file["beam_search"] = "transformers"
    if is_sampled:
        from_file |= _SAMPLING_DEFAULTS if samples or is_named else {}
        from_file |= _translated(values, "sampling")
    count = values.get("num_return_sequences", 0)
    if is_whole(count, 1) and is_whole(beams, 1):
        from_file["num_return_sequences"] = count if is_sampled else min(count, beams)
    return from_file


def _translated(values: Values, *groups: Group) -> dict[str, Any]:
    """The file's settings for the options in these groups, by our names."""
    options = (
        (name, declaration)
        for name, declaration in DECLARATIONS.items()
        if declaration.group in groups
    )
    return {
        name: values[str(declaration.transformers_name)]
        for name, declaration in options
        if declaration.transformers_name in values
    }


def _bad_words(values: Values, given: Sequence | None = None) -> list:
    """`given` replaces the file's `bad_words_ids`. Its `suppress_tokens` always apply."""
    banned, suppressed = (values.get(name, []) for name in ("bad_words_ids", "suppress_tokens"))
    for name, listed in (("bad_words_ids", banned), ("suppress_tokens", suppressed)):
        require(f"The generation config's {name}", listed, isinstance(listed, list), "a list")
    # transformers drops a ban on EOS alone.
    eos = values.get("eos_token_id")
    ends = [[token] for token in (eos if isinstance(eos, list) else [eos])]
    words = [word for word in banned if word not in ends] if given is None else given
    return [*words, *((token,) for token in suppressed if (token,) not in words)]


def _lengths(values: Values, given: Values, has_encoder: bool) -> dict[str, Any]:
    """`max_length` and `min_length` count the start token, or without an encoder the prompt."""
    from_file: dict[str, Any] = {}
    for total, new in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if values.get(total) and new not in values and new not in given:
            name = f"The generation config's {total}"
            require(name, values[total], is_whole(values[total], 1), "a whole number")
            from_file |= {new: values[total] - 1} if has_encoder else {total: values[total]}
    settings = {**values, **from_file, **given}
    most = settings.get("max_new_tokens", 0)
    least = settings.get("min_new_tokens", 0)
    if is_whole(most, 1) and is_whole(least, 0) and least > most:
        # A flag wins over the file. Otherwise the upper limit does, as in transformers.
        from_file |= (
            {"max_new_tokens": least} if "min_new_tokens" in given else {"min_new_tokens": most}
        )
    return from_file


def _require_supported(values: Values, options: Options) -> None:
    strategy = "beams" if options.num_beams > 1 else "sampling" if options.temperature else "greedy"
    for name, off in (_UNSUPPORTED["always"] | _UNSUPPORTED[strategy]).items():
        if values.get(name, off) != off:
            raise Error(f"The generation config sets {name}, which is not implemented; {_OPT_OUT}")


def _read(path: str, model_file: Values) -> Values:
    if (content := read_file(path)) is None:
        raise Error(f"There is no file {path}; set generation_config to model, none or a file.")
    try:
        values = dict(json.loads(content).items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise Error(f"{path} is not a JSON object ({first_line(error)}); correct it.") from error
    for name in _TOKEN_IDS:
        if values.get(name) is not None and values[name] != model_file.get(name):
            raise Error(
                f"{path} sets {name} to another value than the model's own file does; remove it, "
                "or put the file in the model's folder."
            )
    return values
