"""A Hugging Face model's tokenizer and chat template, run by transformers' `AutoTokenizer`."""

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any

from speculative.errors import Error, first_line
from speculative.text import templates
from speculative.text.chat import Conversation
from speculative.text.languages import MARIAN, languages_of
from speculative.text.tokenizer import SENTINEL, Tokenizer, byte_of

BYT5 = "ByT5Tokenizer"  # Needs no vocabulary file.
_IN_NO_VOCABULARY = "\U000f0000"  # A character for private use.


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, auto: Any) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._auto = auto
        self._lock = threading.Lock()  # Encoding changes the back end's settings for a moment.
        decoder = repr(auto.backend_tokenizer.decoder) if auto.is_fast else ""
        self._has_byte_fallback = "ByteFallback" in decoder
        alphabet = bytes_to_unicode() if "ByteLevel" in decoder else {}
        self._byte_of_letter = {letter: byte for byte, letter in alphabet.items()}

        self.languages = languages_of(auto)
        ids = range(max([*auto.get_vocab().values(), *self.languages.ids.values()]) + 1)
        self.pieces = [piece or "" for piece in auto.convert_ids_to_tokens(ids)]
        self.added = frozenset(auto.added_tokens_decoder)
        flagged = (i for i, token in auto.added_tokens_decoder.items() if token.special)
        special = {*flagged, *auto.all_special_ids, *self.languages.ids.values()} - {None}
        self.hidden = frozenset(i for i in special if not SENTINEL.search(self.pieces[i]))
        self.eos = auto.eos_token_id
        self.has_chat_template = bool(auto.chat_template)
        self.chat_template = auto.chat_template
        self.bos = auto.bos_token_id
        if auto.model_max_length < 2**31:  # A huge number stands for none.
            self.max_length = int(auto.model_max_length)
        # The unknown token is found by a probe, because a byte-level vocabulary has an
        # `unk_token_id` that it never uses.
        probe = self.encode(_IN_NO_VOCABULARY)
        self.unknown = probe[-1] if probe and _IN_NO_VOCABULARY not in self._join(probe) else None
        # This is probed too, because transformers overrides the setting for some vocabularies.
        decode = functools.partial(auto.decode, self.encode("a ."))
        self.cleans_up_spaces = decode() != decode(clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        with self._lock:
            return self._auto.encode(text, add_special_tokens=False, verbose=False)

    def encode_input(self, text: str) -> list[int]:
        with self._lock:
            return self._auto.encode(text, verbose=False)

    def encode_output(self, text: str, whole: bool) -> list[int]:
        if type(self._auto).__name__ != MARIAN:
            return super().encode_output(text, whole)
        with self._lock:  # Marian splits its outputs by another model than its inputs.
            return self._auto(text_target=text, add_special_tokens=whole, verbose=False).input_ids

    def encode_chat(self, chat: Conversation) -> list[int]:
        if not self.has_chat_template:
            return super().encode_chat(chat)
        chat = templates.fitted(chat, str(self.chat_template), self._render)
        tokens = self._apply_template(
            chat,
            sanitize_control_tokens=True,  # A message cannot open a turn of its own.
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
        )
        if chat.is_verbatim:
            return tokens
        templates.require_all_read(chat, text := self._render(chat), self._render)
        if tokens == self.encode(text):
            return tokens
        # A message contains a control token's text. transformers encodes that apart from its
        # neighbours, so each run of ordinary tokens is encoded again as a whole.
        runs = (
            (added, [*run]) for added, run in itertools.groupby(tokens, self.added.__contains__)
        )
        return [token for added, run in runs for token in (run if added else self._reencoded(run))]

    def render_chat(self, chat: Conversation) -> str:
        if not self.has_chat_template:
            return super().render_chat(chat)
        return self._render(templates.fitted(chat, str(self.chat_template), self._render))

    def _render(self, chat: Conversation) -> str:
        return self._apply_template(chat, tokenize=False)

    def _reencoded(self, tokens: list[int]) -> list[int]:
        """The ids of the same text when it is encoded whole, and with no added token."""
        text = self._detokenize(tokens, continues=True)
        # SentencePiece puts a space before a text. If that is unwanted, a newline can take it.
        for before, rest in (("", text), ("", text.removeprefix(" ")), ("\n", text)):
            whole = self._encode_as_text(before + rest)[len(self._encode_as_text(before)) :]
            if self.added.isdisjoint(whole) and self._detokenize(whole, continues=True) == text:
                return whole
        return tokens

    def _encode_as_text(self, text: str) -> list[int]:
        import tokenizers

        with self._lock:
            if not self._auto.is_fast:
                return self._auto.encode(text, add_special_tokens=False, split_special_tokens=True)
            # `split_special_tokens` would still match added tokens such as <tool_call>.
            backend = self._auto.backend_tokenizer
            bare = tokenizers.Tokenizer(backend.model)
            bare.normalizer = backend.normalizer
            bare.pre_tokenizer = backend.pre_tokenizer
            return bare.encode(text).ids

    def _apply_template(self, chat: Conversation, **arguments: Any) -> Any:
        ending = {
            "add_generation_prompt": not chat.is_continued,
            "continue_final_message": chat.is_continued,
        }
        try:
            with self._lock:
                return self._auto.apply_chat_template(
                    chat.messages, **arguments, **ending | dict(chat.variables)
                )
        except Exception as error:  # A template is a program, and can raise anything.
            if line := getattr(error, "lineno", None):
                raise Error(
                    f"Line {line} of the model's chat template is wrong ({first_line(error)}); "
                    "correct it, or leave out chat."
                ) from error
            raise Error(
                f"The model's chat template fails on these messages ({first_line(error)}); check "
                "their roles and their order."
            ) from error

    def decode_settled(self, tokens: Sequence[int], continues: bool = False) -> str:
        kept = self._without_hidden(tokens)
        # One invalid byte changes how its whole run of byte tokens decodes, so the run is held back
        # until it ends.
        while kept and self._has_byte_fallback and self._raw_bytes(kept[-1]):
            kept.pop()
        return super().decode_settled(kept, continues)

    def _without_hidden(self, tokens: Sequence[int]) -> list[int]:
        return [int(token) for token in tokens if token < self.size and token not in self.hidden]

    def _join(self, tokens: Sequence[int]) -> str:
        tokens = self._without_hidden(tokens)
        with self._lock:
            # This is ten times as fast, which matters for a whole vocabulary.
            if self._auto.is_fast:
                return self._auto.backend_tokenizer.decode(tokens, False)
            return self._auto.decode(tokens, clean_up_tokenization_spaces=False)

    def _raw_bytes(self, token: int) -> bytes | None:
        piece = self.pieces[token]
        if token in self.added:
            return None
        if type(self._auto).__name__ == BYT5:
            return piece.encode("latin-1")
        if piece == "▁" and not self._auto.is_fast:  # Decoding strips a space at the end.
            return b" "
        if self._byte_of_letter.keys() >= set(piece):
            return bytes(self._byte_of_letter[letter] for letter in piece)
        return byte_of(piece) if self._has_byte_fallback else None
