"""A program that has outlines-core turn an expression or a schema into an automaton over bytes.

That can take exponential time and memory, in code that cannot be interrupted, so it runs in a
process of its own. It imports nothing of this package, and so starts at once.
"""

import array
import contextlib
import json
import marshal
import re
import resource
import sys

BYTES = 256


def compile_expression(expression: str, max_states: int) -> tuple[bytes, list[int]]:
    """A row of int16 for each state, and the accepting states. 0 is the start, and 1 is dead."""
    from outlines_core import Index, Vocabulary

    vocabulary = Vocabulary(BYTES, {bytes([byte]): [byte] for byte in range(BYTES)})
    # Without \z the first alternative that matches wins, and `a|ab` never gives ab. The empty
    # alternative matches at once, which stops the library from also following a match from each
    # later byte, in exponentially many states. Two zeros then lead from there to the expression.
    # The first must match by itself, or the library drops it for following a match.
    index = Index(rf"\x00\x00(?:{expression})\z|\x00\z|", vocabulary)
    start = index.get_next_state(index.get_next_state(index.get_initial_state(), 0), 0)
    if start is None:
        raise ValueError("no text matches it")
    numbers = {start: 0, None: 1}
    states = [start, None]
    table = array.array("h")
    for state in states:
        row = [1] * BYTES
        for byte in sorted(state and index.get_allowed_tokens(state) or ()):
            if byte < BYTES:
                after = index.get_next_state(state, byte)
                row[byte] = numbers.setdefault(after, len(states))
                states += [after] * (row[byte] == len(states))
        if len(states) > max_states:
            raise MemoryError
        table.extend(row)
    return table.tobytes(), [numbers[state] for state in index.get_final_states() & numbers.keys()]


def main(kind: str, source: str, max_states: int, max_bytes: int, max_seconds: int) -> object:
    """The automaton, or a message if the source is faulty. One too large ends the process."""
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CPU, (max_seconds, max_seconds + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    from outlines_core.json_schema import build_regex_from_schema

    remark = None
    if kind == "regex":
        try:
            re.compile(source)
        except (re.error, OverflowError, RecursionError) as error:
            remark = str(error)  # The library's own messages name no cause.
        if remark and "unbalanced" in remark:  # Our brackets around it would hide that.
            return remark
    try:
        expression = build_regex_from_schema(source) if kind == "json_schema" else source
        return compile_expression(expression, max_states)
    except (ValueError, TypeError) as error:
        return remark or str(error)


if __name__ == "__main__":
    sys.stdout.buffer.write(marshal.dumps(main(*json.load(sys.stdin))))  # type: ignore[arg-type]
