"""The release store: private, unchanging copies of models' files, kept on disk by content.

A *release* is a model's files and configuration at one moment. Workers read only the store, so no
change to the repository can affect an answer before a reload.

`store.ReleaseStore` is the entry point. Its methods block, so the shell calls them on threads,
which `jobs` provides. Loading a model takes these steps:

1. **Scan.** The model's configuration is read in the repository, and its files are listed with
   `stat` alone (`files/`). If nothing has changed since the last snapshot, the result of step 3
   is returned again. Otherwise the result is a *draft*: a `ModelSource` whose paths still lead into
   the repository, and which no worker may run.
2. **Snapshot** (`snapshots/`). When the core asks, the draft's files are copied into *objects*,
   which hold each distinct content once (`disk/`). The result is a *manifest*, which has all that
   is needed to run the release again without the repository.
3. **Working folder** (`working_folders/`). From the manifest, a tree is built that looks like the
   model's place in the repository. Workers run in it. A rollback begins at this step.
4. **Write-back** (`write_back/`). While the release runs and when it stops, whatever the model
   wrote there that was meant for the real file system is copied out.
5. **Collection** (`inventory`). The core says what it still needs. Other working folders are
   removed, and earlier releases are kept for rollbacks while the budget has room.

A file that the store has no room for is *pinned*: the working folder links to it in the repository,
and workers stop answering if it changes. `shoal.workers.files.release_files` is the workers' side
of that.
"""
