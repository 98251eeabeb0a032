"""Waiting for a task, from a thread or from a coroutine.

A task is written once, as a generator that yields its Call whenever it has to wait for that. Any
other value that it yields is for its user.
"""

import inspect
import threading
from collections.abc import Generator
from contextlib import closing
from typing import Any, Generic, TypeAlias, TypeVar

from llamacy.engine.call import Call
from llamacy.errors import AbortedError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Self = TypeVar("_Self", bound="Pending[Any]")

Task: TypeAlias = Generator[Call, None, _Result]
Steps: TypeAlias = Generator[Call | _Item, None, _Result]


def finish(task: Task[_Result]) -> _Result:
    """Runs a task to its end, and returns its result."""
    with closing(task):
        while True:
            try:
                call = next(task)
            except StopIteration as end:
                result: _Result = end.value
                return result
            call.wait()


class End:
    """What an iterator gives once it has ended or is closed."""


class Pending(Generic[_Item]):
    """An iterator, for `for` or `async for`, over results as they are computed.

    Nothing runs until it is first read. Closing it, or leaving its `with` block, ends its work.
    """

    def __init__(
        self, steps: Steps[_Item, Any], *, has_thread: bool, reads_inputs: bool = True
    ) -> None:
        self._steps = steps
        self._has_thread, self._reads_inputs = has_thread, reads_inputs
        self._call: Call | None = None
        self._closed = False
        self._lock = threading.RLock()

    def _end(self, value: Any) -> None:
        """Receives what the task returned."""

    def _may_be_slow(self) -> bool:
        """Says whether the next step may read and tokenise inputs, which needs a thread."""
        return self._reads_inputs

    def _advance(self) -> _Item | Call | End:
        with self._lock:
            self._call = None
            try:
                step = End() if self._closed else next(self._steps)
            except StopIteration as end:
                self._end(end.value)
                return End()
            if isinstance(step, Call):
                self._call = step
            if not self._closed:
                return step
            self.close()  # One that came just before that line found no call to cancel.
            return End()

    def _next(self) -> _Item | End:
        with self._lock:
            try:
                while isinstance(step := self._advance(), Call):
                    step.wait()
            except BaseException as error:
                was_closed = self._closed
                self.close()
                if was_closed and isinstance(error, AbortedError):
                    return End()
                raise
            return step

    def _cancel(self) -> None:
        self._closed = True
        if call := self._call:
            call.cancel()

    def close(self) -> None:
        """Ends the work, also while another thread is waiting for it."""
        self._cancel()
        with self._lock:
            self._call = None
            if inspect.getgeneratorstate(self._steps) != inspect.GEN_RUNNING:
                self._steps.close()

    async def aclose(self) -> None:
        """Is `close` for a coroutine."""
        import asyncio

        self._cancel()
        await asyncio.to_thread(self.close)

    def __iter__(self: _Self) -> _Self:
        return self

    def __next__(self) -> _Item:
        if isinstance(item := self._next(), End):
            raise StopIteration
        return item

    def __aiter__(self: _Self) -> _Self:
        return self

    async def __anext__(self) -> _Item:
        item = await (self._next_from_engine() if self._has_thread else self._next_in_a_thread())
        if isinstance(item, End):
            raise StopAsyncIteration
        return item

    async def _next_from_engine(self) -> _Item | End:
        import asyncio

        try:
            while True:
                is_slow = self._may_be_slow()
                step = await asyncio.to_thread(self._advance) if is_slow else self._advance()
                if not isinstance(step, Call):
                    return step
                await step.wait_async()
        except BaseException:
            self._cancel()
            # A thread that is still taking a step will close it afterwards.
            if self._lock.acquire(blocking=False):
                try:
                    self.close()
                finally:
                    self._lock.release()
            raise

    async def _next_in_a_thread(self) -> _Item | End:
        import asyncio

        try:
            return await asyncio.to_thread(self._next)
        except asyncio.CancelledError:
            await self.aclose()
            raise

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class _Awaited(Pending[None]):
    """A task that has a result and no items. Its first step prepares all its inputs."""

    result: Any = None

    def _end(self, value: Any) -> None:
        self.result = value

    def _may_be_slow(self) -> bool:
        return self._call is None


async def finish_async(task: Task[Any]) -> Any:
    """Runs an engine's task to its end, without blocking the event loop."""
    awaited = _Awaited(task, has_thread=True)
    await anext(awaited, None)
    return awaited.result
