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
# Settings that are not implemented, each with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({},), "top_logprobs": (0,),
    "response_format": ({"type": "text"},), "tool_choice": ("auto", {"type": "auto"}),
    "parallel_tool_calls": (True,), "functions": ([],), "function_call": ("auto",),
    "modalities": (["text"],), "best_of": (1,), "echo": (False,), "suffix": ("",),
    "ignore_eos": (False,), "stop_token_ids": ([],), "use_beam_search": (False,),
    "typical_p": (1,), "skip_special_tokens": (True,), "do_sample": (), "reasoning_effort": (),
    "guided_json": (), "guided_regex": (), "guided_choice": (), "guided_grammar": (),
    "structured_outputs": (), "truncate_prompt_tokens": (), "web_search_options": (),
}  # fmt: skip
# These are for a server's bookkeeping or its speed, and change no output.
_INERT = (
    "model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "priority",
    "prediction", "prompt_cache_key", "prompt_cache_retention", "safety_identifier",
)  # fmt: skip
NAMES = (*_OPTIONS, *_UNSUPPORTED)


def of_request(request: Mapping[str, Any], has_data: bool = True) -> dict[str, Any]:
    """The request's settings for decoding. With `has_data`, an unknown field is not a setting."""
    return {
        name: value
        for name, value in request.items()
        if (name in NAMES if has_data else name not in (*FOR_PROMPT, *_INERT))
        and value is not None
        and value not in _UNSUPPORTED.get(name, ())
    }


def to_keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By the names of `generate`'s options."""
    keywords: dict[str, Any] = {}
    for name, value in settings.items():
        if name in FOR_PROMPT:
            raise Error(f"The request has {name}; add --chat, or --ignore_row_settings.")
        # As a number, `logprobs` asks for so many other tokens at each position.
        if name not in _OPTIONS or (name == "logprobs" and is_number(value) and value):
            raise Error(
                f"The request sets {name} to {excerpt(value)}, which cannot be followed; remove "
                "it, or add --ignore_row_settings."
            )
        if keywords.setdefault(option := _OPTIONS[name], value) != value:
            raise Error(f"The request sets {option} twice, once as {name}; remove one.")
    if keywords.get("top_k") == -1:  # vLLM's "off".
        keywords["top_k"] = 0
    if is_number(keywords.get("logprobs")):
        keywords["logprobs"] = True
    return keywords
