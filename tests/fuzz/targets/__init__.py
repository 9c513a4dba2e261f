"""Each module has `check(data)`, which raises on a fault, and three lists of bytes.

`SEEDS` are valid inputs, `WORDS` are worth inserting into them, and `FOUND` each once failed.
"""

import pkgutil

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]
