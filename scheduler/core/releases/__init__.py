"""Decides which release of each model serves, and moves from one release to the next.

A release is a model's files and configuration at one moment, named by a hash of their content. The
release store (`shoal.scheduler.store`) makes and keeps them. Models are *tied* if one request may
meet both, through an ensemble or a call. Tied models change together, so that no request meets the
new release of one and the old release of another.

`control` makes a `ChangeOrder` for each model of a reload. If the command names only some models,
`tied_changes.TiedChanges` tells it which others need an order too. The orders then go this way:

1. They wait in `staging.OrderStaging` while the store copies their files (`snapshots`). Where a
   rollback is in force, staging puts the earlier release in place of the repository's.
2. `planner.SwitchPlanner` chooses their devices, and divides them into groups of tied models.
3. Each group becomes a `switch.Switch`, which loads all of its models beside what serves. Under
   `shoal.reload: stop_first` it stops the old workers first, and a `reload_queue.ReloadQueue` keeps
   new requests waiting.
4. When all have loaded, the switch commits them in one turn of the scheduler. If one fails, none
   changes. Either way it reports each order's outcome.
5. `history.ReleaseHistory` records the change, and `retention.Retention` tells the store which
   releases it must still keep. The docstring of `core.models` follows the old workers to their end.

A *rollback* takes the same steps with releases that the history chooses. It leaves a *rollback
hold* (`RollbackHold`) on each model, which keeps the rejected files in the repository from coming
back with the next reload or restart. It has nothing to do with a hold on shared memory.

A `rollout.Rollout` delays step 4. Meanwhile the new releases are *on trial*: they get a growing
share of the requests, by routes that `trial` builds, and `verdict` judges the results. With
`shadow`, they get only copies.

`canaries.CanaryMonitor` is separate from all this. It watches the versions of one release among
which `shoal.traffic` divides the requests.
"""
