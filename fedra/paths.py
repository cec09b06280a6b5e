"""The type of a parameter that names a file or a folder."""

import os

FilePath = str | os.PathLike[str]
