"""Ties native channels to asyncio's event loops."""

import asyncio
import os
from typing import TypeVar

from ._errors import InvalidError
from ._native import Channel, Request, Settings

Result = TypeVar("Result")

# Each turn works out the same moment afresh, and a little differently.
TIMER_SLACK_SECONDS = 0.001


class Pump:
    """Turns a channel when it has calls to send, bytes to read or a timer due."""

    def __init__(self, settings: Settings, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pid = os.getpid()
        self._channel: Channel | None = Channel(settings)
        self._timer: asyncio.TimerHandle | None = None
        self._is_flush_due = False
        self._is_closing = False
        loop.add_reader(self._channel.fileno(), self._turn)

    def submit(self, request: Request[Result]) -> asyncio.Future[Result]:
        if self._channel is None:
            raise InvalidError("the client is closed")
        future = self._loop.create_future()
        self._channel.submit(request, future)
        self._flush_soon()
        return future

    def close(self) -> None:
        """Any thread may call it, and so may the garbage collector in the middle of a turn."""
        self._is_closing = True
        if self._pid == os.getpid():
            try:
                self._loop.call_soon_threadsafe(self._turn)
            except RuntimeError:
                # The loop is closed, and the timer would keep the sockets until a collection.
                self._channel = self._timer = None

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        self._turn()

    def _ring(self) -> None:
        self._timer = None
        self._turn()

    def _turn(self) -> None:
        if self._channel is None:
            return
        ended, wait_seconds = self._channel.turn()
        for future, result, error in ended:
            if future.done():
                continue
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)
        if self._is_closing and self._channel.is_idle():
            self._loop.remove_reader(self._channel.fileno())
            self._channel = None
            self._set_timer(None)
        elif wait_seconds is not None:
            due = self._loop.time() + wait_seconds
            if self._timer is None or due < self._timer.when() - TIMER_SLACK_SECONDS:
                self._set_timer(self._loop.call_at(due, self._ring))

    def _set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer


class Pumps:
    """One client's pump on each loop. It has no lock, since a fork could inherit one held."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._by_loop: dict[asyncio.AbstractEventLoop, Pump] = {}
        self._is_closed = False

    def submit(self, request: Request[Result]) -> asyncio.Future[Result]:
        if self._is_closed:
            raise InvalidError("the client is closed")
        loop = asyncio.get_running_loop()
        return (self._by_loop.get(loop) or self._open(loop)).submit(request)

    def close(self) -> None:
        self._is_closed = True
        for loop in self._by_loop.copy():
            if pump := self._by_loop.pop(loop, None):
                pump.close()

    def _open(self, loop: asyncio.AbstractEventLoop) -> Pump:
        for other in self._by_loop.copy():
            if other.is_closed() and (stale := self._by_loop.pop(other, None)):
                stale.close()
        pump = self._by_loop[loop] = Pump(self.settings, loop)
        return pump
