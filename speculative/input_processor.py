"""Turns a user's inputs into the token ids that a model reads, each with its length limit."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

from speculative.engine.request import Prompt
from speculative.errors import Error, excerpt, logger
from speculative.loading.target import Target
from speculative.models.config import Config
from speculative.options import CONTINUATION_TOKENS, MAX_ENCODER_INPUT, Options
from speculative.text.chat import Conversation, cut_conversation, is_conversation, shared_length
from speculative.text.tokenizer import Tokenizer
from speculative.validation import is_whole

# Output tokens for each one of an input. A byte model's translation into Hindi or Thai takes three.
_OUTPUT_GROWTH = 4


@dataclasses.dataclass(frozen=True)
class InputProcessor:
    """A `label` names the input in a message."""

    config: Config
    tokenizer: Tokenizer | None

    @classmethod
    def of(cls, target: Target) -> Self:
        return cls(target.checkpoint.config, target.tokenizer)

    def prompt(self, index: int, given: Any, options: Options, label: str = "") -> Prompt:
        label = label or f"Input {index + 1}"
        whole = self.read(index, given, options, label)
        if isinstance(given, str) and self._has_unknown(given, whole.tokens):
            logger.warning("%s has characters that the model's vocabulary cannot represent.", label)
        prompt = self.fitted(self.with_output_prefix(whole, given, options), given, options, label)
        if prompt.truncated:
            logger.info(
                "%s is cut from %d tokens to %d (max_input_tokens).",
                label,
                len(whole.tokens),
                len(prompt.tokens),
            )
        return self.with_limit(prompt, options, label)

    def scored(
        self, given: Any, output: object, options: Options, labels: tuple[str, str]
    ) -> tuple[Prompt, list[int]]:
        """A prompt and its output. An encoder-decoder's text gets EOS, as transformers' labels."""
        (label, output_label), config = labels, self.config
        prompt = self.read(0, given, options, label)
        if not isinstance(output, str):
            tokens = _as_list(output, output_label)
        elif config.has_encoder:
            tokens = self._for_text(output, output_label).encode_input(output)
        else:
            prompt = self._followed_by(output, prompt, given, options, output_label)
            prompt, tokens = prompt._replace(forced=()), list(prompt.forced)
        self._require_ids(tokens, output_label)
        prompt = self.fitted(prompt, given, options, label)
        if len(tokens) + (1 if config.has_encoder else len(prompt.tokens)) > config.max_positions:
            raise Error(
                f"{output_label} overruns the model's {config.max_positions} positions; cut it."
            )
        return prompt, tokens

    def tokens(self, given: Any, label: str, chat: bool = False) -> list[int]:
        return self.read(0, given, Options(chat=chat), label).tokens

    def read(self, index: int, given: Any, options: Options, label: str) -> Prompt:
        """The whole input. Text gets its BOS or EOS; ids are used as given."""
        config, tokenizer = self.config, self.tokenizer
        if is_conversation(given) and not options.chat:
            raise Error(f"{label} is a list of messages; add chat, to use the model's template.")
        if chat := _conversation(given, options):
            tokens = self._for_text(chat, label).encode_chat(chat)
        elif isinstance(given, str):
            tokens = self._for_text(given, label).encode_input(given)
        else:
            tokens = _as_list(given, label)
        self._require_ids(tokens, label)
        has_text = tokenizer is not None and not tokenizer.hidden.issuperset(tokens)
        continues = not config.has_encoder and (chat.is_continued if chat else has_text)
        tokens = tokens or [config.special.eos if config.has_encoder else config.special.start]
        return Prompt(index, tokens, False, continues=continues)

    def with_output_prefix(self, prompt: Prompt, given: Any, options: Options) -> Prompt:
        if not (text := options.output_prefix):
            return prompt
        prompt = self._followed_by(text, prompt, given, options, "output_prefix")
        assert self.tokenizer is not None
        if self._has_unknown(text, prompt.forced):
            raise Error("output_prefix has characters that the model cannot write; leave them out.")
        if ends := {*self.config.special.stop, self.tokenizer.eos} & set(prompt.forced):
            piece = self.tokenizer.pieces[min(filter(None, ends), default=0)]
            raise Error(f"output_prefix holds {piece}, which ends an output; leave it out.")
        if len(prompt.forced) >= (positions := self.config.max_positions) - 1:
            raise Error(f"output_prefix fills the model's {positions} positions; cut it.")
        return prompt

    def most_tokens(self, options: Options, forced: int = 0) -> int:
        """Of an input."""
        usual = MAX_ENCODER_INPUT if self.config.has_encoder else self.config.max_positions
        return min(options.max_input_tokens or usual, self.config.max_positions - 1 - forced)

    def fitted(self, prompt: Prompt, given: Any, options: Options, label: str) -> Prompt:
        """A long input is cut if that was asked for, and otherwise refused."""
        tokens, most = prompt.tokens, self.most_tokens(options, len(prompt.forced))
        if len(tokens) <= most:
            return prompt
        if options.max_input_tokens is None:
            limit = "limit of" if self.config.has_encoder else "model's room for"
            raise Error(
                f"{label} has {len(tokens)} tokens, over the {limit} {most}; split it, or set "
                "--max_input_tokens to cut it."
            )
        if chat := _conversation(given, options):
            kept = cut_conversation(chat, self._for_text(chat, label).encode_chat, most)
        elif not self.config.has_encoder:
            kept = tokens[-most:]  # The end is what the output continues.
        elif isinstance(given, str):
            kept = [*tokens[: most - 1], self.config.special.eos]
        else:
            kept = tokens[:most]
        return prompt._replace(tokens=kept, truncated=True)

    def with_limit(self, prompt: Prompt, options: Options, label: str) -> Prompt:
        """The limit that holds where no `max_new_tokens` does."""
        length = len(prompt.tokens) + len(prompt.forced)
        if saved := options.inherited.max_length:
            if (limit := saved - length) < 1:
                raise Error(
                    f"{label} has {length} tokens, which fill the generation config's max_length "
                    f"of {saved}; set --max_new_tokens, or --generation_config none."
                )
        elif self.config.has_encoder:
            limit = max(CONTINUATION_TOKENS, _OUTPUT_GROWTH * len(prompt.tokens))
        elif options.chat:
            limit = self.config.max_positions - length
        else:
            limit = CONTINUATION_TOKENS
        return prompt._replace(default_limit=max(limit, options.min_new_tokens))

    def _followed_by(
        self, text: str, prompt: Prompt, given: Any, options: Options, label: str
    ) -> Prompt:
        """With that text as the forced start of its output."""
        tokenizer = self._for_text(text, label)
        if not prompt.continues:
            return prompt._replace(forced=tokenizer.encode(text))
        if options.chat or not isinstance(given, str):
            return prompt._replace(forced=tokenizer.encode_continuation(text))
        # The joined text is split where its ids part from the prompt's. A token that spans the
        # boundary, as after a prompt that ends in a space, goes to the output.
        alone, joined = tokenizer.encode(given), tokenizer.encode(given + text)
        shared = shared_length(alone, joined)
        kept = len(prompt.tokens) - (len(alone) - shared)
        if prompt.tokens[kept:] != alone[shared:]:  # The tokenizer ends each input with a token.
            return prompt._replace(forced=tokenizer.encode_continuation(text))
        return prompt._replace(
            tokens=prompt.tokens[:kept] or [self.config.special.start],
            forced=joined[shared:],
            continues=shared > 0,
            overlap=len(tokenizer.decode(alone[shared:], continues=shared > 0)),
        )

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

    def _for_text(self, text: object, label: str) -> Tokenizer:
        if self.tokenizer is None:
            raise Error("The target has no tokenizer; name one with vocabulary, or give token ids.")
        try:
            json.dumps(text, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError as error:
            raise Error(f"{label} is not valid Unicode; give it as UTF-8.") from error
        return self.tokenizer


def _conversation(given: Any, options: Options) -> Conversation | None:
    is_chat = options.chat and (isinstance(given, str) or is_conversation(given))
    return Conversation.parse(given, options.chat_template_kwargs) if is_chat else None


def _as_list(given: object, label: str) -> list[int]:
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise Error(
            f"{label} is {excerpt(given)}; give a list of strings, or of lists of token ids."
        )
    return given.tolist() if hasattr(given, "tolist") else list(given)
