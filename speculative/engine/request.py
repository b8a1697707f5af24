"""A request to the scheduler, and the completions that come back."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from speculative.constraints.tables import TokenTable
from speculative.decoding.beam_loop import BeamState
from speculative.decoding.state import DRAFT, DecodeState
from speculative.errors import Error
from speculative.models.model import LoadedModel
from speculative.options import CONTINUATION_TOKENS, Options
from speculative.policy.policy import Policy


class Prompt(NamedTuple):
    index: int  # type: ignore[assignment]  # Among the inputs; it seeds the row.
    tokens: list[int]
    truncated: bool
    forced: Sequence[int] = ()  # The start of the output.
    default_limit: int = CONTINUATION_TOKENS
    continues: bool = False  # Whether the output goes on from text, and so keeps its first space.
    overlap: int = 0  # Characters of the input's end that are in the first forced token.
    start: int | None = None  # In place of the decoder's start token: mBART's is a language.
    constraint: TokenTable | None = None  # For the output after its forced start.

    def limit(self, options: Options) -> int:
        """The most new tokens."""
        return options.max_new_tokens or self.default_limit


class Hypothesis(NamedTuple):
    tokens: list[int]
    score: float
    stopped: bool


class Completion(NamedTuple):
    """What has been generated for one prompt, or for one of its samples."""

    tokens: list[int]
    calls: int = 0
    drafted: int = 0
    accepted: int = 0
    stopped: bool = False  # By a stop token or a stop string.
    origin: list[int] | None = None  # See `DecodeState.origin`.
    token_stats: np.ndarray | None = None  # For each token, such as its log-probability.
    beams: list[Hypothesis] | None = None  # Best first.
    cut_short: bool = False  # Whether the length limit ended a beam search early.
    seconds: float = 0.0  # Its share of the batch's time, by tokens.
    draft: str = "none"


@dataclasses.dataclass(eq=False)
class Request:
    """The scheduler fills in a completion for each sample, or the error that ended one."""

    prompt: Prompt
    options: Options
    # If so, it samples as a call's first input does, whatever its index.
    has_own_seed: bool = False
    is_streamed: bool = False  # Whether its completions are updated after every call of the loop.
    is_urgent: bool = False  # Whether its reader has seen nothing yet, and awaits the next block.
    batch_key: object = None  # It shares a batch only with requests that have the same object.
    caller: object = None  # The requests of one call have the same object.
    policy: Policy | None = None  # The weights and drafts that it began with, and will end with.
    is_paused: bool = False  # Whether it is a stream that nobody is reading at the moment.
    is_cancelled: bool = False
    is_downsized: bool = False  # Whether a lack of memory has set its `batch_size`.
    cached_tokens: int = 0
    error: Error | None = None  # What ended its own row.
    failure: Exception | None = None  # What ended its whole batch.

    def __post_init__(self) -> None:
        self.completions = [Completion([])] * self.options.samples
        self.unfinished = self.options.samples

    @property
    def target(self) -> LoadedModel:
        """The target, which is known once the request has been submitted."""
        assert self.policy is not None
        return self.policy.target

    @property
    def seed_index(self) -> int:
        return 0 if self.has_own_seed else self.prompt.index

    @property
    def limit(self) -> int:
        return self.prompt.limit(self.options)

    @property
    def is_finished(self) -> bool:
        return not self.unfinished

    @property
    def is_over(self) -> bool:
        """Whether nothing more will be decoded for it."""
        return self.is_finished or self.is_cancelled or self.failure is not None


def read_completion(
    view: DecodeState | BeamState, row: int, gamma: int, seconds: float, draft: str
) -> Completion:
    """`view` is a state that has been copied to the host."""
    view = jax.tree.map(lambda array: array[row], view)
    calls = int(view.calls)
    output = slice(view.start, view.length)
    if isinstance(view, DecodeState):
        origin = view.origin[output].tolist()
        counts = calls, int(view.drafted), origin.count(DRAFT)
        token_stats = None if view.token_stats is None else view.token_stats[output]
        tokens = view.tokens[output].tolist()
        stopped = bool(view.stopped)
        return Completion(
            tokens, *counts, stopped, origin, token_stats, seconds=seconds, draft=draft
        )

    best = view.search.finished if view.search.finished.lengths.any() else view.search.live
    beams = [
        Hypothesis(text[view.start :][:length].tolist(), float(score), bool(stopped))
        for text, score, length, stopped in zip(*best, strict=True)
    ][::-1]
    steps_saved = int(view.length - view.start) - calls  # A search counts steps, and not tokens.
    counts = calls, calls * gamma, steps_saved
    search = {"beams": beams, "cut_short": bool(view.cut_short), "seconds": seconds, "draft": draft}
    return Completion(beams[0].tokens, *counts, beams[0].stopped, **search)  # type: ignore[arg-type]
