"""What users may pass for a file or a folder."""

import os

FilePath = str | os.PathLike[str]
