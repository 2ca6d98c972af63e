#!/usr/bin/env python3
"""Records what programs can see of a released binary, which every later one is held to.

KILN_BIN=RELEASED_BINARY scripts/record_release.py > checks/releases/VERSION.txt
"""

import tempfile
from pathlib import Path

from support.surface import surface

with tempfile.TemporaryDirectory() as folder:
    lines = surface(Path(folder))
# A field's line with its type implies the one without.
typed = {line.rsplit(": ", 1)[0] for line in lines if ": " in line}
print("\n".join(sorted(lines - typed)))
