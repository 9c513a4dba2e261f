"""Describes a model's files, and tells whether they have changed.

`listing` finds the files in the repository, and takes a *stamp* of each from `stat`. An equal stamp
stands for equal content, which is what lets a scan open no file. That holds only for a file that
has *settled*, so `settling` says how long to wait after a write. Once the files have been read,
`manifest` records them by content, and computes the release's id.
"""
