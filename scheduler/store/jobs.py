"""The threads that take snapshots and open releases.

Every job starts in the queue for small jobs. If it turns out to have much to read, it starts again
in the queue for large jobs, so a small model never waits for a large copy. The jobs of one model
run in order, one at a time.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Final

from shoal.config.model import BrokenModel
from shoal.scheduler.store.inventory import WorkingFolder
from shoal.scheduler.store.progress import LargeJobError, Progress, StoppedError

logger = logging.getLogger(__name__)

SMALL_THREADS: Final = 4
LARGE_THREADS: Final = 2
MAX_JOBS = 65_536
STOP_LIMIT_S: Final = 1.0

StoreJobResult = WorkingFolder | BrokenModel


class StoreJob:
    """One snapshot, or the opening of one release.

    `report` is called with the bytes done and the total, and `finish` with the result. Both may be
    called on any thread.
    """

    def __init__(
        self,
        model: str,
        work: Callable[[Progress], StoreJobResult],
        report: Callable[[int, int], None],
        finish: Callable[[StoreJobResult], None],
    ) -> None:
        self.model = model
        self.work = work
        self.report = report
        self.finish = finish
        self.progress: Progress | None = None  # Set when a thread starts the job.


class _StoreJobQueue:
    def __init__(self, max_threads: int) -> None:
        self.max_threads = max_threads
        self.threads = 0
        self.waiting: deque[StoreJob] = deque()


class StoreJobPool:
    """The two queues of jobs. Their threads are started on demand, and end when idle."""

    def __init__(self) -> None:
        # Never held during I/O, so the scheduler's loop may take it.
        self._changed = threading.Condition()
        self._small, self._large = _StoreJobQueue(SMALL_THREADS), _StoreJobQueue(LARGE_THREADS)
        # Each model's jobs in order. Only the first is in a queue or running.
        self._by_model: dict[str, deque[StoreJob]] = {}
        self._count = 0
        self._stopped = False

    def submit(self, job: StoreJob) -> None:
        with self._changed:
            if self._count >= MAX_JOBS:
                reason = f"{job.model}: {MAX_JOBS:,} snapshots are already waiting; try again later"
                job.finish(BrokenModel(job.model, reason))
                return
            self._count += 1
            jobs = self._by_model.setdefault(job.model, deque())
            jobs.append(job)
            if len(jobs) == 1:
                self._enqueue(job, self._small)

    def stop(self) -> None:
        """Abandon every job, and give those that run a moment to remove their partial files."""
        with self._changed:
            self._stopped = True
            for jobs in self._by_model.values():
                if progress := jobs[0].progress:
                    progress.stop()
            self._changed.wait_for(
                lambda: not (self._small.threads or self._large.threads), STOP_LIMIT_S
            )

    def _enqueue(self, job: StoreJob, queue: _StoreJobQueue) -> None:
        queue.waiting.append(job)
        if queue.threads < queue.max_threads:
            queue.threads += 1
            # A daemon, because a read from a dead network mount must not keep the server alive.
            threading.Thread(target=self._serve, args=(queue,), daemon=True).start()

    def _serve(self, queue: _StoreJobQueue) -> None:
        while job := self._next(queue):
            assert job.progress is not None
            try:
                result = job.work(job.progress)
            except StoppedError:
                continue
            except LargeJobError:
                with self._changed:
                    self._enqueue(job, self._large)
                continue
            except Exception as error:
                logger.exception("the snapshot of %s failed", job.model)
                reason = (
                    f"{job.model}: the snapshot failed with {type(error).__name__}; see the log"
                )
                result = BrokenModel(job.model, reason)
            job.finish(result)
            self._finished(job)

    def _next(self, queue: _StoreJobQueue) -> StoreJob | None:
        with self._changed:
            if self._stopped or not queue.waiting:
                queue.threads -= 1
                self._changed.notify_all()
                return None
            job = queue.waiting.popleft()
            job.progress = Progress(lambda: self._report(job), may_be_large=queue is self._large)
            return job

    def _finished(self, job: StoreJob) -> None:
        with self._changed:
            self._count -= 1
            jobs = self._by_model[job.model]
            jobs.popleft()
            if jobs:
                self._enqueue(jobs[0], self._small)
            else:
                del self._by_model[job.model]

    @staticmethod
    def _report(job: StoreJob) -> None:
        assert job.progress is not None
        job.report(job.progress.done_bytes, job.progress.total_bytes)
