"""The API of Python models, under the name that they import it by."""

import sys

from shoal.workers.backends.python import pb_utils as _pb_utils
from shoal.workers.backends.python.pb_utils import *  # noqa: F403  # For type checkers.

# Make both names one module, as in a worker, so that a model sees whatever a test patches here.
sys.modules[__name__] = _pb_utils
