"""A Hugging Face model's tokenizer and chat template, run by transformers' `AutoTokenizer`."""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from speculative.checkpoints.hub import Json, ModelFiles, damaged
from speculative.errors import Error, first_line
from speculative.text import auto_tokenizer
from speculative.text.chat import Conversation
from speculative.text.tokenizer import SENTINEL, Tokenizer, byte_of

# Importing transformers takes over a second, which passes while the weights are read. There is one
# thread, because its lazy imports fail when two run them at once.
_LOADER = ThreadPoolExecutor(1)

# A byte-level vocabulary spells a visible byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)).difference(_VISIBLE))
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(_INVISIBLE)
}
_IN_NO_VOCABULARY = "\U000f0000"  # A character for private use.
_READS_TEXT_PARTS = re.compile(r"""\.text\b|\[['"]text['"]\]""")


def folder_tokenizer(files: ModelFiles, config: Json) -> Tokenizer | None:
    """`config` is config.json's content. None if the model has no vocabulary."""
    if (folder := auto_tokenizer.fetch(files)) is None:
        return None
    load = functools.partial(auto_tokenizer.from_folder, folder, files.name, config)
    return HuggingFaceTokenizer(load, f"the tokenizer of {files.name}")


def file_tokenizer(content: bytes, location: str) -> Tokenizer:
    """A tokenizer.json, as it is stored."""
    return HuggingFaceTokenizer(functools.partial(auto_tokenizer.from_json, content), location)


class HuggingFaceTokenizer(Tokenizer):
    """It loads in the background, and its first use waits for that. Messages call it `origin`."""

    def __init__(self, load: Callable[[], Any], origin: str) -> None:
        self._loading, self._origin = _LOADER.submit(load), origin
        self._lock = threading.Lock()  # Encoding changes the back end's settings for a moment.

    def wait(self) -> None:
        _ = self._auto

    @functools.cached_property
    def pieces(self) -> list[str]:
        size = max(self._auto.get_vocab().values()) + 1
        return [piece or "" for piece in self._auto.convert_ids_to_tokens(range(size))]

    @functools.cached_property
    def added(self) -> frozenset[int]:
        return frozenset(self._auto.added_tokens_decoder)

    @functools.cached_property
    def hidden(self) -> frozenset[int]:
        flagged = (i for i, token in self._auto.added_tokens_decoder.items() if token.special)
        special = {*flagged, *self._auto.all_special_ids} - {None}
        return frozenset(token for token in special if not SENTINEL.search(self.pieces[token]))

    @functools.cached_property
    def unknown(self) -> int | None:
        """Not `unk_token_id`, which a byte-level vocabulary has and never uses."""
        tokens = self.encode(_IN_NO_VOCABULARY)
        return tokens[-1] if tokens and _IN_NO_VOCABULARY not in self._join(tokens) else None

    @property
    def eos(self) -> int | None:
        return self._auto.eos_token_id

    @property
    def has_chat_template(self) -> bool:
        return bool(self._auto.chat_template)

    @functools.cached_property
    def cleans_up_spaces(self) -> bool:
        """Observed, since transformers overrules the setting for some vocabularies."""
        tokens = self.encode("a .")
        return self._auto.decode(tokens) != self._auto.decode(
            tokens, clean_up_tokenization_spaces=False
        )

    def encode(self, text: str) -> list[int]:
        with self._lock:
            return self._auto.encode(text, add_special_tokens=False, verbose=False)

    def encode_input(self, text: str) -> list[int]:
        with self._lock:
            return self._auto.encode(text, verbose=False)

    def encode_chat(self, chat: Conversation) -> list[int]:
        if not self.has_chat_template:
            return super().encode_chat(chat)
        if not _READS_TEXT_PARTS.search(str(self._auto.chat_template)):
            chat = chat.with_parts_joined()
        ending = {
            "add_generation_prompt": not chat.is_continued,
            "continue_final_message": chat.is_continued,
        }
        try:
            with self._lock:
                return self._auto.apply_chat_template(
                    chat.messages,
                    sanitize_control_tokens=True,  # A message cannot open a turn of its own.
                    return_dict=False,
                    tokenizer_kwargs={"verbose": False},
                    **ending | dict(chat.variables),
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
        shown = self._shown(tokens)
        # One bad byte spoils its whole run of byte tokens, so a run settles only as it ends.
        while shown and "ByteFallback" in self._decoder and self._raw_bytes(shown[-1]):
            shown.pop()
        return super().decode_settled(shown, continues)

    @functools.cached_property
    def _auto(self) -> Any:
        try:
            return self._loading.result()
        except Error:
            raise
        except Exception as error:  # `tokenizers` raises plain Exception.
            raise damaged(self._origin, error) from error

    @functools.cached_property
    def _decoder(self) -> str:
        """The names of the steps from pieces to text."""
        return repr(self._auto.backend_tokenizer.decoder) if self._auto.is_fast else ""

    def _shown(self, tokens: Sequence[int]) -> list[int]:
        return [int(token) for token in tokens if token < self.size and token not in self.hidden]

    def _join(self, tokens: Sequence[int]) -> str:
        if self._auto.is_fast:  # Ten times as fast, which counts for a whole vocabulary.
            return self._auto.backend_tokenizer.decode(self._shown(tokens), False)
        return self._auto.decode(self._shown(tokens), clean_up_tokenization_spaces=False)

    def _raw_bytes(self, token: int) -> bytes | None:
        piece = self.pieces[token]
        if token in self.added:
            return None
        if type(self._auto).__name__ == auto_tokenizer.BYT5:
            return piece.encode("latin-1")
        if "ByteLevel" in self._decoder and _BYTE_OF_LETTER.keys() >= set(piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return byte_of(piece) if "ByteFallback" in self._decoder else None
