"""From a user's options to the loop's rules."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from speculative.constraints import tables
from speculative.decoding import processors, verifiers
from speculative.decoding.automata import Automaton
from speculative.decoding.checks import CheckedProcessor, CheckedVerifier
from speculative.decoding.phrases import BannedPhrases, PhraseMatcher
from speculative.decoding.rules import Rules
from speculative.errors import Error
from speculative.models.config import SpecialTokens
from speculative.options import Options
from speculative.text import Tokenizer, spaces

_CACHED_MATCHERS = 4  # Tables of stop strings and bad words, which take a while to build.


class RulesBuilder:
    """Without a tokenizer, settings that hold text are refused."""

    def __init__(
        self,
        special: SpecialTokens,
        vocab_size: int,
        tokenizer: Tokenizer | None = None,
        has_encoder: bool = True,
    ) -> None:
        self._special = special
        self._vocab_size = vocab_size
        self._tokenizer = tokenizer
        self._has_encoder = has_encoder
        self._phrases = functools.lru_cache(_CACHED_MATCHERS)(self._build_phrases)

    def stop_tokens(self, options: Options) -> tuple[int, ...]:
        """A chat fine-tune's configs may name only its base model's EOS, and not a turn's end."""
        eos = self._tokenizer.eos if options.chat and self._tokenizer else None
        return tuple(dict.fromkeys((*self._special.stop, *([] if eos is None else [eos]))))

    def rules(self, options: Options) -> Rules:
        """Greedy rules. A batch adds each row's sampling settings and constraint."""
        verifier = None
        if options.temperature > 0:
            chosen = options.chosen_verifier
            verifier = CheckedVerifier(chosen) if callable(chosen) else verifiers.BY_NAME[chosen]
        return Rules(
            processors=tuple(self._processors(options)),
            stop_strings=self._matcher("stop", options.stop, options) if options.stop else None,
            lenience=_traced(options.lenience, off=1),
            stop_tokens=self.stop_tokens(options),
            verifier=verifier,
            logprobs=_recorded_logprobs(options),
        )

    def constraint(self, options: Options, continues: bool, read: int) -> tables.TokenTable | None:
        """The constraint's table, for an output that starts after `read` decoder tokens."""
        if (constraint := options.constraint) is None:
            return None
        tokenizer = self._tokenizer_for(constraint.kind)
        framing = tables.Framing(
            self.stop_tokens(options),
            first_token=self._special_for(options).forced_first if read == 1 else None,
            prefix=options.output_prefix,
            strips_space=tokenizer.strips_first_space and not (continues or options.output_prefix),
        )
        return tables.table_of(constraint, tokenizer, self._vocab_size, framing)

    def _special_for(self, options: Options) -> SpecialTokens:
        special = self._special
        if self._tokenizer and options.target_lang:
            special = special.in_language(self._tokenizer.languages, options.target_lang)
        # An EOS at the limit would pass a cut output off as one that matches.
        return special._replace(forced_last=None) if options.constraint else special

    def _tokenizer_for(self, option: str) -> Tokenizer:
        if self._tokenizer is None:
            raise Error(f"{option} is text, and the target has no tokenizer; name a vocabulary.")
        return self._tokenizer

    def _processors(self, options: Options) -> Iterator[processors.Processor]:
        """The logits processors, in transformers' order."""
        special = self._special_for(options)
        if options.repetition_penalty != 1:
            yield processors.RepetitionPenalty(_traced(options.repetition_penalty))
        if options.no_repeat_ngram_size:
            yield processors.NoRepeatNgram(options.no_repeat_ngram_size)
        if texts := tuple(word for word in options.bad_words if isinstance(word, str)):
            yield BannedPhrases(self._matcher("bad_words", texts, options))
        if sequences := [word for word in options.bad_words if not isinstance(word, str)]:
            yield processors.BannedSequences(self._aligned_right(sequences))
        least = options.min_new_tokens, options.inherited.min_length
        if any(least) and (stop_tokens := self.stop_tokens(options)):
            yield processors.MinLength(_ids(least[0]), _ids(least[1]), _ids(stop_tokens))
        for token, at_limit in ((special.forced_first, False), (special.forced_last, True)):
            if token is not None:
                yield processors.ForcedToken(_ids(token), at_limit)
        yield from map(CheckedProcessor.adopt, options.processors)
        if options.inherited.renormalize_logits and options.num_beams > 1:
            yield processors.Renormalize()

    def _aligned_right(self, sequences: Sequence[Sequence[int]]) -> Any:
        if (highest := max(map(max, sequences))) >= self._vocab_size:
            raise Error(
                f"bad_words has the token id {highest}, which is outside the vocabulary; use ids "
                f"from 0 to {self._vocab_size - 1}."
            )
        width = max(map(len, sequences))
        return _ids([[-1] * (width - len(tokens)) + list(tokens) for tokens in sequences])

    def _matcher(self, option: str, texts: Sequence[str], options: Options) -> PhraseMatcher:
        tokenizer = self._tokenizer_for(option)
        begins_a_text = not options.output_prefix and (self._has_encoder or options.chat)
        strips_space = begins_a_text and tokenizer.strips_first_space
        cleans_up = tokenizer.cleans_up_spaces and not options.constraint
        return self._phrases(tuple(texts), options.output_prefix, strips_space, cleans_up)

    def _build_phrases(
        self, texts: tuple[str, ...], before: str, strips_space: bool, cleans_up: bool
    ) -> PhraseMatcher:
        tokenizer = self._tokenizer
        pieces = list(self._token_bytes)
        assert tokenizer is not None
        for token in tokenizer.hidden:  # A special token counts as text where a phrase spells it.
            if any(tokenizer.pieces[token] in text for text in texts):
                pieces[token] = tokenizer.pieces[token].encode()
        pieces = (pieces + [b""] * self._vocab_size)[: self._vocab_size]
        automaton = Automaton.of([text.encode() for text in texts])
        if cleans_up:
            automaton = automaton.after_clean_up(spaces.clean_up, spaces.OPEN_ENDS)
        return PhraseMatcher.build(automaton, pieces, before.encode(), strips_space)

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        assert self._tokenizer is not None
        return self._tokenizer.token_bytes()


def _recorded_logprobs(options: Options) -> Literal["raw", "sampled"] | None:
    """Which log-probabilities the loop records. A beam search's are scored afterwards."""
    if not options.logprobs or options.num_beams > 1:
        return None
    return "sampled" if options.logprobs == "sampled" else "raw"


def _traced(value: float | None, off: float | None = None) -> Any:
    """A setting as an argument of the program, or None to compile it out."""
    return None if value is None or value == off else np.float32(value)


def _ids(values: int | Sequence) -> Any:
    return np.array(values, np.int32)
