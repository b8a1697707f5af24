"""The interface that SentencePiece and Hugging Face tokenizers share."""

import abc
import functools
import hashlib
import re
from collections.abc import Sequence

from speculative.errors import Error
from speculative.text import spaces
from speculative.text.chat import Conversation
from speculative.text.languages import Languages

SENTINEL = re.compile(r"<extra_id_\d+>")  # T5's span-corruption sentinels.
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def byte_of(piece: str) -> bytes | None:
    """The byte that a piece such as `<0x0A>` stands for."""
    return bytes.fromhex(piece[3:-1]) if _BYTE_PIECE.fullmatch(piece) else None


class Tokenizer(abc.ABC):
    pieces: list[str]  # The vocabulary, by id.
    unknown: int | None  # The id of text that is outside the vocabulary.
    added: frozenset[int] = frozenset()  # Added tokens, special or not.
    hidden: frozenset[int] = frozenset()  # Special tokens that decoding skips.
    eos: int | None = None  # Ends a turn of a chat.
    bos: int | None = None
    max_length: int | None = None  # transformers' `model_max_length`.
    languages: Languages = Languages()
    has_chat_template: bool = False
    chat_template: object = None  # Its source, as the checkpoint has it.
    cleans_up_spaces: bool = False  # transformers' `clean_up_tokenization_spaces`.

    def wait(self) -> None:  # noqa: B027
        """Blocks until the tokenizer has loaded. Raises Error if loading failed."""

    @property
    def size(self) -> int:
        return len(self.pieces)

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The text's ids, without BOS or EOS."""

    @abc.abstractmethod
    def encode_input(self, text: str) -> list[int]:
        """The text's ids, with the BOS or EOS that transformers or seqio adds."""

    def encode_output(self, text: str, whole: bool) -> list[int]:
        """The ids of an encoder-decoder's output. `whole` adds the BOS or EOS of its labels."""
        return self.encode_input(text) if whole else self.encode(text)

    def encode_chat(self, chat: Conversation) -> list[int]:
        """Ids of a conversation, up to where the assistant's answer begins or goes on."""
        raise Error("The target has no chat template; leave out chat, or use a chat model.")

    def render_chat(self, chat: Conversation) -> str:
        """`encode_chat`'s prompt as text, in which a message's control tokens are not escaped."""
        raise Error("The target has no chat template; leave out apply_chat_template.")

    def encode_continuation(self, text: str) -> list[int]:
        """The text's ids, without the space that SentencePiece puts at the start of a text."""
        newline = self.encode("\n")
        joined = self.encode(f"\n{text}")
        return joined[len(newline) :] if joined[: len(newline)] == newline else self.encode(text)

    def lacks_characters_of(self, text: str, tokens: Sequence[int]) -> bool:
        """Whether the unknown token is among a text's ids, and was not spelt out in it."""
        unknown = self.unknown
        return unknown is not None and tokens.count(unknown) > text.count(self.pieces[unknown])

    def decode(self, tokens: Sequence[int], continues: bool = False) -> str:
        """Text with sentinels, but no other special token and no id past the vocabulary.

        With `continues`, the text follows other text, and so keeps its leading space.
        """
        text = self._detokenize(tokens, continues)
        return spaces.clean_up(text) if self.cleans_up_spaces else text

    def decode_settled(self, tokens: Sequence[int], continues: bool = False) -> str:
        """The part of an unfinished output's text that no later token can change."""
        text = self._detokenize(tokens, continues)
        text = text.rstrip("\ufffd")  # A character whose last bytes are to come.
        return spaces.clean_up_settled(text) if self.cleans_up_spaces else text

    def token_bytes(self) -> list[bytes]:
        return [self.bytes_of(token) for token in range(self.size)]

    def bytes_of(self, token: int) -> bytes:
        """A token's text in the middle of an output, before any clean-up of spaces."""
        if token >= self.size:
            return b""
        return self._raw_bytes(token) or self._detokenize([token], continues=True).encode()

    @functools.cached_property
    def opening_length(self) -> int:
        """How many special tokens, such as a BOS, come before an input's text."""
        return len(self.encode_input("a")) - len(self.encode("a")) - self.closing_length

    @functools.cached_property
    def closing_length(self) -> int:
        """How many special tokens follow an input's text: an EOS, and for mBART its language."""
        framed = self.encode_input("a")
        bare = self.encode("a")
        return framed[::-1].index(bare[-1]) if bare else len(framed)

    @functools.cached_property
    def keeps_spaces(self) -> bool:
        """Whether spaces around a text change its ids."""
        return self.encode(" a ") != self.encode("a")

    @functools.cached_property
    def strips_first_space(self) -> bool:
        """Whether an output loses the space that its first token begins with."""
        return not self._join(self.encode(" a")).startswith(" ")

    @property
    def fingerprint(self) -> str:
        """Equal for equal vocabularies, whatever the file and whether it lists T5's sentinels."""
        return self._fingerprints[-1]

    def accepts(self, fingerprint: str) -> bool:
        """Whether the fingerprint is this vocabulary's, with or without its added tokens."""
        return fingerprint in self._fingerprints

    def can_draft_for(self, other: "Tokenizer") -> bool:
        """Whether the vocabularies are equal but for the tokens added at their ends."""
        return any(map(other.accepts, self._fingerprints))

    @functools.cached_property
    def _fingerprints(self) -> list[str]:
        """A digest of the vocabulary without its trailing added tokens, then one more for each."""
        tokens = [token for token, piece in enumerate(self.pieces) if not SENTINEL.search(piece)]
        trained = len(tokens)
        while trained and tokens[trained - 1] in self.added:
            trained -= 1
        digest = hashlib.sha256("\n".join(self.pieces[t] for t in tokens[:trained]).encode())
        fingerprints = [digest.hexdigest()]
        for token in tokens[trained:]:
            digest.update(f"\n{self.pieces[token]}".encode())
            fingerprints.append(digest.hexdigest())
        return fingerprints

    @functools.cached_property
    def _word(self) -> tuple[int, str]:
        """Any token that decodes to letters or digits by itself, and its text."""
        whole = (token for token in range(self.size) if not byte_of(self.pieces[token]))
        return next((token, text) for token in whole if (text := self._join([token])).isalnum())

    def _detokenize(self, tokens: Sequence[int], continues: bool) -> str:
        if not continues:
            return self._join(tokens)
        token, text = self._word  # Put first, because a first token loses its leading space.
        return self._join([token, *tokens])[len(text) :]

    @abc.abstractmethod
    def _join(self, tokens: Sequence[int]) -> str:
        """`decode` without the clean-up of spaces."""

    @abc.abstractmethod
    def _raw_bytes(self, token: int) -> bytes | None:
        """The bytes of a byte or byte-level token, which may be part of a character."""
