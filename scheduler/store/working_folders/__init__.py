"""Builds the *working folder* of a release: the tree of files that its workers run in.

A model must find there what it would find in the repository. So `builder` recreates the manifest's
files and links at their original absolute paths, under one prefix. For each large file, it asks
`sharing` whether a hard link to the object is safe, or a copy is needed. `siblings` then fills the
folders above the model with links to their real entries, so that paths such as `../common` work.

Last, `builder` records what is outside the model's own folder, for
`shoal.scheduler.store.write_back`.
"""
