"""Two shards at a time. Much of a shard's work is planning, small tables and Python, which take one core."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from evenhand_service.history.engine import Engine, Wrapped
from evenhand_service.pipeline.archive.snapshot import Shard


def in_pairs(engine: Engine, shards: Iterable[Shard], work: Callable[[Engine, Shard], None]) -> None:
    """Calls `work` for each shard, in no fixed order.

    One call runs only while the other is waiting for its engine, so they may add to the same sums.
    """
    if (sibling := engine.sibling()) is None:
        for shard in shards:
            work(engine, shard)
        return
    remaining, taking, turn, failed = iter(shards), threading.Lock(), threading.Lock(), threading.Event()

    @contextmanager
    def giving_way() -> Iterator[None]:
        turn.release()
        try:
            yield
        finally:
            turn.acquire()

    def take() -> Shard | None:
        with taking:
            return None if failed.is_set() else next(remaining, None)

    def run(own: Engine) -> None:
        try:
            while shard := take():
                with turn:
                    work(Wrapped(own, giving_way), shard)
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(run, sibling)
        run(engine)
    other.result()
