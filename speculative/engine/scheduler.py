"""Continuous batching over token ids. Requests are added, stepped and removed at any time."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence

from speculative.engine import shapes
from speculative.engine.batch import Batch, Stats
from speculative.engine.controls import Controls
from speculative.engine.programs import Programs
from speculative.engine.request import Prompt, Request
from speculative.models.model import LoadedModel
from speculative.options import Options
from speculative.policy import Choice
from speculative.timing import profile_of


@dataclasses.dataclass(eq=False)
class _Group:
    """Requests whose settings let them share a compiled program. One batch runs at a time."""

    options: Options
    waiting: collections.deque[Request] = dataclasses.field(default_factory=collections.deque)
    batch: Batch | None = None
    is_sorted: bool = False
    peak: int = 0  # The most that have waited. The last batch is padded to the shape of the others.

    def takes(self, options: Options) -> bool:
        return options is self.options or options.batch_settings == self.options.batch_settings


class Scheduler:
    """`choose` is `Policy.choose`, or a stand-in that gives a decoder of its own."""

    def __init__(
        self,
        target: LoadedModel,
        choose: Callable[..., Choice],
        controls: Controls,
        programs: Programs,
    ) -> None:
        self.stats = Stats()
        self._target, self._choose = target, choose
        self._controls, self._programs = controls, programs
        self._groups: collections.deque[_Group] = collections.deque()

    @property
    def has_requests(self) -> bool:
        return bool(self._groups)

    def add(self, prompt: Prompt, options: Options) -> Request:
        """It joins a running batch if one fits it, and otherwise waits for the next."""
        request = Request(prompt, options)
        group = next((group for group in self._groups if group.takes(options)), None)
        if group is None:
            self._groups.append(group := _Group(options))
        if group.batch and not group.waiting and group.batch.fits(request):
            group.batch.add(request)
        else:
            group.waiting.append(request)
            group.is_sorted, group.peak = False, max(group.peak, len(group.waiting))
        return request

    def remove(self, request: Request) -> None:
        """The request keeps its completions so far, and frees its slots."""
        for group in list(self._groups):
            if request in group.waiting:
                group.waiting.remove(request)
            elif group.batch:
                group.batch.remove(request)
            self._drop_if_finished(group)

    def step(self, stream: bool = False) -> list[Request]:
        """Runs one batch for about a second, and gives the requests that finished.

        With `stream` it runs one block, and updates the completions of unfinished requests too.
        Groups of requests that cannot share a batch take turns.
        """
        if not self._groups:
            return []
        group = self._groups[0]
        self._groups.rotate(-1)
        group.batch = group.batch or self._next_batch(group)
        finished = group.batch.step(stream)
        self._drop_if_finished(group)
        return finished

    def run(self, prompts: Sequence[Prompt], options: Options) -> Iterator[Request]:
        """Yields the finished requests in order, each as soon as the earlier ones are done.

        One that failed is left out, and its error is raised at the end. After an interruption,
        those that had finished are still yielded.
        """
        pending = collections.deque(self.add(prompt, options) for prompt in prompts)
        errors = []
        try:
            while pending:
                self.step()
                while pending and pending[0].is_finished:
                    if (request := pending.popleft()).error:
                        errors.append(request.error)
                    else:
                        yield request
        except (Exception, KeyboardInterrupt):
            yield from (request for request in pending if request.is_finished and not request.error)
            raise
        if errors:
            raise errors[0]

    def batch_for(self, prompts: Sequence[Prompt], options: Options) -> Batch:
        """The batch that these prompts would start in, to compile or to profile. It is not run."""
        waiting = collections.deque(Request(prompt, options) for prompt in prompts)
        return self._next_batch(_Group(options, waiting, peak=len(prompts)))

    def _next_batch(self, group: _Group) -> Batch:
        """Longest first: rows of like length end together, and a lack of memory shows at once."""
        options, target = group.options, self._target
        if not group.is_sorted and options.batch_size != 1:
            by_length = sorted(group.waiting, key=lambda request: -len(request.prompt.tokens))
            group.waiting, group.is_sorted = collections.deque(by_length), True
        waiting = group.waiting
        max_size = shapes.max_batch_size(waiting[0].prompt, options, target)
        size = shapes.padded_batch_size(min(max_size, group.peak), target, options.batch_size)
        requests = [waiting.popleft() for _ in range(min(max_size, len(waiting)))]

        length = statistics.fmean(len(request.prompt.tokens) for request in requests)
        rows = size * options.samples, len(requests) * options.samples
        choice = self._choose(options, self._controls.rules(options), *rows, length)
        batch = Batch(self._programs, target, choice, requests, size, max_size, self.stats)
        # Where a finished row costs as much as a live one, waiting requests take its slot.
        if max_size > 1 and not profile_of(target.backend).skips_unused:
            for _ in list(itertools.takewhile(batch.fits, waiting)):
                batch.add(waiting.popleft())
        return batch

    def _drop_if_finished(self, group: _Group) -> None:
        if group.batch and group.batch.is_finished:
            group.batch = None
        if not (group.batch or group.waiting):
            self._groups.remove(group)
