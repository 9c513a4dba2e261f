"""Where requests wait for a model, and which of them run next.

Each generation that has workers has one `dispatcher.Dispatcher`. That base class answers, retries
and refuses jobs. `stateless.StatelessDispatcher` is the subclass for models without sequences, and
the `sequences` package has the other. Both see workers only through the protocols in `worker`.

A request passes through a `StatelessDispatcher` like this:

1. `submit` holds the job's inputs. `admit` adds the job to the `backlog.Backlog`, which enforces
   the limits on the queue and gives the job a rank by its priority. `lanes` says which other jobs
   can share a batch with it.
2. If the job has a deadline, `forecast.Forecast` predicts whether it can be met, from the durations
   of earlier batches (`run_times`). If not, the job is refused at once.
3. At the end of the turn, `advance` asks the backlog's `batching.BatchQueue` for a batch, for as
   long as a worker is idle. The queue keeps its jobs in a line (`lines`).
4. If all workers are busy, a full batch may be sent ahead to one of them (`ahead`).
5. `complete` answers the jobs of a finished batch, and releases their inputs.

To add a scheduling policy, choose the smallest of these that can express it:

| The policy decides | Where it goes |
|---|---|
| Which requests are compatible | `lanes.Lanes.of` |
| The order of waiting requests | `backlog.Backlog.assign`, which sets their ranks |
| Which requests form a batch, and when | A subclass of `batching.BatchQueue` |
| Which worker gets a batch | A subclass of `dispatcher.Dispatcher` |
"""
