"""Everything that the server is told: its own settings, and each model's configuration.

`server/` turns flags, environment variables and a settings file into one `Settings`. The rest of
the package follows a model from its folder to a running worker:

1. `repository/` finds the model's folder and reads it into a `ModelSource`. It uses `pbtxt/` to
   parse config.pbtxt, and `sections/` to check whatever can be checked without loading the model.
2. `placement/` gives each of the model's instances its GPUs and CPU cores.
3. A worker's backend adds what it learns from the model's file, and `sections/spec.py` turns the
   completed configuration into a `ModelSpec`.
4. `request_checks.py` checks every request against that `ModelSpec`.

`model.py`, `scheduling.py` and `devices.py` define the structs that these steps produce and that
the processes send to each other. Start with `model.py`. The other modules at this level hold small
rules that several processes must apply alike. This package is internal to Shoal.
"""
