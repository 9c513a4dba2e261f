"""One model: the generations that it serves, the ones that it is loading, and the ones that drain.

`lifecycle.ModelLifecycle` holds that state for each model. It does not decide when to change. The
layers above decide, and a change reaches it in these steps:

1. `control` makes an `orders.ChangeOrder`, which says what the model should serve. The model lists
   the order among its staged orders while the release store copies the files.
2. The order joins a `releases.switch.Switch`, which has the model create a
   `pending_load.PendingLoad`. That starts the new generations and their workers beside the old.
3. When every model of the switch has loaded, the switch has each one commit. The model publishes
   its new route and catalog entry. If any load fails, each model drops its pending load instead.
4. Once every frontend has seen the new catalog, the replaced generations *drain*: they finish their
   requests and stop their workers (see `core.pools`). The model disposes of each when its last
   worker has exited.

`index.VersionIndex` remembers why a version is not served, for Triton's repository index.

Three smaller parts are in this layer because they look inside the generations of any model:

- `readiness` answers whether one model is ready.
- `deadlocks` finds calls between models that wait for each other.
- `sequence_routes` keeps an open sequence on the releases that it began with.
"""
