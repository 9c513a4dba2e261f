"""Write-back: carries what a model writes outside its own folder to the real file system.

Under Triton, a model runs in the repository, so a log or a cache that it writes beside its folder,
or through a link, is simply there. Under Shoal it runs in a working folder, which is deleted when
its release stops. Take /srv/models/m, which has a link `logs -> /var/log/m`:

    In run/m-ID/       It is                           A write there
    srv/models/m/      the model's own folder          is discarded, with a warning
    srv/models/        a stand-in for the real folder  is written back to /srv/models/
    var/log/m/         a copy of the link's target     is written back to /var/log/m/

A worker redirects Python's own writes in a stand-in straight to the real folder (see
`shoal.workers.files.outside_paths`). That leaves this package the writes of native code and child
programs, and all writes through the model's links.

When the model appends to `logs/today`, this happens:

1. About once a second, and before every scan, the store calls `writer.WriteBack.while_running`.
2. That asks the working folder's `tracker.WriteTracker` what is new or changed. The tracker knows
   what each file, and its real counterpart, were like when they were last copied.
3. If the real file is still as it was, `moving` copies the model's file over it atomically. The
   file is copied and not moved, because the model may still have it open.
4. `outputs` remembers that a model wrote the real file. Otherwise the next scan would see a change
   in the link's target, and reload the model.
5. When the release stops, `WriteBack.after_stopping` moves out whatever is left. If the server is
   killed first, the next one does that, from the copy of the tracker in the working folder.

The rule throughout is that neither the model's version of a file nor anyone else's is lost:

- If something else has changed the real file, nothing is copied while the release runs. When it
  stops, the model's version is put beside the real one, under a new name.
- If the real folder will not take a file, it goes to the store's `kept/`.
- A removal is repeated in the real folder only for a file that this release created.
"""
