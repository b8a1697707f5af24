"""Decides which requests share a batch, and when each starts. It needs no model.

A request waits only behind those of its own caller. If no running batch suits a caller's first
request, that request starts a batch of its own.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from speculative.engine import sizing
from speculative.engine.request import Request
from speculative.engine.sizing import Footprint, Geometry
from speculative.options import Options

MAX_BATCHES = 4  # One caller may have this many batches at once. Each holds its own caches.

_WIDTH_RANGE = 4  # Inputs this many times narrower than a batch's do not queue for its slots.
_ADMITTED_BATCHES = 2  # Requests for this many full batches are admitted, so that slots refill.


@dataclasses.dataclass(eq=False)
class Roster:
    """The requests that have been admitted to one batch."""

    geometry: Geometry
    footprint: Footprint  # It covers every request that has joined.
    capacity: int  # The output tokens that the batch's buffers hold now.
    peak: int  # The most requests that the first caller has had waiting.
    requests: dict[Request, Footprint] = dataclasses.field(default_factory=dict)  # Unfinished.
    # The requests that have not been prefilled yet.
    queue: collections.deque[Request] = dataclasses.field(default_factory=collections.deque)
    backlog: int = 0  # The requests of like settings that have not been admitted.
    is_started: bool = False
    is_closed: bool = False  # Whether it takes no more requests, so that it will end.

    @property
    def first(self) -> Request:
        return next(iter(self.requests))

    @property
    def callers(self) -> set[object]:
        return {request.caller for request in self.requests}

    @property
    def is_paused(self) -> bool:
        """Whether it holds only streams that nobody is reading."""
        return bool(self.requests) and all(request.is_paused for request in self.requests)

    @property
    def least_need(self) -> int:
        """The slots that its smallest request would take alone."""
        return min((own.slots for own in self.requests.values()), default=self.footprint.slots)

    def add(self, request: Request, own: Footprint, shared: Footprint) -> None:
        self.footprint = shared
        self.requests[request] = own
        self.queue.append(request)

    def remove(self, gone: Iterable[Request]) -> None:
        if gone := self.requests.keys() & gone:
            self.requests = {each: own for each, own in self.requests.items() if each not in gone}
            self.queue = collections.deque(each for each in self.queue if each not in gone)


def footprint_of(geometry: Geometry, request: Request) -> Footprint:
    prompt = request.prompt
    options = request.options
    lengths = len(prompt.tokens), len(prompt.forced), request.limit
    rows = options.samples * options.num_beams
    # A large batch may not draft, and a size that varies would change some verifiers' tokens.
    is_free = options.gamma in ("auto", 0) and not (options.draft_nodes or options.depends_on_draft)
    return sizing.footprint(geometry, *lengths, rows, options.batch_size, follows_memory=is_free)


def joined(roster: Roster, request: Request, need: Footprint, backlog: int) -> Footprint | None:
    """The batch's footprint once the request has joined, or None if it may not join.

    `backlog` counts the waiting requests of its caller, with this one.
    """
    present = roster.footprint
    profile = roster.geometry.profile
    shared = present.covering(need)
    if roster.is_closed or (roster.is_paused and not request.is_streamed):
        return None
    if shared.slots > sizing.ROW_RANGE * min(need.slots, roster.least_need):
        return None
    callers = roster.callers
    is_caller_in_batch = request.caller in callers
    # Another caller's long output does not make a new row start large.
    if not is_caller_in_batch and roster.capacity > sizing.ROW_RANGE * profile.first_capacity:
        return None

    is_private = callers <= {request.caller}
    width = max(need.widths)
    is_alike = width <= max(present.widths) < width * _WIDTH_RANGE and present.max_size > 1
    if is_alike and roster.is_started:
        most = need.max_size if profile.skips_unused else present.max_size
        shared = shared._replace(max_size=most)
        if is_private:  # Only here may requests queue for slots, since all have one caller.
            return shared
    needed = 1 if is_caller_in_batch and (is_alike or not roster.is_started) else backlog
    return shared if len(roster.requests) + needed <= shared.max_size else None


@dataclasses.dataclass(eq=False)
class Group:
    """Requests whose weights and settings let them share a compiled program."""

    options: Options
    batch_key: object
    policy: object
    geometry: Geometry
    waiting: dict[object, collections.deque[Request]] = dataclasses.field(default_factory=dict)
    peaks: dict[object, int] = dataclasses.field(default_factory=dict)  # Of each caller's queue.
    rosters: list[Roster] = dataclasses.field(default_factory=list)

    def takes(self, request: Request) -> bool:
        if request.policy is not self.policy or request.batch_key is not self.batch_key:
            return False
        own = self.options
        other = request.options
        return other is own or other.batch_settings == own.batch_settings

    def add(self, request: Request) -> None:
        queue = self.waiting.setdefault(request.caller, collections.deque())
        queue.append(request)
        self.peaks[request.caller] = max(self.peaks.get(request.caller, 0), len(queue))

    def remove(self, gone: set[Request]) -> None:
        for roster in self.rosters:
            roster.remove(gone)
        for caller in self.waiting.keys() & {request.caller for request in gone}:
            self.waiting[caller] = collections.deque(
                request for request in self.waiting[caller] if request not in gone
            )


def admit(groups: Sequence[Group]) -> list[Group]:
    """Moves waiting requests into batches, and gives the groups that still have requests."""
    batches = collections.Counter(each for roster in rosters_of(groups) for each in roster.callers)
    for group in groups:
        if group.waiting:
            _admit_to(group, batches)
        group.rosters = [roster for roster in group.rosters if roster.requests]
        for roster in group.rosters:
            roster.backlog = sum(map(len, group.waiting.values()))
    return [group for group in groups if group.rosters or group.waiting]


def rosters_of(groups: Iterable[Group]) -> list[Roster]:
    return [roster for group in groups for roster in group.rosters]


def longest_first(requests: Iterable[Request]) -> list[Request]:
    """Rows of like length end together, and a lack of memory shows at once.

    Requests that run one at a time keep their order.
    """
    return sorted(requests, key=lambda r: -len(r.prompt.tokens) * (r.options.batch_size != 1))


def _admit_to(group: Group, batches: collections.Counter[object]) -> None:
    """The caller with the fewest admitted requests goes first. `batches` counts by caller."""
    admitted = [request for roster in group.rosters for request in roster.requests]
    counts = collections.Counter(request.caller for request in admitted)
    load = sum(not request.is_paused for request in admitted)
    geometry = group.geometry
    for caller in sorted(group.waiting, key=counts.__getitem__):
        queue = group.waiting[caller]
        while queue and (counts[caller] or batches[caller] < MAX_BATCHES):
            need = footprint_of(geometry, queue[0])
            if counts[caller] and load >= _ADMITTED_BATCHES * need.max_size:
                break
            offers = ((each, joined(each, queue[0], need, len(queue))) for each in group.rosters)
            roster, shared = next(((each, room) for each, room in offers if room), (None, need))
            if roster is None and counts[caller]:
                break
            if roster is None:
                roster = Roster(
                    geometry, need, geometry.profile.first_capacity, group.peaks[caller]
                )
                group.rosters.append(roster)
            roster.add(queue.popleft(), need, shared)
            batches[caller] += not counts[caller]
            counts[caller] += 1
            load += 1
        if not queue:
            del group.waiting[caller], group.peaks[caller]
