"""Makes a release's working folder behave, for a model, like its own folder in the repository.

A worker runs in a *working folder* that the release store builds (see `shoal.scheduler.store`).
That folder differs from the repository in two ways that a model could notice, and the worker
installs a guard for each before it loads the model:

- Large files are links, to a copy that other releases share or into the repository itself.
  `release_files` gives the model a private copy before it writes to one, and detects a change to a
  file that is linked from the repository.
- The folders above the working folder only imitate the real ones. `outside_paths` sends paths such
  as `../common` to the real file system.

Both guards must act just before a file operation, whichever library makes it. `audit` gives them
that through Python's audit events.
"""
