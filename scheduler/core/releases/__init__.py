"""Decides which release of each model serves, and moves from one release to the next.

A release is a model's files and configuration at one moment, named by a hash of their content.
The release store (`shoal.scheduler.store`) makes and keeps them. A change goes this way:

1. A scan of the repository becomes an `Order` for each model. `TiedChanges` adds the models
   that must change with those named, and `Turns` keeps loads and unloads of one model in order.
2. `Staging` waits for their `Snapshots`, and puts a held release in place of the repository's
   where a rollback is in force.
3. `Switches` divides the orders into groups of tied models. Each group is a `Switch`, which loads
   them all and then serves all or none. Under `stop_first`, a `WaitingRoom` holds new requests.
4. With a `Rollout`, the switch first tries the new releases on a growing share of the requests.
5. `ReleaseHistory` records the result, and `Retention` tells the store what it must still keep.

`Canaries` watches the versions that `shoal.traffic` splits, whatever their releases.
"""
