"""A probe's child process: runs a test kernel on the one device it sees, and prints the result."""

import json
import os

from shoal.workers.cuda.driver import INCONCLUSIVE, Driver, DriverError


def probe_device() -> tuple[str, bool]:
    """Return the error, empty if there is none, and whether the result is conclusive."""
    driver = Driver.load()
    if driver is None:
        return "", False
    try:
        return "" if driver.computes_correctly() else "it computed a wrong result", True
    except DriverError as error:
        return str(error), error.code not in INCONCLUSIVE


if __name__ == "__main__":
    print(json.dumps(probe_device()), flush=True)
    os._exit(0)  # The driver's own clean-up may hang on a device that has just failed.
