"""A request inside the scheduler: its record, its last reply, and its statistics.

A client (`clients/`) makes a `job.Job` of each request, and submits it to a `job.JobSink`. The job
waits in a `job.JobQueue`, passes to a `job.JobRunner`, and its replies go to its `job.JobClient`.
Those four are protocols, which higher packages implement. Start with `job.py`.

However a job ends, its last reply passes through its model version's `reply_sender.ReplySender`.
That makes sure that there is only one, and counts it in the version's statistics. It also feeds the
optional latency metrics (`latencies`) and, if the request is traced, the job's span (`spans`).

Two modules serve every kind of queue. `timeouts` finds the waiting jobs whose time is up, and
`queue_space` enforces the limit that all queues share.
"""
