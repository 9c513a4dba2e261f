"""A frontend's helpers, and the queue of jobs that wait for them."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Final

from msgspec import Struct

from shoal.config.server.capacity import usable_cores, usable_memory_bytes
from shoal.errors import Code, ShoalError
from shoal.frontend.offload.jobs import HelperJob, ResultT
from shoal.frontend.offload.process import HelperProcess, Input, JobOutput
from shoal.frontend.scheduler_client.session import LOST, SchedulerSession
from shoal.ipc.channel import ChannelClosedError

logger = logging.getLogger(__name__)

# A job with more input than this may take seconds, so such jobs never get all the helpers.
LONG_JOB_BYTES: Final = 16 << 20

_MIN_HELPERS, _MAX_HELPERS = 2, 8
_MIN_MEMORY_BYTES: Final = 4 << 30  # The costliest body of the default size takes half of this.


class HelperLimits(Struct, frozen=True):
    helpers: int
    memory_bytes: int  # The private memory of each helper.
    queued_jobs: int = 4096
    job_s: float = 120.0
    # How long a cancelled job may run on. Most end sooner than another helper could be started.
    cancelled_job_s: float = 0.5
    idle_s: float = 60.0  # A helper that has had no job for this long exits.

    @classmethod
    def for_one_of(cls, frontends: int) -> "HelperLimits":
        helpers = min(max(usable_cores() // frontends, _MIN_HELPERS), _MAX_HELPERS)
        return cls(helpers, max(usable_memory_bytes() // 4, _MIN_MEMORY_BYTES))


class QueuedJob(Struct, eq=False):
    """A job from its submission until its callback."""

    job: HelperJob[Any]
    inputs: Sequence[Input]
    on_done: Callable[[Any], None]
    session: SchedulerSession | None
    into_block: bool
    is_long: bool
    number: int  # In order of submission.
    on_cancel: Callable[["QueuedJob"], None]
    is_cancelled: bool = False
    deadline: asyncio.Timeout | None = None  # Set while it runs.

    def cancel(self) -> None:
        """Have the job end soon, with an error. Its callback is still called."""
        if not self.is_cancelled:
            self.is_cancelled = True
            self.on_cancel(self)


class Helpers:
    """Runs jobs in helper processes, which are started on demand.

    Each helper has a task that takes jobs from the queue, and that replaces the process if it dies.
    """

    def __init__(self, limits: HelperLimits) -> None:
        self._limits = limits
        self._numbers = count()
        # The waiting jobs, oldest first: the ordinary ones under False, and the long under True.
        self._queues: dict[bool, dict[QueuedJob, None]] = {False: {}, True: {}}
        self._long_running = 0
        self._tasks: set[asyncio.Task[Any] | None] = set()
        # Wakes each idle task. The last to become idle is woken first, so that spare ones exit.
        self._idle: list[asyncio.Event] = []

    def submit(
        self,
        job: HelperJob[ResultT],
        inputs: Sequence[Input],
        on_done: Callable[[JobOutput[ResultT] | Exception], None],
        *,
        session: SchedulerSession | None = None,
        into_block: bool = False,
        is_long: bool = False,
    ) -> QueuedJob:
        """Queue a job. `on_done` is called once, later, when no helper can touch the inputs.

        `session` is needed for inputs that are a reply's outputs, and for `into_block`. That has
        the parts written to the session's arena, if it has room. `is_long` says that the job may
        take seconds although its inputs are small, as when they are compressed.
        """
        is_long = is_long or sum(map(_size_bytes, inputs)) > LONG_JOB_BYTES
        number = next(self._numbers)
        queued = QueuedJob(job, inputs, on_done, session, into_block, is_long, number, self._cancel)
        if sum(map(len, self._queues.values())) >= self._limits.queued_jobs:
            message = f"{self._limits.queued_jobs} large bodies are already waiting to be converted"
            _finish(queued, ShoalError(message, Code.UNAVAILABLE))
            return queued
        self._queues[is_long][queued] = None
        if self._idle:
            self._idle.pop().set()
        elif len(self._tasks) < self._limits.helpers:
            self._tasks.add(asyncio.create_task(self._serve()))
        return queued

    async def run(
        self,
        job: HelperJob[ResultT],
        inputs: Sequence[Input],
        *,
        session: SchedulerSession | None = None,
        into_block: bool = False,
        is_long: bool = False,
    ) -> JobOutput[ResultT]:
        """As `submit`. Even if cancelled, it ends only when no helper can touch the inputs."""
        outcomes: list[JobOutput[ResultT] | Exception] = []
        ended = asyncio.Event()

        def on_done(outcome: JobOutput[ResultT] | Exception) -> None:
            outcomes.append(outcome)
            ended.set()

        queued = self.submit(
            job, inputs, on_done, session=session, into_block=into_block, is_long=is_long
        )
        while not ended.is_set():
            try:
                await ended.wait()
            except asyncio.CancelledError:
                queued.cancel()
        if queued.is_cancelled:
            if isinstance(outcomes[0], JobOutput):
                outcomes[0].close()
            raise asyncio.CancelledError
        if isinstance(outcomes[0], JobOutput):
            return outcomes[0]
        # No variable may keep the error, which would form a cycle with its traceback.
        raise outcomes.pop()  # type: ignore[misc]

    def _cancel(self, queued: QueuedJob) -> None:
        if queued in self._queues[queued.is_long]:
            del self._queues[queued.is_long][queued]
            _finish(queued, _cancelled())
        elif queued.deadline is not None and not queued.deadline.expired():
            soon_s = asyncio.get_running_loop().time() + self._limits.cancelled_job_s
            queued.deadline.reschedule(min(soon_s, queued.deadline.when() or soon_s))

    def _take(self) -> QueuedJob | None:
        """Remove and return the oldest job that may run now."""
        queues = [self._queues[False]]
        if self._long_running < max(self._limits.helpers - 1, 1):
            queues.append(self._queues[True])
        firsts = [next(iter(queue)) for queue in queues if queue]
        if (queued := min(firsts, key=lambda one: one.number, default=None)) is not None:
            del self._queues[queued.is_long][queued]
        return queued

    async def _next_job(self) -> QueuedJob | None:
        """Return the next job, or None if there has been none for the idle time."""
        wake = asyncio.Event()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.idle_s):
                while (queued := self._take()) is None:
                    wake.clear()
                    self._idle.append(wake)
                    try:
                        await wake.wait()
                    finally:
                        if not wake.is_set():
                            self._idle.remove(wake)
                return queued
        return self._take()

    async def _serve(self) -> None:
        helper: HelperProcess | None = None
        try:
            while queued := self._take() or await self._next_job():
                try:
                    if helper is not None and not helper.is_running:
                        helper.close()
                        helper = None
                    helper = helper or HelperProcess(self._limits.memory_bytes)
                except OSError as error:
                    message = f"a codec helper cannot be started: {error.strerror}"
                    _finish(queued, ShoalError(message, Code.UNAVAILABLE))
                else:
                    await self._run(helper, queued)
                del queued
        finally:
            self._tasks.discard(asyncio.current_task())
            if helper is not None:
                helper.close()

    async def _run(self, helper: HelperProcess, queued: QueuedJob) -> None:
        outcome: JobOutput[Any] | Exception = _cancelled()
        self._long_running += queued.is_long
        try:
            async with asyncio.timeout(self._limits.job_s) as queued.deadline:
                outcome = await helper.run(
                    queued.job, queued.inputs, queued.session, queued.into_block
                )
        except asyncio.CancelledError:  # The event loop is being shut down.
            helper.close()
            raise
        except Exception as error:
            queued.deadline = None
            outcome = self._explain(error, await helper.stop(), queued)
        finally:
            queued.deadline = None
            self._long_running -= queued.is_long
            _finish(queued, outcome)

    def _explain(self, error: Exception, ending: str, queued: QueuedJob) -> Exception:
        """Return the error for a job whose conversation with its helper broke off."""
        if isinstance(error, TimeoutError):
            what = f"took over {self._limits.job_s:g} s, which is a codec helper's limit"
        elif isinstance(error, ConnectionError):
            what = f"failed, because its codec helper died ({ending})"
        elif isinstance(error, ChannelClosedError):
            return LOST.as_error()
        else:
            return error
        if not queued.is_cancelled:
            logger.error("a job (%s) %s", type(queued.job).__name__, what)
        return ShoalError(f"converting the request's data {what}", Code.INTERNAL)


def _finish(queued: QueuedJob, outcome: JobOutput[Any] | Exception) -> None:
    asyncio.get_running_loop().call_soon(_call_back, queued, outcome)


def _call_back(queued: QueuedJob, outcome: JobOutput[Any] | Exception) -> None:
    queued.inputs = ()
    if queued.is_cancelled:
        if isinstance(outcome, JobOutput):
            outcome.close()
        outcome = _cancelled()
    queued.on_done(outcome)


def _cancelled() -> ShoalError:
    return ShoalError("the request was cancelled", Code.CANCELLED)


def _size_bytes(source: Input) -> int:
    return len(source) if isinstance(source, bytes | memoryview) else source.size_bytes
