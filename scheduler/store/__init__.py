"""The release store: private, unchanging copies of models' files, kept on disk by content.

A *release* is a model's files and configuration at one moment. Workers read only the store, so
nothing that is done to the repository changes an answer before a reload.

`store.ReleaseStore` is the way in. Its methods block, so the shell calls them on threads, which
`jobs` provides. A model passes through the other modules in this order:

1. `drafts` reads its configuration in the repository, and `listing` finds its files with `stat`
   alone. If they are as they were at the last snapshot, that is all that a scan does.
2. `snapshot` waits until the files stand still (`settling`), has `intake` copy them into `objects`,
   where equal files are kept once, and checks that none changed meanwhile. The result is a
   `manifest`, which has all that is needed to run the release again without the repository.
3. `mirror` builds from the manifest the *working folder* that workers run in, and `siblings` makes
   the paths that leave the model's folder lead back to the real file system. `sharing` says
   which large files it may link to, and which it must copy.
4. `inventory` knows which releases and working folders exist, and removes those that the
   scheduler's core no longer needs or that the budget has no room for.

`write_back` takes what a model writes outside its own folder to the real file system: `outside`
finds it, `moving` has the file operations, and `outputs` keeps it out of the next release.

`location` chooses the store's folder, `layout` defines what is in it, `history` keeps the core's
record of what has served, and `stale` removes the stores of servers that are long gone.

A file that there is no room for is *pinned*: the working folder links to it in the repository, and
workers stop answering if it changes. `shoal.workers.process.release_files` is the
workers' side of that.
"""
