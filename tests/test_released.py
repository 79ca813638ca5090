"""`released/program.py` follows the manual, and the files beside it were stored by the releases."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_released_program_and_its_files_still_work(tmp_path):
    program = Path(__file__).parent / "released" / "program.py"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    ended = subprocess.run([sys.executable, program], capture_output=True, text=True, env=environment)
    assert ended.stdout == "the released program and its files work\n", ended.stderr
