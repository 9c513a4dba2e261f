"""The API of Python models, under the name that they import it by."""

import sys

from shoal.workers.backends.python import pb_utils as _pb_utils
from shoal.workers.backends.python.pb_utils import *  # noqa: F403  # For type checkers.

# One module under both names, as in a worker, so that what a test patches here its model sees.
sys.modules[__name__] = _pb_utils
