"""The options of decoding. Each is one field of `Options`."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from speculative.constraints import schemas
from speculative.constraints.spec import KINDS, Constraint
from speculative.errors import Error
from speculative.options.declarations import check_fields, declarations_of, option
from speculative.options.validation import (
    SWITCH,
    Domain,
    is_text,
    is_whole,
    number,
    one_of,
    require,
    suggestion,
    whole,
)

VERIFIERS = ("coupled", "token", "block", "rejection")
MAX_GAMMA = 64
MAX_BEAMS = 256
MAX_DRAFT_NODES = 255
MAX_BEAM_NODES = 8192  # The target gives logits for all of them at once.
MAX_NGRAM = 64
# The limit on the bytes of all stop strings together, and likewise of all bad words. Each byte
# takes a row of a table.
MAX_PHRASE_BYTES = 2048
MAX_ENCODER_INPUT = 16_384  # Tokens. T5 has no last position, but its time grows with the square.
ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1}  # Turns a checkpoint's beams off.
CONTINUATION_TOKENS = 256  # The default limit of an output that has no natural end.
# transformers would take these for instructions to itself, and not give them to the template.
_NOT_FOR_TEMPLATES = {
    "chat_template", "conversation", "max_length", "messages", "padding",
    "return_assistant_tokens_mask", "return_dict", "return_tensors", "sanitize_control_tokens",
    "tokenize", "tokenizer_kwargs", "truncation",
}  # fmt: skip


class SamplingParams(NamedTuple):
    """The sampling settings, with "off" as a number so that a batch can hold each in an array."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float


class Inherited(NamedTuple):
    """What came from a generation config."""

    names: frozenset[str] = frozenset()  # The options that it set.
    has_beams: bool = False
    renormalize_logits: bool = False  # Applied after the processors. It changes only beams' scores.
    # Limits that count the prompt too, for a model without an encoder.
    max_length: int | None = None
    min_length: int = 0


_FRACTION = number(lambda value: 0 < value <= 1, "above 0 and at most 1")
_LANGUAGE = Domain("text", is_text, "a language's code")


def _is_word(word: object) -> bool:
    are_ids = isinstance(word, tuple) and word != () and all(is_whole(token, 0) for token in word)
    return are_ids or is_text(word)


def _is_json_object(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _is_schema(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Mapping) or hasattr(value, "model_json_schema")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Generator.generate`."""

    gamma: int | str = option(
        "auto", "draft",
        Domain("literal", lambda value: value == "auto" or is_whole(value, 0, MAX_GAMMA),
               f"auto or a whole number from 0 to {MAX_GAMMA}"),
        "Tokens drafted for each call of the target, or auto (default).",
    )  # fmt: skip
    draft_nodes: int | None = option(
        None, "draft", whole(0, MAX_DRAFT_NODES),
        "The size of a draft tree; 0 is a chain. Default: chosen for the device.",
    )  # fmt: skip

    temperature: float = option(
        0.0, "sampling", number(lambda value: value >= 0, "0 (greedy) or more, up to 1e30"),
        "Default 0: greedy.", transformers_name="temperature", per_request=True,
    )  # fmt: skip
    top_k: int | None = option(
        None, "sampling", whole(0), "Sample among the k likeliest tokens. Default: all.",
        transformers_name="top_k", per_request=True,
    )  # fmt: skip
    top_p: float | None = option(
        None, "sampling", _FRACTION,
        "Sample among the likeliest tokens that hold this much. Default: all.",
        transformers_name="top_p", per_request=True,
    )  # fmt: skip
    min_p: float | None = option(
        None, "sampling", number(lambda value: 0 <= value <= 1, "0 to 1"),
        "Sample among tokens with this share of the top probability. Default: all.",
        transformers_name="min_p", per_request=True,
    )  # fmt: skip
    seed: int | None = option(None, "sampling", whole(0, 2**32 - 1), "Default 0.", per_request=True)
    verifier: str | Callable | None = option(
        None, "sampling", one_of(*VERIFIERS, or_function=True),
        "coupled (default), token, block or rejection.",
    )  # fmt: skip
    lenience: float = option(
        1.0,
        "sampling",
        _FRACTION,
        "Below 1, accepts more drafts and changes the output. Default 1.",
    )

    num_beams: int = option(
        1, "beams", whole(1, MAX_BEAMS), "Beam search with this many beams. Default 1: none."
    )
    draft_beams: int | None = option(
        None, "beams", whole(1, MAX_BEAMS),
        "The width of the draft's search. Default: chosen for you.",
    )  # fmt: skip
    beam_search: str = option(
        "t5x", "beams", one_of("t5x", "transformers"),
        "Whose scores and stopping rule: t5x or transformers. Default: the checkpoint's own.",
    )  # fmt: skip
    length_penalty: float | None = option(
        None, "beams", number(lambda value: abs(value) <= 10, "-10 to 10"),
        "Default: 0.6 for t5x, 1 for transformers.", transformers_name="length_penalty",
    )  # fmt: skip
    early_stopping: bool | str = option(
        False, "beams",
        Domain("literal", lambda value: isinstance(value, bool) or value == "never",
               "true, false or never"),
        "For transformers' search: true, false (default) or never.",
        transformers_name="early_stopping",
    )  # fmt: skip

    min_new_tokens: int = option(
        0, "controls", whole(0, 2**30), "The output may not end sooner. Default 0.",
        transformers_name="min_new_tokens",
    )  # fmt: skip
    repetition_penalty: float = option(
        1.0, "controls", number(lambda value: value >= 1e-30, "above 0, from 1e-30 to 1e30"),
        "Above 1, lowers the tokens that were seen. Default 1.",
        transformers_name="repetition_penalty",
    )  # fmt: skip
    no_repeat_ngram_size: int = option(
        0, "controls", whole(0, MAX_NGRAM),
        "No run of so many tokens occurs twice. Default 0: off.",
        transformers_name="no_repeat_ngram_size",
    )  # fmt: skip
    bad_words: Sequence[str | Sequence[int]] = option(
        (), "controls", Domain("texts", _is_word, "text or ids"),
        "Text that may not appear. Repeat the flag for several.", transformers_name="bad_words_ids",
    )  # fmt: skip
    stop: Sequence[str] = option(
        (), "controls", Domain("texts", is_text, "text that is not empty"),
        "Text that ends the output. Repeat the flag for several.",
        transformers_name="stop_strings", needs_text=True,
    )  # fmt: skip
    output_prefix: str = option(
        "", "controls", Domain("text", lambda value: value == "" or is_text(value), "text"),
        "Text that the output must start with.", needs_text=True,
    )  # fmt: skip
    json_schema: Any = option(
        None, "controls",
        Domain("text", _is_schema, "a file, JSON text, a dictionary or a pydantic model"),
        "A JSON schema that the output must match: a file, or JSON text.",
        per_request=True, needs_text=True,
    )  # fmt: skip
    regex: str | None = option(
        None, "controls", Domain("text", is_text, "a regular expression, as text"),
        "A regular expression that the whole output must match.", per_request=True, needs_text=True,
    )  # fmt: skip
    choices: Sequence[str] = option(
        (), "controls", Domain("texts", is_text, "text that is not empty"),
        "A text that the output may be. Repeat the flag for each.",
        per_request=True, needs_text=True,
    )  # fmt: skip
    processors: Sequence[Callable] = option(
        (), "controls", Domain(None, callable, "a function of (history, logits)"),
        "Logits processors of your own.", transformers_name="logits_processor",
    )  # fmt: skip

    max_new_tokens: int | None = option(
        None, "sizes", whole(1, 2**30),
        "Default: room for a whole answer; 256 for a bare continuation.",
        transformers_name="max_new_tokens", per_request=True,
    )  # fmt: skip
    max_input_tokens: int | None = option(
        None, "sizes", whole(1), "Cut longer inputs. Default: an input is read whole.",
        per_request=True, needs_text=True,
    )  # fmt: skip
    batch_size: int | None = option(
        None, "sizes", whole(1), "Inputs decoded together. Default: chosen for the device.",
        needs_text=True,
    )  # fmt: skip

    chat: bool = option(
        False, "prompt", SWITCH,
        "An input is a user's message, or a list of messages, for a chat model.", needs_text=True,
    )  # fmt: skip
    chat_template_kwargs: Mapping[str, Any] | None = option(
        None, "prompt", Domain("literal", _is_json_object, "a JSON object"),
        'JSON for the template, such as {"enable_thinking": false}.',
        per_request=True, needs_text=True,
    )  # fmt: skip
    source_lang: str | None = option(
        None, "prompt", _LANGUAGE, "The input's language, for NLLB, M2M100 and mBART.",
        transformers_name="src_lang", per_request=True, needs_text=True,
    )  # fmt: skip
    target_lang: str | None = option(
        None, "prompt", _LANGUAGE, "The output's language, for those and multilingual Marian.",
        transformers_name="tgt_lang", needs_text=True,
    )  # fmt: skip

    num_return_sequences: int = option(
        1, "output", whole(1, MAX_BEAMS), "Samples, or best beams, for each input. Default 1."
    )
    logprobs: bool | str = option(
        False, "output",
        Domain("switch", lambda value: value in (True, False, "sampled"), "True, False or sampled"),
        "Print JSON Lines, with the log-probability of each token.",
        transformers_name="output_scores",
    )  # fmt: skip
    generation_config: str | None = option(
        "model", "config",
        Domain("text", lambda value: isinstance(value, str | os.PathLike | None),
               "model, none, or the path of a file"),
        "The generation_config.json to follow: model (default), a file or none.",
        per_request=True, needs_text=True,
    )  # fmt: skip

    inherited: Inherited = Inherited()  # The one field that is no option.

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], inherited: Inherited | None = None) -> Self:
        for name in keywords:
            if name not in DECLARATIONS:
                raise Error(f"There is no option {name}; {remedy_for(name, DECLARATIONS)}")
        return cls(**keywords, inherited=inherited or Inherited())

    @classmethod
    def check_given(cls, keywords: Mapping[str, Any]) -> None:
        """Makes the checks that do not depend on the model's generation config."""
        depend_on_file = "num_return_sequences", "early_stopping", "length_penalty"
        cls.from_keywords({k: v for k, v in keywords.items() if k not in depend_on_file})

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in DECLARATIONS}

    def __post_init__(self) -> None:
        check_fields(self, DECLARATIONS)
        if self.length_penalty is None:
            object.__setattr__(self, "length_penalty", 0.6 if self.beam_search == "t5x" else 1.0)
        if self.json_schema is not None:  # A run then records the schema, and not a file's name.
            object.__setattr__(self, "json_schema", schemas.read(self.json_schema))
        self._check_constraint()
        self._check_chat()
        self._check_drafting()
        self._check_controls()
        self._check_beams()
        self._check_logprobs()

    # The rest of the checks are between options.

    def _check_constraint(self) -> None:
        if len(given := [kind for kind in KINDS if getattr(self, kind)]) > 1:
            raise Error(f"An output can have one constraint; leave out {' or '.join(given[:2])}.")
        schemas.require_small("regex", len(self.regex or ""))
        schemas.require_small("choices", sum(map(len, self.choices)))
        if self.json_schema:
            schemas.narrowed(self.json_schema)

    def _check_chat(self) -> None:
        variables = self.chat_template_kwargs or {}
        if reserved := variables.keys() & _NOT_FOR_TEMPLATES:
            raise Error(f"chat_template_kwargs cannot set {min(reserved)}; leave it out.")
        if variables and not self.chat:
            raise Error("chat_template_kwargs are for a chat template; add chat.")

    def _check_drafting(self) -> None:
        if self.lenience < 1 and self.chosen_verifier != "token":
            raise Error(
                f"lenience works only with the token verifier, but verifier is {self.verifier}; "
                "leave one of them out."
            )
        if self.draft_nodes and not self.allows_trees:
            raise Error(
                "draft_nodes needs greedy decoding or the coupled verifier, with no lenience and "
                "no num_beams; leave it or those out."
            )

    def _check_controls(self) -> None:
        least = self.min_new_tokens
        most = self.max_new_tokens
        wanted = f"a whole number from 0 to max_new_tokens ({most})"
        require("min_new_tokens", least, most is None or least <= most, wanted)
        for text in self.stop:
            if any(isinstance(word, str) and word in text for word in self.bad_words):
                raise Error(f"The stop string {text!r} holds one of bad_words; leave one out.")
        for name in ("bad_words", "stop"):
            texts = [text for text in getattr(self, name) if isinstance(text, str)]
            if len("".join(texts).encode()) > MAX_PHRASE_BYTES:
                raise Error(f"{name} has over {MAX_PHRASE_BYTES} bytes of text; give fewer.")
            if any(text in self.output_prefix for text in texts):
                raise Error(f"output_prefix holds text that is in {name}; leave one out.")

    def _check_beams(self) -> None:
        wanted = f"a whole number from num_beams ({self.num_beams}) to {MAX_BEAMS}"
        is_wide_enough = (self.draft_beams or MAX_BEAMS) >= self.num_beams
        require("draft_beams", self.draft_beams, is_wide_enough, wanted)
        if self.beam_search == "t5x":
            penalty = self.length_penalty or 0
            require("length_penalty", penalty, penalty >= 0, "0 to 10")
            if self.early_stopping:
                raise Error("early_stopping is transformers' rule; add beam_search=transformers.")

        count = self.num_return_sequences
        if count > self.num_beams and (self.num_beams > 1 or self.temperature == 0):
            raise Error(
                f"num_return_sequences is {count}, which needs a temperature or as many beams; "
                "set temperature above 0, or raise num_beams."
            )
        if self.num_beams == 1:
            return
        for name, off in (("temperature", 0), ("lenience", 1)):
            value = getattr(self, name)
            require(name, value, value == off, f"{off} for beam search, or leave num_beams out")
        width = self.draft_beams or self.num_beams
        if self.gamma != "auto" and width * int(self.gamma) > MAX_BEAM_NODES:
            raise Error(
                f"{width} beams with gamma {self.gamma} make a tree of over {MAX_BEAM_NODES} "
                "tokens; lower gamma, num_beams or draft_beams."
            )

    def _check_logprobs(self) -> None:
        for name in ("num_beams", "lenience"):
            if self.logprobs == "sampled" and getattr(self, name) != 1:
                raise Error(
                    f"With {name}, tokens are not drawn from the distribution that logprobs="
                    f'"sampled" gives; leave {name} out, or set logprobs=True.'
                )

    @property
    def constraint(self) -> Constraint | None:
        given = (Constraint(kind, getattr(self, kind)) for kind in KINDS)  # type: ignore[arg-type]
        return next((each for each in given if each.source), None)

    @property
    def chosen_verifier(self) -> str | Callable:
        return self.verifier or ("token" if self.lenience < 1 else "coupled")

    @property
    def allows_trees(self) -> bool:
        """Trees are exact only if the target's token at each node does not depend on the draft."""
        return not self.depends_on_draft and self.num_beams == 1

    @property
    def depends_on_draft(self) -> bool:
        """Whether a seed's tokens change with the drafter and γ."""
        is_fixed = self.temperature == 0 or self.chosen_verifier == "coupled"
        return not is_fixed or self.lenience < 1

    @property
    def samples(self) -> int:
        """The rows that each input takes in a batch."""
        return self.num_return_sequences if self.num_beams == 1 else 1

    @property
    def sampling(self) -> SamplingParams:
        return SamplingParams(self.temperature, self.top_k or 0, self.top_p or 1, self.min_p or 0)

    @property
    def batch_settings(self) -> dict[str, Any]:
        """The settings that requests must have in common to share a compiled loop."""
        shared = {k: v for k, v in self.keywords.items() if not DECLARATIONS[k].per_request}
        # Greedy decoding is the coupled verifier without noise.
        verifier = self.chosen_verifier if self.temperature else "coupled"
        objects = {"verifier": verifier, "processors": [*map(id, self.processors)]}
        inherited = self.inherited.min_length, self.inherited.renormalize_logits
        return shared | objects | {"inherited": inherited, "is_constrained": bool(self.constraint)}

    def idle_settings(self) -> list[str]:
        """The sampling options that are set, but that greedy decoding ignores."""
        off = {"top_k": 0, "top_p": 1, "min_p": 0}
        named = [name for name in off if getattr(self, name) not in (None, off[name])]
        return named if self.temperature == 0 else []


DECLARATIONS = declarations_of(Options)
# transformers' arguments that are no option of ours under another name.
_REMEDIES = {
    "do_sample": "set temperature above 0 to sample.",
    "max_length": "use max_new_tokens.",
    "min_length": "use min_new_tokens.",
    "assistant_model": "load the target with a draft.",
}


def overridden(given: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides a call's keywords with one input's, whose constraint replaces any other kind."""
    replaced = KINDS if any(own.get(kind) not in (None, (), []) for kind in KINDS) else ()
    return {**{name: value for name, value in given.items() if name not in replaced}, **own}


def remedy_for(unknown: str, known: Iterable[str]) -> str:
    """The remedy for an unknown option, which may be a transformers name or a misspelling."""
    ours = {
        each.transformers_name: f"use {name}."
        for name, each in DECLARATIONS.items()
        if name in known
    }
    return _REMEDIES.get(unknown) or ours.get(unknown) or suggestion(unknown, known)
