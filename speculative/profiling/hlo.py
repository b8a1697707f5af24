"""Sums a cost over the instructions that a compiled program runs, from the text of its HLO."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from speculative.kernels.cuda import chain

# The names of `jax.named_scope`s in the decoding loop.
_DRAFT, _CATCH_UP = "draft", "catch_up"

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)
_CALLEES = re.compile(r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{.*?\}|\S+)")
_CONTROL_FLOW = ("while", "conditional", "call")
_WITHOUT_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")


class Instruction(NamedTuple):
    shape: str
    opcode: str
    attributes: str

    def find(self, pattern: str) -> str:
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    @property
    def trip_count(self) -> int | None:
        """None unless it is a loop whose length the compiler knows."""
        return int(self.find(r'"known_trip_count":\{"n":"(\d+)"') or 0) or None


Cost = Callable[[Instruction], int]  # A loop's own cost is paid on each iteration.


def tpu_cycles(instruction: Instruction) -> int:
    """The compiler's estimate. It has none for async copies, collectives, scatters or gathers."""
    return int(instruction.find(r'"estimated_cycles":"(\d+)"') or 0)


def gpu_launches(instruction: Instruction) -> int:
    chained = len(chain.kernels_in(instruction.attributes))
    return chained or instruction.opcode not in _CONTROL_FLOW + _WITHOUT_KERNEL


def gpu_host_waits(instruction: Instruction) -> int:
    """XLA:GPU copies to the host the condition of a branch, or of a loop of unknown length."""
    return instruction.opcode in ("while", "conditional") and instruction.trip_count is None


class HloModule:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self._computations[name] = [*map(Instruction._make, _INSTRUCTION.findall(body))]
            if is_entry:
                self.entry = self._computations[name]

    def loop_costs(self, cost: Cost, gamma: int) -> tuple[int, int, int]:
        """The target's and the drafter's costs in a block of γ, and the cost outside the loop.

        The decoding loop is the longest `while` of the entry computation.
        """
        loops = (each for each in self.entry if each.opcode == "while")
        loop = max(loops, key=lambda loop: len(list(self.walk([loop]))))
        (iteration,) = self._callees(loop)
        target, draft = self.costs(cost, iteration, draft_trips=gamma)
        outside = sum(self.costs(cost, [each for each in self.entry if each is not loop]))
        return target + cost(loop), draft, outside

    def costs(
        self,
        cost: Cost,
        computation: list[Instruction],
        target_trips: int = 1,
        draft_trips: int = 1,
        in_draft: bool = False,
    ) -> tuple[int, int]:
        """The cost outside the drafter's scope, and inside it.

        The trip counts apply to outermost loops of unknown length. Nested ones count once.
        """
        target = draft = 0
        for instruction in computation:
            scopes = instruction.find(r'op_name="(.*?)"').split("/")
            if _CATCH_UP in scopes:  # Catching up happens only after blocks without drafting.
                continue
            is_draft = in_draft or _DRAFT in scopes
            is_loop = instruction.opcode == "while"
            inner = (1, 1) if is_loop else (target_trips, draft_trips)
            called = (self.costs(cost, c, *inner, is_draft) for c in self._callees(instruction))
            called_target, called_draft = max(called, key=sum, default=(0, 0))
            assumed = draft_trips if is_draft else target_trips
            trips = (instruction.trip_count or assumed) if is_loop else 1
            target += trips * (called_target + cost(instruction) * (not is_draft))
            draft += trips * (called_draft + cost(instruction) * is_draft)
        return target, draft

    def walk(self, computation: list[Instruction]) -> Iterator[Instruction]:
        """Every instruction that runs, with a fusion as one."""
        for instruction in computation:
            yield instruction
            for callee in self._callees(instruction):
                yield from self.walk(callee)

    def _callees(self, instruction: Instruction) -> list[list[Instruction]]:
        """A conditional's branches, or a loop's condition and body as one."""
        if instruction.opcode not in _CONTROL_FLOW:
            return []
        names = re.findall(r"%([\w.-]+)", " ".join(_CALLEES.findall(instruction.attributes)))
        callees = [self._computations[name] for name in names]
        return [sum(callees, [])] if instruction.opcode == "while" else callees
