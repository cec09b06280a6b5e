"""Runs a page of the manual with whichever Fedra this Python imports, and checks what it prints.

It needs nothing but Fedra, so that it can check an install: `python first_run.py tutorial.md`.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

code = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```$", Path(sys.argv[1]).read_text()))
promised = re.findall(r"(?m)^ *print\(.*\)  # (.*)$", code)
assert promised
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "page.py").write_text(code)  # AutoGraph needs the source in a file.
    printed = subprocess.check_output([sys.executable, "page.py"], text=True, cwd=folder)
assert printed.splitlines() == promised, printed
