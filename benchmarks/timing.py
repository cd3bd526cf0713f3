"""Timing and tables, shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def wait_for_quiet() -> None:
    """Waits for the previous contender's threads to stop spinning."""
    for _ in range(500):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 9, seconds: float = 0.03
) -> dict[str, float]:
    """Seconds per call: the median of each round, and then the best round.

    Contenders take turns, so that a slow spell of the machine hits them all.
    """
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, call in contenders.items():
            wait_for_quiet()
            call()
            times, deadline = [], time.perf_counter() + seconds
            while len(times) < 3 or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(times))
    return best


def print_row(*cells: object) -> None:
    shown = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(shown) + " |", flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> None:
    print()
    print_row(*header)
    print("|" + "---|" * len(header))
    for row in rows:
        print_row(*row)
