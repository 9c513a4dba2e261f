"""A probe's child process: computes on the one device that it sees, and prints its verdict."""

import json
import os

from shoal.workers.cuda.driver import CIRCUMSTANTIAL, Driver, DriverError


def verdict() -> tuple[str, bool]:
    """The objection, if any, and whether it is conclusive."""
    driver = Driver.load()
    if driver is None:
        return "", False
    try:
        return "" if driver.computes_correctly() else "it computed a wrong result", True
    except DriverError as error:
        return str(error), error.code not in CIRCUMSTANTIAL


if __name__ == "__main__":
    print(json.dumps(verdict()), flush=True)
    os._exit(0)  # The driver's own clean-up may hang on a device that has just failed.
