"""How the functions take a path."""

import os

AnyPath = str | os.PathLike[str]
