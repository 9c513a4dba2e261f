"""Worker pools: the generations that run in worker processes, as opposed to ensembles.

A `pool.WorkerPool` owns the instances of one version of a model, and the queue that they share:

1. Its `ModelLifecycle` calls `start_missing`, which creates the instances.
2. The first worker to load reports the model's complete spec. `accept_spec` then builds the
   dispatcher and the gates, and opens the generation for requests.
3. Requests go through the gates to the dispatcher, and from there to the instances. The pool itself
   is not on that path. It only decides, in `review`, whether the queue is available.
4. After a reload, `drain` lets the pool finish its requests or hand them to its successor. It
   closes once it has no work and no *pins*, which count the routes and requests that may still send
   it jobs.
5. Closing retires its instances, whose workers finalize and exit (`instances.instance`). Each exit
   comes back as `instance_changed`. After the last one the pool is `gone`, and its model drops it.

A pool may be without workers for a time, while its requests wait. It is *paused* during a
`stop_first` reload, and *asleep* when `idle_unload.IdleUnloader` has stopped its idle workers.
"""
