"""The public clients: `Client`, which blocks, and `AsyncClient`, for asyncio."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any, TypeVar

from typing_extensions import Self

from evenhand.client import encoding
from evenhand.client.assignment import Assignment, Interleaved
from evenhand.client.core import Core, Id, PendingRequest
from evenhand.client.process_state import EXIT_TIMEOUT_S

T = TypeVar("T")


class Client(Core):
    """The blocking client. It is thread-safe and fork-safe, and a call raises only for invalid arguments."""

    def assign(
        self,
        unit: Id | None = None,
        *,
        units: Mapping[str, Id] | None = None,
        attributes: Mapping[str, Any] | None = None,
        layers: Sequence[str] | None = None,
        id: Id | None = None,
        expose: bool = True,
        properties: Mapping[str, Any] | None = None,
    ) -> Assignment:
        """Returns the parameters to serve a unit, and queues the exposure unless the call fell back."""
        return self._wait(
            self._assign(encoding.request(unit, units, attributes, id, properties), layers, expose)
        )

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
        properties: Mapping[str, Any] | None = None,
    ) -> Interleaved:
        """Merges the arms' rankings into a page. On a fallback, the page is from the first ranking alone."""
        message = encoding.optional(unit=unit, units=units, attributes=attributes, properties=properties, k=k)
        message.update(experiment=experiment, request=request, rankings=rankings, offset=offset)
        return self._wait(self._interleave(message, expose))

    def wait_until_ready(self, timeout_s: float = 5.0) -> bool:
        """Waits for a local client's first config, and returns whether it came. Remote clients need none."""
        return self._wait_until_ready(timeout_s)

    def flush(self, timeout_s: float = EXIT_TIMEOUT_S) -> bool:
        """Sends the queued events, and returns whether that finished in time. Unsent ones stay queued."""
        return self._threads().event_queue.flush(timeout_s)

    def close(self, timeout_s: float = EXIT_TIMEOUT_S) -> None:
        """Flushes the queue and stops the threads. This also happens automatically at exit."""
        self._close(timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, call: T | PendingRequest[T]) -> T:
        if type(call) is not PendingRequest:
            return call  # type: ignore[return-value]
        try:
            outcome = call.future.result(self._options.deadline_s)
        except futures.TimeoutError:
            call.future.cancel()
            outcome = None
        return call.result(outcome)


class AsyncClient(Core):
    """Like `Client`, with coroutines for the methods that can wait. It works on any event loop."""

    async def assign(
        self,
        unit: Id | None = None,
        *,
        units: Mapping[str, Id] | None = None,
        attributes: Mapping[str, Any] | None = None,
        layers: Sequence[str] | None = None,
        id: Id | None = None,
        expose: bool = True,
        properties: Mapping[str, Any] | None = None,
    ) -> Assignment:
        return await self._wait(
            self._assign(encoding.request(unit, units, attributes, id, properties), layers, expose)
        )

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
        properties: Mapping[str, Any] | None = None,
    ) -> Interleaved:
        message = encoding.optional(unit=unit, units=units, attributes=attributes, properties=properties, k=k)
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

    async def _wait(self, call: T | PendingRequest[T]) -> T:
        if type(call) is not PendingRequest:
            return call  # type: ignore[return-value]
        future = asyncio.wrap_future(call.future)
        try:
            done, _ = await asyncio.wait([future], timeout=self._options.deadline_s)
        finally:
            future.cancel()
        return call.result(future.result() if done else None)
