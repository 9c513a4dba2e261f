"""The scheduler's decisions.

Nothing here has a clock, a descriptor, a pid, a file or a random number. The shell gives
`core.Core` events and the time, and carries out the effects that it returns (`events`). So a run
can be replayed exactly, which `tests/simulator` relies on.

The parts talk by plain calls. One that must act later, or after everything else in a turn, asks
`timers.Timers` to call its `advance`. Messages and other effects collect in the `outbox`.
`parts.Parts` builds every part and gives it what it uses.

The packages are layers, listed here from the top. Each imports only those below it. Where a lower
layer has to call up, it defines a small protocol, whose docstring names the implementing class.

| Package | Job |
|---|---|
| `control` | Commands, reloads, polling and shutdown |
| `reporting` | Status, scrapes and HAProxy's agent check |
| `releases` | Which release serves: switches, history, rollbacks and rollouts |
| `models` | One model: the generations that it serves, loads and drains |
| `ensembles`, `pools` | The two kinds of generation: a graph of models, or workers with a queue |
| `gates` | What a request may pass before its model: ordering, the cache and splitting |
| `instances` | One worker process: starting it, giving it batches and replacing it |
| `gpus` | The devices' health, and which model goes where |
| `clients` | Frontends, and models that call others |
| `sequences` | The queue of a model with sequences |
| `queues` | The queue of any other model: limits, priorities, deadlines and batching |
| `routing` | Which generation gets a request, and each of its steps and calls |
| `requests` | A request as a `Job`, its last reply, and its statistics |
| `memory` | Which shared memory may still be read, the budget, and the response cache |

One request:

1. `clients.frontend.FrontendClient.receive` makes a `Job` of an `Infer` message.
2. `queues.stateless.StatelessDispatcher.submit` holds its inputs in the ledger, and queues it.
3. At the end of the turn, the dispatcher's `advance` has `queues.batching` choose a batch.
4. `instances.runner.BatchRunner.run` sends that to an idle worker. `batch_done` gets the result.
5. `requests.reply_sender.ReplySender` counts each reply, and has the frontend's client deliver it.

One reload:

1. `control.models.ModelControl.reload` has the shell scan the repository, and makes a
   `ChangeOrder` for each model.
2. `releases.staging.OrderStaging` waits until the store has a snapshot of their files.
3. A `releases.switch.Switch` has each `models.lifecycle.ModelLifecycle` load new generations beside
   the old ones. If all load, it commits them all.
4. `catalog.CatalogPublisher` tells the frontends. Once all know, the old generations drain.

A new way to form batches goes in `queues/batching.py`, chosen by `queue_for`. A policy that also
decides which worker gets a request is a subclass of `queues.dispatcher.Dispatcher`, chosen by
`Parts.create_dispatcher`.
"""
