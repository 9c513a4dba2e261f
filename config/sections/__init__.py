"""Checks each section of a model's configuration, and builds the typed `ModelSpec` from them.

`spec` is the entry point, and calls one module for each section or feature. A configuration is
checked twice, because a backend may complete it from the model's file in between:

1. The scan calls `spec.check_written`, which runs the `check_written_*` functions. They raise only
   for mistakes that completion could not fix. The scan also collects the `*_warnings` functions,
   which yield a `ConfigError` for anything that loads but probably is not what was meant.
2. The worker calls `spec.build_spec` on the completed configuration, which checks everything.

An ensemble's own rules are in `steps`, and `ensemble` checks it against the models that it calls.
`platforms` chooses the backend, `support` lists the fields that Shoal does not honour, and
`parameters` and `model_options` read the `shoal.*` parameters.

Workers and the scheduler's core import this package, so it must not import protobuf or NumPy.
"""
