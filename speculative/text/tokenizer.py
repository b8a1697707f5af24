"""What every tokenizer offers, whichever files it came from."""

import abc
import functools
import hashlib
import re
from collections.abc import Sequence

from speculative.errors import Error
from speculative.text import spaces
from speculative.text.chat import Conversation

SENTINEL = re.compile(r"<extra_id_\d+>")  # T5's marks for gaps in a text.
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def byte_of(piece: str) -> bytes | None:
    """The byte that a piece such as `<0x0A>` stands for."""
    return bytes.fromhex(piece[3:-1]) if _BYTE_PIECE.fullmatch(piece) else None


class Tokenizer(abc.ABC):
    @property
    @abc.abstractmethod
    def pieces(self) -> list[str]:
        """Each id's name in the vocabulary."""

    @property
    @abc.abstractmethod
    def unknown(self) -> int | None:
        """The id that stands for text outside the vocabulary."""

    @property
    def added(self) -> frozenset[int]:
        """Ids of tokens that are matched whole, special or not."""
        return frozenset()

    @property
    def hidden(self) -> frozenset[int]:
        """Ids of special tokens that a text can spell, and that an output's text leaves out."""
        return frozenset()

    @property
    def eos(self) -> int | None:
        """The id that ends a turn of a chat."""
        return None

    @property
    def has_chat_template(self) -> bool:
        return False

    @property
    def cleans_up_spaces(self) -> bool:
        return False

    def wait(self) -> None:  # noqa: B027
        """Returns once it has loaded, or raises the Error that kept it from loading."""

    @property
    def size(self) -> int:
        return len(self.pieces)

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """Ids with nothing added."""

    @abc.abstractmethod
    def encode_input(self, text: str) -> list[int]:
        """Ids as a model reads them, with the BOS or EOS that transformers or seqio adds."""

    def encode_chat(self, chat: Conversation) -> list[int]:
        """Ids of a conversation, up to where the assistant's answer begins or goes on."""
        raise Error("The target has no chat template; leave out chat, or use a chat model.")

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before the start of a text."""
        newline, joined = self.encode("\n"), self.encode(f"\n{text}")
        return joined[len(newline) :] if joined[: len(newline)] == newline else self.encode(text)

    def lacks_characters_of(self, text: str, tokens: Sequence[int]) -> bool:
        """Whether the unknown token is among a text's ids, and was not spelt out in it."""
        unknown = self.unknown
        return unknown is not None and tokens.count(unknown) > text.count(self.pieces[unknown])

    def decode(self, tokens: Sequence[int], continues: bool = False) -> str:
        """Text with sentinels, but no other special token and no id past the vocabulary.

        Text that `continues` another keeps its first space.
        """
        text = self._join_behind_a_word(tokens) if continues else self._join(tokens)
        return spaces.clean_up(text) if self.cleans_up_spaces else text

    def decode_settled(self, tokens: Sequence[int], continues: bool = False) -> str:
        """The part of an unfinished output's text that no later token can change."""
        text = self._join_behind_a_word(tokens) if continues else self._join(tokens)
        text = text.rstrip("\ufffd")  # A character whose last bytes are to come.
        return spaces.clean_up_settled(text) if self.cleans_up_spaces else text

    def token_bytes(self) -> list[bytes]:
        """Each id's text in the middle of an output, before any clean-up of spaces."""
        return [
            self._raw_bytes(token) or self._join_behind_a_word([token]).encode()
            for token in range(self.size)
        ]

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
        """Whether that is this vocabulary's, as it is or before tokens were added to it."""
        return fingerprint in self._fingerprints

    def can_draft_for(self, other: "Tokenizer") -> bool:
        """Whether the vocabularies are equal but for the tokens added at their ends."""
        return any(map(other.accepts, self._fingerprints))

    @functools.cached_property
    def _fingerprints(self) -> list[str]:
        """Without the added tokens at the vocabulary's end, then with one more at a time."""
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
        """A token that is no part of a character, and its text."""
        whole = (token for token in range(self.size) if not byte_of(self.pieces[token]))
        return next((token, text) for token in whole if (text := self._join([token])).isalnum())

    def _join_behind_a_word(self, tokens: Sequence[int]) -> str:
        """A first token would lose its leading space."""
        token, text = self._word
        return self._join([token, *tokens])[len(text) :]

    @abc.abstractmethod
    def _join(self, tokens: Sequence[int]) -> str:
        """`decode` without the clean-up."""

    @abc.abstractmethod
    def _raw_bytes(self, token: int) -> bytes | None:
        """The bytes of a token that is stored as bytes, which may be part of a character."""
