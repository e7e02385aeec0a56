"""The two ways to wait for an answer: blocking, and with asyncio."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any, TypeVar

from typing_extensions import Self

from evenhand.client import encoding
from evenhand.client.assignment import Assignment, Interleaved
from evenhand.client.core import Core, Id, Question
from evenhand.client.process_state import EXIT_TIMEOUT_S

T = TypeVar("T")


class Client(Core):
    """Safe to share between threads, and across `fork`. Only a mistake in a call's own arguments raises."""

    def assign(
        self,
        unit: Id | None = None,
        *,
        units: Mapping[str, Id] | None = None,
        attributes: Mapping[str, Any] | None = None,
        layers: Sequence[str] | None = None,
        id: Id | None = None,
        expose: bool = True,
    ) -> Assignment:
        """The parameters to serve a unit. Its exposure is queued, unless they are only the defaults."""
        return self._wait(self._assign(encoding.request(unit, units, attributes, id), layers, expose))

    def interleave(
        self,
        experiment: str,
        unit: Id | None = None,
        *,
        request: Id,
        rankings: Mapping[str, Sequence[Id]],
        k: int | None = None,
        offset: int = 0,
        units: Mapping[str, Id] | None = None,
        attributes: Mapping[str, Any] | None = None,
        expose: bool = True,
    ) -> Interleaved:
        """A page merged from each arm's ranking. If Evenhand cannot decide, it is from the first alone."""
        message = encoding.optional(unit=unit, units=units, attributes=attributes, k=k)
        message.update(experiment=experiment, request=request, rankings=rankings, offset=offset)
        return self._wait(self._interleave(message, expose))

    def wait_until_ready(self, timeout_s: float = 5.0) -> bool:
        """Whether a local client got its first config in time. A remote one is always ready."""
        return self._wait_until_ready(timeout_s)

    def flush(self, timeout_s: float = EXIT_TIMEOUT_S) -> bool:
        """Whether the server answered in time for all events so far. Those that are left stay queued."""
        return self._threads().event_queue.flush(timeout_s)

    def close(self, timeout_s: float = EXIT_TIMEOUT_S) -> None:
        """Flush, and stop. It happens by itself at exit."""
        self._close(timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, step: T | Question[T]) -> T:
        if type(step) is not Question:
            return step  # type: ignore[return-value]
        try:
            outcome = step.future.result(self._options.deadline_s)
        except futures.TimeoutError:
            step.future.cancel()
            outcome = None
        return step.settle(outcome)


class AsyncClient(Core):
    """`Client`, with coroutines for the methods that can wait. It is tied to no one event loop."""

    async def assign(
        self,
        unit: Id | None = None,
        *,
        units: Mapping[str, Id] | None = None,
        attributes: Mapping[str, Any] | None = None,
        layers: Sequence[str] | None = None,
        id: Id | None = None,
        expose: bool = True,
    ) -> Assignment:
        return await self._wait(self._assign(encoding.request(unit, units, attributes, id), layers, expose))

    async def interleave(
        self,
        experiment: str,
        unit: Id | None = None,
        *,
        request: Id,
        rankings: Mapping[str, Sequence[Id]],
        k: int | None = None,
        offset: int = 0,
        units: Mapping[str, Id] | None = None,
        attributes: Mapping[str, Any] | None = None,
        expose: bool = True,
    ) -> Interleaved:
        message = encoding.optional(unit=unit, units=units, attributes=attributes, k=k)
        message.update(experiment=experiment, request=request, rankings=rankings, offset=offset)
        return await self._wait(self._interleave(message, expose))

    async def wait_until_ready(self, timeout_s: float = 5.0) -> bool:
        return await asyncio.to_thread(self._wait_until_ready, timeout_s)

    async def flush(self, timeout_s: float = EXIT_TIMEOUT_S) -> bool:
        return await asyncio.to_thread(self._threads().event_queue.flush, timeout_s)

    async def close(self, timeout_s: float = EXIT_TIMEOUT_S) -> None:
        await asyncio.to_thread(self._close, timeout_s)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _wait(self, step: T | Question[T]) -> T:
        if type(step) is not Question:
            return step  # type: ignore[return-value]
        future = asyncio.wrap_future(step.future)
        try:
            done, _ = await asyncio.wait([future], timeout=self._options.deadline_s)
        finally:
            future.cancel()
        return step.settle(future.result() if done else None)
