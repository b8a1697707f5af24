"""Continuous batching over token ids. Requests are added, stepped and removed at any time."""

import collections
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from speculative.engine import admission, recovery, shapes
from speculative.engine.admission import Group, Roster
from speculative.engine.background import Background
from speculative.engine.batch import Batch, Control
from speculative.engine.prefill import Prefiller
from speculative.engine.request import Prompt, Request
from speculative.engine.rows import Stats
from speculative.engine.rules_builder import RulesBuilder
from speculative.engine.sizing import Geometry, Room
from speculative.engine.turns import Turns, alone_on_mesh
from speculative.options import Options
from speculative.policy.policy import Policy

# A call of the loop cannot be interrupted, and a call for each block would cost a tenth of the
# speed. Where threads share a scheduler, a new request should not have to wait as long.
_CALL_SECONDS, _SHARED_CALL_SECONDS = 0.8, 0.1
_STREAMED_CALL_SECONDS = 0.05  # A reader cannot notice such a pause.
_STREAMED_CALLS = 4  # A batch that has a reader gets this many calls in a row.


@dataclasses.dataclass
class Models:
    """The one owner of a generator's weights.

    A `Policy` never changes its target or its drafters, and each request keeps the policy that it
    began with. So to replace the weights, assign another policy here.
    """

    policy: Policy
    room: Room | None = None  # An accelerator's free memory just after loading.


class Scheduler:
    """Any thread may add and remove requests, and wait for them. `step` is for one at a time."""

    def __init__(
        self,
        models: Models,
        control: Control,
        rules_builder: RulesBuilder,
        prefiller: Prefiller,
        background: Background,
    ) -> None:
        self.stats = Stats()
        self.has_few_shapes = False  # See `Geometry.with_few_shapes`.
        self._models = models
        self._control = control
        self._rules_builder = rules_builder
        self._prefiller = prefiller
        self._background = background
        self._turns = Turns()
        # Only the thread that has the turn changes these.
        self._requests: dict[Request, None] = {}
        self._callers: set[object] = set()
        self._groups: list[Group] = []
        self._batches: dict[Roster, Batch | None] = {}  # In the order of their next turns.
        self._streamed_calls = 0
        # Other threads queue their additions and removals here.
        self._arrivals: collections.deque[Sequence[Request]] = collections.deque()
        self._departures: collections.deque[Request] = collections.deque()

    @property
    def has_requests(self) -> bool:
        return bool(self._requests or self._arrivals)

    def add(self, prompt: Prompt, options: Options) -> Request:
        """All requests that are added this way count as one caller's."""
        self.submit([request := Request(prompt, options)])
        return request

    def submit(self, requests: Sequence[Request]) -> None:
        policy = self._models.policy
        for request in requests:
            request.policy = request.policy or policy
        self._arrivals.append(requests)

    def remove(self, *requests: Request) -> None:
        """Cancels the requests and frees their slots. They keep their completions so far."""
        for request in (request for request in requests if not request.is_over):
            request.is_cancelled = True
            self._departures.append(request)
            self._turns.wake_waiters()
        with self._turns.take(lambda: self._turns.is_taken or not self._departures) as is_mine:
            if is_mine:
                with self._surviving_interruptions():
                    self._update()

    def step(self, stream: bool = False) -> list[Request]:
        """Runs one batch for about a second, and gives the requests that finished.

        With `stream` it runs one block, and updates the completions of unfinished requests too.
        Batches take turns.
        """
        finished, failure = self._step(stream)
        if failure is not None:
            raise failure
        return finished

    def wait(self, request: Request, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Blocks until the request is over, or `is_enough`. Waiting threads take turns to step."""

        def is_over() -> bool:
            return request.is_over or is_enough()

        def needs_helper() -> bool:
            """The main thread never decodes for other callers, since signals raise in it."""
            return _is_main_thread() and self._has_other_callers(request.caller)

        while not is_over():
            if needs_helper():
                helper = ThreadPoolExecutor(1)
                stepped = helper.submit(self._step_in_turn, is_over)
                helper.shutdown(wait=False)
                stepped.result()
            else:
                self._step_in_turn(lambda: is_over() or needs_helper())
        if request.failure is not None:
            raise request.failure

    def run(self, prompts: Sequence[Prompt], options: Options) -> Iterator[Request]:
        return self.complete([Request(prompt, options) for prompt in prompts])

    def complete(self, requests: Sequence[Request]) -> Generator[Request, None, None]:
        """Yields the finished requests in order, each as soon as the earlier ones are done.

        A failed request is left out, and its error is raised at the end. After an interruption,
        finished requests are still yielded.
        """
        pending = collections.deque(requests)
        errors = []
        caller = object()
        for request in requests:
            request.caller = caller
        try:
            self.submit(requests)
            while pending:
                self.wait(pending[0])
                if (request := pending.popleft()).error:
                    errors.append(request.error)
                else:
                    yield request
        except (Exception, KeyboardInterrupt):
            yield from (request for request in pending if request.is_finished and not request.error)
            raise
        finally:
            self.remove(*pending)
        if errors:
            raise errors[0]

    def batch_for(self, prompts: Sequence[Prompt], options: Options) -> Batch:
        """The batch that these prompts would start in, to compile or to profile. It is not run."""
        groups: list[Group] = []
        requests = (Request(prompt, options, policy=self._models.policy) for prompt in prompts)
        for request in admission.longest_first(requests):
            _join_group(groups, request, self._geometry)
        return self._new_batch(admission.admit(groups)[0].rosters[0])

    def _geometry(self, request: Request) -> Geometry:
        geometry = shapes.geometry_of(request.target)._replace(room=self._models.room)
        return geometry.with_few_shapes() if self.has_few_shapes else geometry

    def _has_other_callers(self, caller: object) -> bool:
        arriving = {requests[0].caller for requests in list(self._arrivals) if requests}
        return bool((arriving | self._callers) - {caller})

    def _step_in_turn(self, unless: Callable[[], bool]) -> None:
        """A batch's failure is raised by the caller whose requests it ended, and by no other."""
        with self._turns.take(unless) as is_mine:
            if is_mine and _is_main_thread():
                self.step()
            elif is_mine:
                self._step(stream=False)

    def _step(self, stream: bool) -> tuple[list[Request], Exception | None]:
        """The requests that finished, and any failure that has ended a caller's requests."""
        finished = []
        failure = None
        with self._surviving_interruptions():
            self._update()
            self._shrink_paused_batches()
            if roster := next((each for each in self._batches if not each.is_paused), None):
                try:
                    finished = self._step_batch(roster, stream)
                except Exception as error:
                    if _is_main_thread() and not recovery.lacks_memory(error):
                        # It may come from a signal handler, and so say nothing about the batch.
                        raise
                    failure = self._recover(roster, error)
                self._update(finished)
                self._shrink_paused_batches()
        return finished, failure

    def _step_batch(self, roster: Roster, stream: bool) -> list[Request]:
        backend = roster.first.target.backend
        if (batch := self._batches[roster]) is None:
            batch = self._batches[roster] = self._new_batch(roster)
            with alone_on_mesh(backend):
                batch.prepare()
                batch.start()
            self._update()  # Requests may have come or gone during the prefill.
            if not roster.requests:
                return []
        is_shared = self._turns.waiters or not _is_main_thread()
        is_private = roster.first.batch_key is not None
        seconds = _SHARED_CALL_SECONDS if is_shared and not is_private else _CALL_SECONDS
        readers = [each for each in roster.requests if each.is_streamed and not each.is_paused]
        if stream or any(each.is_urgent for each in readers):
            seconds = 0
        elif readers:
            seconds = _STREAMED_CALL_SECONDS
        self._streamed_calls = (self._streamed_calls + 1) % _STREAMED_CALLS if readers else 0
        if not self._streamed_calls:
            self._batches[roster] = self._batches.pop(roster)
        with alone_on_mesh(backend):
            return batch.step(seconds, stream or bool(readers))

    def _shrink_paused_batches(self) -> None:
        for roster, batch in list(self._batches.items()):
            if batch and roster.is_paused and batch.is_oversized:
                try:
                    with alone_on_mesh(roster.first.target.backend):
                        batch.shrink()
                except (RuntimeError, MemoryError) as error:
                    if not recovery.lacks_memory(error):
                        raise
                    roster.is_closed = True
                    self._restart(list(roster.requests))

    def _new_batch(self, roster: Roster) -> Batch:
        rules = self._rules_builder.rules(roster.first.options)
        return Batch(roster, rules, self._control, self._prefiller, self._background, self.stats)

    def _recover(self, roster: Roster, error: Exception) -> Exception | None:
        """Drops a batch that has failed. Its requests end, or start again in smaller batches."""
        group = next(group for group in self._groups if roster in group.rosters)
        running = [request for request in roster.requests if not request.is_finished]
        waiting = [
            request for caller in roster.callers for request in group.waiting.get(caller, ())
        ]
        roster.is_closed = True
        affected = [*roster.requests, *waiting]
        if recovery.lacks_memory(error):
            self._prefiller.forget_all()
        failure = recovery.revise(running, waiting, error) if running else None
        self._restart(affected)
        return failure

    def _restart(self, requests: list[Request]) -> None:
        """Takes the requests out of their batches. Those that are not over arrive again."""
        for request in (request for request in requests if not request.is_over):
            request.unfinished = request.options.samples
            self._arrivals.append([request])
        self._forget(set(requests))
        self._groups = admission.admit(self._groups)
        self._follow_groups()

    @contextlib.contextmanager
    def _surviving_interruptions(self) -> Iterator[None]:
        """An interruption can leave anything half done, so all unfinished requests start again."""
        try:
            yield
        except BaseException:
            self._groups = []
            self._restart(list(self._requests))
            raise

    def _update(self, finished: Sequence[Request] = ()) -> None:
        """A request leaves `_arrivals` only once it is in `_requests`, so that none is lost."""
        arrivals = list(self._arrivals)
        for request in admission.longest_first(itertools.chain(*arrivals)):
            if request not in self._requests and not request.is_over:
                self._requests[request] = None
                _join_group(self._groups, request, self._geometry)
        for _ in arrivals:
            self._arrivals.popleft()
        departures = [self._departures.popleft() for _ in range(len(self._departures))]
        self._forget({*finished, *departures})
        self._groups = admission.admit(self._groups)
        self._follow_groups()

    def _forget(self, gone: set[Request]) -> None:
        for group in self._groups if gone else ():
            group.remove(gone)
        for request in gone:
            self._requests.pop(request, None)

    def _follow_groups(self) -> None:
        """Drops the batches that have no requests left, and gives new ones the last turns."""
        rosters = dict.fromkeys(admission.rosters_of(self._groups))
        kept = {roster: batch for roster, batch in self._batches.items() if roster in rosters}
        self._batches = kept | {roster: None for roster in rosters if roster not in kept}
        waiting = (group.waiting for group in self._groups)
        self._callers = set().union(*waiting, *(roster.callers for roster in rosters))


def _join_group(
    groups: list[Group], request: Request, geometry_of: Callable[[Request], Geometry]
) -> None:
    group = next((group for group in groups if group.takes(request)), None)
    if group is None:
        geometry = geometry_of(request)
        groups.append(group := Group(request.options, request.batch_key, request.policy, geometry))
    group.add(request)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
