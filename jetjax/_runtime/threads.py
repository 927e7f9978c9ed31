"""An ordered, lazy map on a thread pool."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function(item)` in order, with at most two calls per thread in flight."""
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=2 * thread_count - 1)
