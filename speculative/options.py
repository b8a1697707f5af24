"""The settings of loading and decoding, checked before anything heavy is imported."""

import dataclasses
import difflib
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from speculative.errors import Error, excerpt

VERIFIERS = ("coupled", "token", "block", "rejection")
KERNELS = ("auto", "native", "xla")
DTYPES = ("float32", "bfloat16", "int8")
BEAM_SEARCHES = ("t5x", "transformers")
MAX_GAMMA = 64
MAX_BEAMS = 256
MAX_DRAFT_NODES = 255
MAX_BEAM_NODES = 8192  # The target gives logits for all of them at once.
MAX_NGRAM = 64
_MOST_NEW_TOKENS = 2**30
MAX_PHRASE_BYTES = 2048  # Of all stop strings, or of all bad words. Each byte is a row of a table.
MAX_ENCODER_INPUT = 16_384  # Tokens. T5 has no last position, but its time grows with the square.
CONTINUATION_TOKENS = 256  # The default limit of an output that has no natural end.
# A generation config may supply what these depend on.
_COMPLETED_BY_A_FILE = ("num_return_sequences", "early_stopping", "length_penalty")
# transformers would take these for instructions to itself, and not give them to the template.
_NOT_FOR_TEMPLATES = {
    "chat_template", "conversation", "max_length", "messages", "padding",
    "return_assistant_tokens_mask", "return_dict", "return_tensors", "sanitize_control_tokens",
    "tokenize", "tokenizer_kwargs", "truncation",
}  # fmt: skip
_SURROGATE = re.compile("[\ud800-\udfff]")


def suggestion(name: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt name."""
    known = sorted(known)
    close = known if len(known) == 1 else difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}."


def require(name: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise Error(f"{name} is {excerpt(value)}; set it to {wanted}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(
        name, value, isinstance(value, str) and value in choices, f"one of {', '.join(choices)}"
    )


def is_whole(value: Any, least: int, most: float = 2**31 - 1) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and least <= value <= most


def require_whole(name: str, value: object, least: int, most: int = 2**31 - 1) -> None:
    require(name, value, is_whole(value, least, most), f"a whole number from {least} to {most}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def placement_of(load: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `load`'s keywords that say where the weights go."""
    return {name: load[name] for name in ("kernels", "dtype", "model_parallel") if name in load}


def check_placement(
    kernels: str = "auto", dtype: str | None = None, model_parallel: int | None = None
) -> None:
    require_choice("kernels", kernels, KERNELS)
    if dtype is not None:
        require_choice("dtype", dtype, DTYPES)
    if model_parallel is not None:
        require_whole("model_parallel", model_parallel, 1)


class Inherited(NamedTuple):
    """What came from a generation config."""

    names: frozenset[str] = frozenset()  # Of the options that it set.
    has_beams: bool = False
    # Limits that count the prompt too, for a model without an encoder.
    max_length: int | None = None
    min_length: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Generator.generate`, which are also flags and gin names."""

    # How tokens are drafted and verified.
    gamma: int | str = "auto"
    draft_nodes: int | None = None
    draft_beams: int | None = None
    verifier: str | Callable | None = None
    lenience: float = 1.0
    # How they are chosen.
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None  # None is 0, but for a generator's later calls.
    num_return_sequences: int = 1
    num_beams: int = 1
    beam_search: str = "t5x"
    length_penalty: float | None = None  # Each kind of search has its own default.
    early_stopping: bool | str = False
    # What the output may be.
    max_new_tokens: int | None = None  # None leaves each prompt its own default.
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words: Sequence[str | Sequence[int]] = ()
    stop: Sequence[str] = ()
    output_prefix: str = ""
    processors: Sequence[Callable] = ()
    # The rest.
    generation_config: str | None = "model"  # Where defaults were taken from.
    logprobs: bool = False
    chat: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    max_input_tokens: int | None = None  # None refuses a long input, and never cuts it.
    batch_size: int | None = None

    inherited: Inherited = Inherited()  # The one field that is no keyword.

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name != "inherited"]

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], inherited: Inherited | None = None) -> Self:
        for name in keywords:
            if name not in cls.names():
                remedy = OUR_NAME_FOR.get(name) or suggestion(name, cls.names())
                raise Error(f"There is no option {name}; {remedy}")
        return cls(**keywords, inherited=inherited or Inherited())

    @classmethod
    def check_given(cls, keywords: Mapping[str, Any]) -> None:
        """Raises for what is wrong whatever the model's generation config holds."""
        cls.from_keywords({k: v for k, v in keywords.items() if k not in _COMPLETED_BY_A_FILE})

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.names()}

    def __post_init__(self) -> None:
        for name in ("bad_words", "stop", "processors"):
            object.__setattr__(self, name, _as_tuple(getattr(self, name)))
        if self.length_penalty is None:
            object.__setattr__(self, "length_penalty", 0.6 if self.beam_search == "t5x" else 1.0)
        for name in ("max_input_tokens", "batch_size"):
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name), 1)
        for name in ("logprobs", "chat"):
            require(
                name, getattr(self, name), getattr(self, name) in (True, False), "True or False"
            )
        self._check_template_variables()
        self._check_sampling()
        self._check_drafting()
        self._check_controls()
        self._check_beams()

    def _check_template_variables(self) -> None:
        if (variables := self.chat_template_kwargs) is None:
            return
        holds = isinstance(variables, Mapping) and all(isinstance(key, str) for key in variables)
        wanted = 'a JSON object, such as {"enable_thinking": false}'
        require("chat_template_kwargs", variables, holds, wanted)
        if reserved := variables.keys() & _NOT_FOR_TEMPLATES:
            raise Error(f"chat_template_kwargs cannot set {min(reserved)}; leave it out.")
        if variables and not self.chat:
            raise Error("chat_template_kwargs are for a chat template; add chat.")

    def _check_sampling(self) -> None:
        temperature_holds = _is_number(self.temperature) and self.temperature >= 0
        require("temperature", self.temperature, temperature_holds, "0 (greedy) or more")
        if self.top_k is not None:
            require("top_k", self.top_k, is_whole(self.top_k, 0), "a whole number, or 0 for off")
        top_p = 1.0 if self.top_p is None else self.top_p
        for name, share in (("top_p", top_p), ("lenience", self.lenience)):
            require(name, share, _is_number(share) and 0 < share <= 1, "above 0 and at most 1")
        if self.min_p is not None:
            require("min_p", self.min_p, _is_number(self.min_p) and 0 <= self.min_p <= 1, "0 to 1")
        if self.seed is not None:
            require_whole("seed", self.seed, 0, 2**32 - 1)

    def _check_drafting(self) -> None:
        gamma_holds = self.gamma == "auto" or is_whole(self.gamma, 0, MAX_GAMMA)
        require("gamma", self.gamma, gamma_holds, f"auto or a whole number from 0 to {MAX_GAMMA}")
        if self.verifier is not None and not callable(self.verifier):
            require_choice("verifier", self.verifier, VERIFIERS)
        if self.lenience < 1 and self.chosen_verifier != "token":
            raise Error(
                f"lenience works only with the token verifier, but verifier is {self.verifier}; "
                "leave one of them out."
            )
        if self.draft_nodes is not None:
            require_whole("draft_nodes", self.draft_nodes, 0, MAX_DRAFT_NODES)
        if self.draft_nodes and not self.allows_trees:
            raise Error(
                "draft_nodes needs greedy decoding or the coupled verifier, with no lenience and "
                "no num_beams; leave it or those out."
            )

    def _check_controls(self) -> None:
        most = _MOST_NEW_TOKENS if self.max_new_tokens is None else self.max_new_tokens
        require_whole("max_new_tokens", most, 1, _MOST_NEW_TOKENS)
        fits = is_whole(self.min_new_tokens, 0, most)
        wanted = f"a whole number from 0 to max_new_tokens ({most})"
        require("min_new_tokens", self.min_new_tokens, fits, wanted)
        penalty = self.repetition_penalty
        require("repetition_penalty", penalty, _is_number(penalty) and penalty > 0, "above 0")
        require_whole("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, MAX_NGRAM)
        for processor in self.processors:
            holds = callable(processor)
            require("A processor", processor, holds, "a function of (history, logits)")
        prefix = self.output_prefix
        require("output_prefix", prefix, prefix == "" or _is_text(prefix), "text")
        for word in self.bad_words:
            are_ids = isinstance(word, tuple) and all(is_whole(token, 0) for token in word)
            require("A bad word", word, _is_text(word) or (are_ids and word != ()), "text or ids")
        for text in self.stop:
            require("A stop string", text, _is_text(text), "text that is not empty")
            if any(isinstance(word, str) and word in text for word in self.bad_words):
                raise Error(f"The stop string {text!r} holds one of bad_words; leave one out.")
        for name in ("bad_words", "stop"):
            texts = [text for text in getattr(self, name) if isinstance(text, str)]
            if len("".join(texts).encode()) > MAX_PHRASE_BYTES:
                raise Error(f"{name} has over {MAX_PHRASE_BYTES} bytes of text; give fewer.")
            if any(text in prefix for text in texts):
                raise Error(f"output_prefix holds text that is in {name}; leave one out.")

    def _check_beams(self) -> None:
        require_whole("num_beams", self.num_beams, 1, MAX_BEAMS)
        require_choice("beam_search", self.beam_search, BEAM_SEARCHES)
        if self.draft_beams is not None:
            holds = is_whole(self.draft_beams, self.num_beams, MAX_BEAMS)
            wanted = f"a whole number from num_beams ({self.num_beams}) to {MAX_BEAMS}"
            require("draft_beams", self.draft_beams, holds, wanted)
        penalty, least = self.length_penalty, 0 if self.beam_search == "t5x" else -10
        holds = _is_number(penalty) and least <= penalty <= 10  # type: ignore[operator]
        require("length_penalty", penalty, holds, f"{least} to 10")
        early = self.early_stopping
        holds = isinstance(early, bool) or early == "never"
        require("early_stopping", early, holds, "true, false or never")
        if early and self.beam_search == "t5x":
            raise Error("early_stopping is transformers' rule; add beam_search=transformers.")

        count = self.num_return_sequences
        require_whole("num_return_sequences", count, 1, MAX_BEAMS)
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

    @property
    def chosen_verifier(self) -> str | Callable:
        return self.verifier or ("token" if self.lenience < 1 else "coupled")

    @property
    def allows_trees(self) -> bool:
        """They are exact where the target's token at each node is fixed in advance."""
        is_fixed = self.temperature == 0 or self.chosen_verifier == "coupled"
        return is_fixed and self.lenience == 1 and self.num_beams == 1

    @property
    def samples(self) -> int:
        """The rows that each input takes in a batch."""
        return self.num_return_sequences if self.num_beams == 1 else 1

    def idle_settings(self) -> list[str]:
        """Those that are set, and that greedy decoding ignores."""
        off = {"top_k": 0, "top_p": 1, "min_p": 0}
        named = [name for name in off if getattr(self, name) not in (None, off[name])]
        return named if self.temperature == 0 else []


# What to say to someone who uses one of transformers' names.
OUR_NAME_FOR = {
    "do_sample": "set temperature above 0 to sample.",
    "max_length": "use max_new_tokens.",
    "min_length": "use min_new_tokens.",
    "bad_words_ids": "use bad_words, which takes lists of ids too.",
    "stop_strings": "use stop.",
    "logits_processor": "use processors.",
    "output_scores": "use logprobs.",
    "assistant_model": "load the target with a draft.",
}


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != "" and not _SURROGATE.search(value)


def _as_tuple(values: object) -> tuple:
    """One value stands for a list of one."""
    if not isinstance(values, list | tuple):
        return () if values is None else (values,)
    return tuple(tuple(value) if isinstance(value, list) else value for value in values)
