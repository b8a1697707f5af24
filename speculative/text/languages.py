"""The tokens that tell a translation model which language to read, and which to write."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

from speculative.errors import Error, excerpt, logger

MARIAN = "MarianTokenizer"
_CODE = re.compile(r"[a-z]{2,3}[_-][A-Z]\w+")  # Such as eng_Latn, en_XX and pt-BR.
_FAMILIAR = ("en", "de", "fr", "es", "spa", "zh")  # Such codes come first in a message.
_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Languages:
    """A tokenizer's language codes, and where they go. Most tokenizers have none."""

    ids: Mapping[str, int] = dataclasses.field(default_factory=dict)  # By code.
    # The index of the source language's code in an input's ids, if inputs hold one.
    source_index: int | None = None
    # The target's code is the output's first token, the decoder's start, or the input's first.
    target_place: Literal["output", "start", "input"] = "output"
    saved_source: str | None = None  # The code that the tokenizer was saved with.
    # These are the other tokens that a fine-tune added. Each may be a code or a word, so decoding
    # keeps it in the text.
    added: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def id_of(self, option: str, code: str) -> int:
        if not self.ids or (option == "source_lang" and self.source_index is None):
            raise Error(f"{option} is set, and the target's tokenizer takes none; leave it out.")
        if code not in self.ids and code not in self.added:
            self._refuse(f"The target has no {option} {excerpt(code)}", option, near=code[:2])
        return self.ids[code] if code in self.ids else self.added[code]

    def mark(self, tokens: list[int], source: str | None, target: str | None) -> list[int]:
        """Puts the language codes into the ids that the tokenizer gave for an input."""
        tokens = list(tokens)
        if source is not None or self.source_index is not None:
            token = self.id_of("source_lang", source or self._default_source)
            tokens[self.source_index or 0] = token
        if self.target_place == "input" and not self.is_code(tokens[0]):
            if target is None:
                self.refuse_without("target_lang")
            tokens.insert(0, self.id_of("target_lang", target))
        return tokens

    def is_code(self, token: int | None) -> bool:
        return token in self.ids.values() or token in self.added.values()

    def refuse_without(self, option: str) -> NoReturn:
        self._refuse(f"The target has many languages, and text needs a {option}", option)

    @functools.cached_property
    def _default_source(self) -> str:
        if self.saved_source is None:
            self.refuse_without("source_lang")
        logger.info("From the tokenizer's settings: source_lang=%s.", excerpt(self.saved_source))
        return self.saved_source

    def _refuse(self, fault: str, option: str, near: str | None = None) -> NoReturn:
        starts = [near.lower(), *_FAMILIAR] if near else _FAMILIAR
        likely = [code for start in starts for code in self.ids if code.startswith(start)]
        shown = ", ".join(list(dict.fromkeys([*likely, *self.ids]))[:_SHOWN])
        raise Error(f"{fault}; set {option} to one of its {len(self.ids)} codes, such as {shown}.")


def languages_of(auto: Any) -> Languages:
    """The languages of a transformers tokenizer."""
    kind = type(auto).__name__
    saved = auto.init_kwargs.get("src_lang")
    if kind == MARIAN:
        ids = {piece[2:-2]: auto.encoder[piece] for piece in auto.supported_language_codes}
        return Languages(ids, target_place="input") if len(ids) > 1 else Languages()
    if kind not in ("M2M100Tokenizer", "NllbTokenizer", "MBartTokenizer", "MBart50Tokenizer"):
        return Languages()
    # A fine-tune may have added languages, under any names.
    role_tokens = {*auto.special_tokens_map.values()}  # Such as the EOS and the mask.
    ids = {}
    added: dict[str, int] = {}
    for token, each in auto.added_tokens_decoder.items():
        if each.content not in role_tokens:
            code = each.content.strip("_")  # M2M100 spells de as __de__.
            is_code = each.special or _CODE.fullmatch(code) or code != each.content
            (ids if is_code else added)[code] = token
    ids |= getattr(auto, "lang_code_to_id", {})  # These need not be added tokens.
    index = 0 if auto.prefix_tokens else -1
    return Languages(ids, index, "start" if kind == "MBartTokenizer" else "output", saved, added)
