"""The settings beside a request's messages or prompt, as OpenAI, Anthropic and vLLM name them."""

from collections.abc import Mapping
from typing import Any

from speculative.errors import Error, excerpt
from speculative.options.validation import is_number

# These shape the prompt, so they stay with the messages.
FOR_PROMPT = (
    "tools", "documents", "system", "instructions", "chat_template_kwargs",
    "add_generation_prompt", "continue_final_message",
)  # fmt: skip
_SAME_NAME = (
    "temperature", "top_k", "top_p", "min_p", "seed", "stop", "bad_words", "repetition_penalty",
    "no_repeat_ngram_size", "max_new_tokens", "min_new_tokens", "num_return_sequences",
    "num_beams", "length_penalty", "early_stopping", "output_prefix", "logprobs",
)  # fmt: skip
_OPTIONS = {name: name for name in _SAME_NAME} | {
    "max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens", "min_tokens": "min_new_tokens",
    "stop_sequences": "stop", "n": "num_return_sequences",
}  # fmt: skip
# These fields may hold a constraint. vLLM's guided_* fields map to keys that `_constraint` reads.
_GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}
_CONSTRAINTS = ("response_format", "structured_outputs", *_GUIDED)
_ANY_OBJECT = {"type": "object"}
# Settings that are not implemented, each with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({},), "top_logprobs": (0,),
    "tool_choice": ("auto", {"type": "auto"}),
    "parallel_tool_calls": (True,), "functions": ([],), "function_call": ("auto",),
    "modalities": (["text"],), "best_of": (1,), "echo": (False,), "suffix": ("",),
    "ignore_eos": (False,), "stop_token_ids": ([],), "use_beam_search": (False,),
    "typical_p": (1,), "skip_special_tokens": (True,), "do_sample": (), "reasoning_effort": (),
    "guided_grammar": (), "truncate_prompt_tokens": (), "web_search_options": (),
}  # fmt: skip
# These are for a server's bookkeeping or its speed, and change no output.
_IGNORED = (
    "model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "priority",
    "prediction", "prompt_cache_key", "prompt_cache_retention", "safety_identifier",
)  # fmt: skip
NAMES = (*_OPTIONS, *_CONSTRAINTS, *_UNSUPPORTED)


def of_request(request: Mapping[str, Any], has_data: bool = True) -> dict[str, Any]:
    """The request's decoding settings. With `has_data`, unknown fields are taken for data."""
    return {
        name: value
        for name, value in request.items()
        if (name in NAMES if has_data else name not in (*FOR_PROMPT, *_IGNORED))
        and value is not None
        and value not in _UNSUPPORTED.get(name, ())
        and (name, _without_nulls(value)) != ("response_format", {"type": "text"})
    }


def to_keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a request's settings to `generate`'s keywords."""
    keywords: dict[str, Any] = {}
    for name, value in settings.items():
        if name in FOR_PROMPT:
            raise Error(f"The request has {name}; add --chat, or --ignore_row_settings.")
        option = _OPTIONS.get(name)
        if name in _CONSTRAINTS and (constraint := _constraint(name, value)):
            option, value = constraint
        # As a number, `logprobs` asks for so many other tokens at each position.
        if option is None or (name == "logprobs" and is_number(value) and value):
            raise Error(
                f"The request sets {name} to {excerpt(value)}, which cannot be followed; remove "
                "it, or add --ignore_row_settings."
            )
        if keywords.setdefault(option, value) != value:
            raise Error(f"The request sets {option} twice, once as {name}; remove one.")
    if keywords.get("top_k") == -1:  # vLLM's "off".
        keywords["top_k"] = 0
    if is_number(keywords.get("logprobs")):
        keywords["logprobs"] = True
    return keywords


def _constraint(name: str, value: Any) -> tuple[str, Any] | None:
    """The constraint's option and value. A row may not name a schema's file, for safety."""
    match {_GUIDED[name]: value} if name in _GUIDED else _without_nulls(value):
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return "json_schema", schema
        case {"type": "json_object", **rest} if isinstance(rest.get("schema", {}), dict):
            return "json_schema", rest.get("schema", _ANY_OBJECT)
        case {"json": dict(schema), **rest} if not rest:
            return "json_schema", schema
        case {"json": str(text), **rest} if not rest and text.lstrip().startswith("{"):
            return "json_schema", text
        case {"json_object": True, **rest} if not rest:
            return "json_schema", _ANY_OBJECT
        case {"regex": str(expression), **rest} if not rest:
            return "regex", expression
        case {"choice": [_, *_] as choices, **rest} if not rest:
            return "choices", choices
    return None


def _without_nulls(value: Any) -> Any:
    """Drops null fields, which Parquet adds to each row that lacks them."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
