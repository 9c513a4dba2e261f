"""Keeps a frontend connected to whichever scheduler is running."""

import asyncio
import logging
import socket
from contextlib import suppress
from pathlib import Path
from typing import Final

from shoal.errors import Code, ShoalError
from shoal.frontend.scheduler_client.session import LOST, SchedulerSession
from shoal.ipc import runtime
from shoal.ipc.channel import Channel, ChannelClosedError
from shoal.ipc.memory_socket import CALL_LIMIT_S, accept_channel
from shoal.ipc.messages.commands import Command, ReplyT
from shoal.ipc.messages.inference import Refused
from shoal.ipc.reports.models import Refusal

logger = logging.getLogger(__name__)

_RETRY_S: Final = 0.1
_FIRST_TRY_S: Final = 2.0  # How long `start` waits for the first attempt to connect.


class SchedulerLink:
    """Connects to the scheduler in a runtime folder, and reconnects whenever it is lost.

    With `required_pid`, only that process is accepted as the scheduler. Otherwise, if the folder
    were removed, this frontend could join another server that had made a folder at the same path.
    """

    def __init__(
        self, folder: Path, allow_regions: bool = False, required_pid: int | None = None
    ) -> None:
        self.current: SchedulerSession | None = None  # None while there is no scheduler.
        self._required_pid = required_pid
        self._folder = folder
        self._allow_regions = allow_regions
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start connecting. Wait for one attempt, so that the first requests are not refused."""
        self._task = asyncio.create_task(self._stay_connected())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._tried.wait(), _FIRST_TRY_S)

    def session(self) -> SchedulerSession:
        """Return the current session, or raise if there is no scheduler or it is stopping."""
        session = self.current
        if session is None:
            raise LOST.as_error()
        if not session.catalog.accepting:
            raise ShoalError("the server is stopping", Code.UNAVAILABLE)
        return session

    def count_refusal(self, refusal: Refusal) -> None:
        """Have the scheduler count a request that was refused before any model was chosen."""
        if self.current is not None:
            self.current.send(Refused(0, refusal))

    async def ask(self, command: Command[ReplyT]) -> ReplyT:
        return await self.session().ask(command)

    async def _stay_connected(self) -> None:
        last_error: str | None = None
        while True:
            try:
                sock, channel = await asyncio.to_thread(self._connect)
            except (OSError, ChannelClosedError, ShoalError) as error:
                if str(error) != last_error:
                    last_error = str(error)
                    logger.warning("waiting for a scheduler in %s: %s", self._folder, error)
            else:
                if self._tried.is_set():
                    logger.info("connected to the scheduler")
                last_error = None
                await self._run_session(sock, channel)
            self._tried.set()
            await asyncio.sleep(_RETRY_S)

    def _connect(self) -> tuple[socket.socket, Channel]:
        folder = runtime.current_location(self._folder)
        sock = runtime.connect(folder, runtime.FRONTEND_SOCKET, CALL_LIMIT_S)
        try:
            if self._required_pid not in (None, runtime.peer_credentials(sock)[0]):
                raise ShoalError("another server's scheduler has taken the folder")
            return sock, accept_channel(sock)
        except (ChannelClosedError, ShoalError):
            sock.close()
            raise

    async def _run_session(self, sock: socket.socket, channel: Channel) -> None:
        lost = asyncio.Event()

        def on_lost() -> None:
            self.current = None
            lost.set()

        session = SchedulerSession(sock, channel, on_lost, self._allow_regions)
        await session.wait_for_catalog()
        if session.open:
            self.current = session
        self._tried.set()
        await lost.wait()
