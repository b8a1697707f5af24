"""The clock by which the engine times its programs, and so chooses among strategies."""

import time

now = time.perf_counter  # In seconds. Tests put a fake one here.
