"""Turns a user's inputs into the token ids that a model reads, each with its length limit."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeAlias

from speculative.engine.request import Prompt
from speculative.engine.rules_builder import RulesBuilder
from speculative.errors import Error, excerpt, logger
from speculative.io.inputs.records import INPUT_VERSION
from speculative.loading.target import Target
from speculative.models.config import ModelConfig, SpecialTokens
from speculative.options import CONTINUATION_TOKENS, MAX_ENCODER_INPUT, Options
from speculative.options.validation import is_whole
from speculative.text.chat import (
    Conversation,
    common_prefix_length,
    is_conversation,
    truncate_conversation,
)
from speculative.text.languages import Languages
from speculative.text.tokenizer import Tokenizer

Parsed: TypeAlias = Conversation | str | list[int]

# Output tokens per input token. A byte model's translation into Hindi or Thai takes three.
_OUTPUT_GROWTH = 4


@dataclasses.dataclass(frozen=True)
class InputProcessor:
    """Tokenizes, checks and truncates inputs. A `label` names an input in error messages."""

    config: ModelConfig
    tokenizer: Tokenizer | None
    version: int = INPUT_VERSION  # Older only for stored work that is resumed.

    @classmethod
    def of(cls, target: Target, version: int = INPUT_VERSION) -> Self:
        return cls(target.checkpoint.config, target.tokenizer, version)

    def prompt(self, index: int, given: Any, options: Options, label: str = "") -> Prompt:
        label = label or f"Input {index + 1}"
        parsed = _parse(given, label, options.chat, options.chat_template_kwargs)
        whole = self.read(index, parsed, options, label)
        if isinstance(given, str) and self._has_unknown(given, whole.tokens):
            logger.warning("%s has characters that the model's vocabulary cannot represent.", label)
        prompt = self.with_output_prefix(whole, parsed, options)
        prompt = self.fitted(prompt, parsed, options, label)
        if prompt.truncated:
            lengths = len(whole.tokens), len(prompt.tokens)
            logger.info("%s is cut from %d tokens to %d (max_input_tokens).", label, *lengths)
        return self.with_limit(prompt, options, label)

    def scored(
        self, given: Any, output: object, options: Options, labels: tuple[str, str]
    ) -> tuple[Prompt, list[int]]:
        """Encodes a pair to score. An encoder-decoder's output text gets EOS, as labels do."""
        label, output_label = labels
        config = self.config
        given = _parse(given, label, options.chat, options.chat_template_kwargs)
        prompt = self.read(0, given, options, label)
        if not isinstance(output, str):
            tokens = _as_list(output, output_label)
        elif config.has_encoder:
            tokens = self._labels(output, options, output_label)
        else:
            prompt = self._followed_by(output, prompt, given, output_label)
            prompt, tokens = prompt._replace(forced=()), list(prompt.forced)
        self._require_ids(tokens, output_label)
        prompt = self.fitted(prompt, given, options, label)
        if len(tokens) + (1 if config.has_encoder else len(prompt.tokens)) > config.max_positions:
            raise Error(
                f"{output_label} overruns the model's {config.max_positions} positions; cut it."
            )
        return prompt, tokens

    def tokens(self, given: Any, label: str, chat: bool = False) -> list[int]:
        return self._encode(_parse(given, label, chat), label) or self._empty_input()

    def output_tokens(self, given: Any, label: str) -> list[int]:
        """Encodes a whole text as an output. Marian tokenizes outputs and inputs differently."""
        if isinstance(given, str) and self.config.has_encoder:
            return self._tokenizer_for(given, label).encode_output(given, whole=True)
        return self.tokens(given, label)

    def read(self, index: int, given: Any, options: Options, label: str) -> Prompt:
        """Encodes a whole input. Text gets its BOS, EOS or language; ids are used as given."""
        given = _parse(given, label, options.chat, options.chat_template_kwargs)
        tokens = self._encode(given, label)
        special = self._special(options)
        if not isinstance(given, list):
            tokens = self._languages.mark(tokens, options.source_lang, options.target_lang)
            self._require_target_language(special)
            self._require_ids([*tokens, *self.forced_first(options)], label)
        start = None if special.start == self.config.special.start else special.start
        is_open = given.is_continued if isinstance(given, Conversation) else self._has_text(tokens)
        continues = is_open and not self.config.has_encoder
        return Prompt(index, tokens or self._empty_input(), False, continues=continues, start=start)

    def forced_first(self, options: Options) -> list[int]:
        """The token that every output starts with, such as BART's BOS or a language, if any."""
        token = self._special(options).forced_first
        return [token] if token is not None and self.config.has_encoder else []

    def with_output_prefix(self, prompt: Prompt, given: Any, options: Options) -> Prompt:
        if not (text := options.output_prefix):
            return prompt
        given = _parse(given, "The input", options.chat, options.chat_template_kwargs)
        prompt = self._followed_by(text, prompt, given, "output_prefix")
        assert self.tokenizer is not None
        if self._has_unknown(text, prompt.forced):
            raise Error("output_prefix has characters that the model cannot write; leave them out.")
        if ends := {*self.config.special.stop, self.tokenizer.eos} & set(prompt.forced):
            piece = self.tokenizer.pieces[min(filter(None, ends), default=0)]
            raise Error(f"output_prefix holds {piece}, which ends an output; leave it out.")
        prompt = prompt._replace(forced=[*self.forced_first(options), *prompt.forced])
        if len(prompt.forced) >= (positions := self.config.max_positions) - 1:
            raise Error(f"output_prefix fills the model's {positions} positions; cut it.")
        return prompt

    def most_tokens(self, options: Options, forced: int = 0) -> int:
        """The longest input that fits beside `forced` tokens of an output prefix."""
        positions = self.config.max_positions
        if self.config.has_encoder:
            return min(options.max_input_tokens or MAX_ENCODER_INPUT, positions)
        return min(options.max_input_tokens or positions, positions - 1 - forced)

    def fitted(self, prompt: Prompt, given: Any, options: Options, label: str) -> Prompt:
        """Truncates a long input if `max_input_tokens` is set, and otherwise refuses it."""
        tokens = prompt.tokens
        most = self.most_tokens(options, len(prompt.forced))
        if len(tokens) <= most:
            return prompt
        if options.max_input_tokens is None:
            limit = "limit of" if self.config.has_encoder else "model's room for"
            raise Error(
                f"{label} has {len(tokens)} tokens, over the {limit} {most}; split it, or set "
                "--max_input_tokens to cut it."
            )
        given = _parse(given, label, options.chat, options.chat_template_kwargs)
        if isinstance(given, Conversation):
            kept = truncate_conversation(given, lambda chat: self._encode(chat, label), most)
        elif not self.config.has_encoder:
            kept = self._cut_prompt(tokens, most)
        elif isinstance(given, str):
            kept = self._cut_text(tokens, most)
        else:
            kept = tokens[:most]
        return prompt._replace(tokens=kept, truncated=True)

    def with_limit(self, prompt: Prompt, options: Options, label: str) -> Prompt:
        """Sets the output's constraint, and its limit for when `max_new_tokens` is not given."""
        length = len(prompt.tokens) + len(prompt.forced)
        if saved := options.inherited.max_length:
            if (limit := saved - length) < 1:
                raise Error(
                    f"{label} has {length} tokens, which fill the generation config's max_length "
                    f"of {saved}; set --max_new_tokens, or --generation_config none."
                )
        elif self.config.has_encoder and options.chat:
            limit = min(self.config.max_positions, MAX_ENCODER_INPUT)
        elif self.config.has_encoder:
            limit = max(CONTINUATION_TOKENS, _OUTPUT_GROWTH * len(prompt.tokens))
        elif options.chat:
            limit = self.config.max_positions - length
        else:
            limit = CONTINUATION_TOKENS
        config = self.config
        rules = RulesBuilder(config.special, config.vocab_size, self.tokenizer, config.has_encoder)
        read = 1 + len(prompt.forced) if config.has_encoder else length
        if (table := rules.constraint(options, prompt.continues, read)) and not saved:
            limit = max(limit, table.longest)
        return prompt._replace(default_limit=max(limit, options.min_new_tokens), constraint=table)

    def _encode(self, given: Parsed, label: str) -> list[int]:
        if isinstance(given, Conversation):
            given = dataclasses.replace(given, is_verbatim=self.version == 1)
            tokens = self._tokenizer_for(vars(given), label).encode_chat(given)
        elif isinstance(given, str):
            tokens = self._tokenizer_for(given, label).encode_input(given)
        else:
            tokens = given
        self._require_ids(tokens, label)
        return tokens

    def _cut_prompt(self, tokens: list[int], most: int) -> list[int]:
        """Keeps the BOS that the tokenizer adds, and the end, which the output continues."""
        tokenizer = self.tokenizer if self.version > 1 else None
        opening = tokenizer.encode_input("a")[: tokenizer.opening_length] if tokenizer else []
        kept = min(common_prefix_length(opening, tokens), most - 1)
        return tokens[:kept] + tokens[kept - most :]

    def _cut_text(self, tokens: list[int], most: int) -> list[int]:
        """Keeps the special tokens that close an encoder's input."""
        if self.tokenizer is None:
            return [*tokens[: most - 1], self.config.special.eos]
        closing = min(self.tokenizer.closing_length, most)
        return tokens[: most - closing] + tokens[len(tokens) - closing :]

    def _labels(self, text: str, options: Options, label: str) -> list[int]:
        tokenizer = self._tokenizer_for(text, label)
        special = self._special(options)
        if tokenizer.languages.source_index is None:
            return tokenizer.encode_output(text, whole=True)
        self._require_target_language(special)
        return [*self.forced_first(options), *tokenizer.encode_output(text, False), special.eos]

    @property
    def _languages(self) -> Languages:
        return self.tokenizer.languages if self.tokenizer else Languages()

    def _special(self, options: Options) -> SpecialTokens:
        return self.config.special.in_language(self._languages, options.target_lang)

    def _require_target_language(self, special: SpecialTokens) -> None:
        """Requires `target_lang`, unless the checkpoint's generation config names a language."""
        languages = self._languages
        is_named = languages.is_code(special.start) or languages.is_code(special.forced_first)
        if languages.ids and languages.target_place != "input" and not is_named:
            languages.refuse_without("target_lang")

    def _empty_input(self) -> list[int]:
        return [self.config.special.eos if self.config.has_encoder else self.config.special.start]

    def _followed_by(self, text: str, prompt: Prompt, given: Parsed, label: str) -> Prompt:
        """The prompt, with `text` as the forced start of its output."""
        tokenizer = self._tokenizer_for(text, label)
        if not prompt.continues:
            return prompt._replace(forced=tokenizer.encode_output(text, whole=False))
        if not isinstance(given, str):
            return prompt._replace(forced=tokenizer.encode_continuation(text))
        # The joined text is split where its ids diverge from the prompt's. A token that spans the
        # boundary, as after a prompt that ends in a space, goes to the output.
        if tokenizer.closing_length:
            alone = tokenizer.encode(given)
        else:  # The prompt's ids, less any BOS.
            alone = prompt.tokens[len(tokenizer.encode_input("")) :]
        joined = tokenizer.encode(given + text)
        shared = common_prefix_length(alone, joined)
        kept = len(prompt.tokens) - (len(alone) - shared)
        if prompt.tokens[kept:] != alone[shared:]:  # No token can span the EOS after the prompt.
            return prompt._replace(forced=tokenizer.encode_continuation(text))
        return prompt._replace(
            tokens=prompt.tokens[:kept] or self._empty_input(),
            forced=joined[shared:],
            continues=shared > 0,
            overlap=len(tokenizer.decode(alone[shared:], continues=shared > 0)),
        )

    def _has_text(self, tokens: list[int]) -> bool:
        return self.tokenizer is not None and not self.tokenizer.hidden.issuperset(tokens)

    def _has_unknown(self, text: str, tokens: Iterable[int]) -> bool:
        return self.tokenizer is not None and self.tokenizer.lacks_characters_of(text, [*tokens])

    def _require_ids(self, tokens: list[int], label: str) -> None:
        highest = self.config.vocab_size - 1
        for token in tokens:
            if not is_whole(token, 0, highest):
                raise Error(
                    f"{label} has the token id {token!r}, which is outside the vocabulary; use "
                    f"whole numbers from 0 to {highest}."
                )

    def _tokenizer_for(self, text: object, label: str) -> Tokenizer:
        if self.tokenizer is None:
            raise Error("The target has no tokenizer; name one with vocabulary, or give token ids.")
        try:
            json.dumps(text, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError as error:
            raise Error(f"{label} is not valid Unicode; give it as UTF-8.") from error
        return self.tokenizer


def _parse(
    given: Any, label: str, chat: bool, variables: Mapping[str, Any] | None = None
) -> Parsed:
    """An input that is already parsed passes through."""
    if is_conversation(given) and not chat:
        raise Error(f"{label} is a list of messages; add chat, to use the model's template.")
    if chat and (isinstance(given, str) or is_conversation(given)):
        return Conversation.parse(given, variables)
    return given if isinstance(given, str | Conversation) else _as_list(given, label)


def _as_list(given: object, label: str) -> list[int]:
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise Error(
            f"{label} is {excerpt(given)}; give a list of strings, or of lists of token ids."
        )
    return given.tolist() if hasattr(given, "tolist") else list(given)
