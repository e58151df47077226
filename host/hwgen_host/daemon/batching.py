"""Dynamic batching: requests that arrive while one batch runs form the next batch."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BATCH_ITEMS = 256


class DynamicBatcher(Generic[Item, Result]):
    """`process` returns a result or an exception for each item. No item waits for a timer."""

    def __init__(
        self, process: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]]
    ) -> None:
        self.lock = asyncio.Lock()  # held while a batch runs
        self._process = process
        self._pending: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        """Cancelling the future drops the item, unless its batch has started."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._pending.append((item, future))
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._process_pending())
        return future

    async def _process_pending(self) -> None:
        while self._pending:
            async with self.lock:
                count = min(len(self._pending), MAX_BATCH_ITEMS)
                entries = (self._pending.popleft() for _ in range(count))
                batch = [(item, future) for item, future in entries if not future.cancelled()]
                try:
                    results = await self._process([item for item, _ in batch])
                except Exception as error:
                    results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
