"""`shoal check`: finds the errors in a configuration, a model or a repository without serving it.

`command` parses the arguments and prints the results of up to two stages:

1. `static` reads each model's files, and runs none of its code. `ensembles` then compares each
   ensemble with its steps. The result is one `Findings` for each file or model.
2. With `--load`, `load` takes each model that passed. It starts a `temporary_scheduler`, which is a
   real scheduler in a child process, has it load the model, and measures the worker. Meanwhile
   `scheduler_log` reads that scheduler's log, for tracebacks and for the models that this one
   calls.
"""
