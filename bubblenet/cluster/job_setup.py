"""The setup hook that Ray runs at the start of each process of a submitted job."""

import os
import sys
from pathlib import Path


def prepend_python_to_path() -> None:
    """Make `python` in the job's shell command resolve to the interpreter that runs Ray."""
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
