"""`sys.exit` in a model's code fails its batch as any exception does, and the worker lives on."""


def as_exception(error: BaseException) -> Exception:
    """`SystemExit` and its like, as something that can be reported as a failure."""
    if isinstance(error, Exception):
        return error
    wrapped = RuntimeError(f"the model raised {error!r}")
    wrapped.__cause__ = error
    return wrapped
