"""Takes a snapshot: turns a model's files in the repository into objects and a manifest.

`sources` reads the model's configuration, which says which files count. `snapshot` lists those,
waits for them to settle, has `importer` copy them into objects, and lists them again. If the two
listings differ, it starts over. On the way, `mentions` searches the model's code for the names of
models that it may call.

Once the working folder has been built, `sources` reads the configuration again there, for workers.
"""
