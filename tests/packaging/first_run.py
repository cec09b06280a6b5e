"""Runs a README's example, workers included, with whichever Fedra this Python imports.

It needs nothing but Fedra, so that it can check an install: `python first_run.py README.md`.
"""

import re
import subprocess
import sys
from pathlib import Path

code = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```$", Path(sys.argv[1]).read_text()))
promised = re.findall(r"(?m)^ *print\(.*\)  # (.*)$", code)
assert "launch_workers" in code
printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=280)
assert printed.splitlines() == promised, printed
