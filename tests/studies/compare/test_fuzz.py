"""A damaged trace is refused with our error, or is compared.

Long run: `python -m tests.studies.compare.test_fuzz N`.
"""

import io
import json
import random
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from autoreorder.cli import run
from tests.durations.test_fuzz import damaged
from tests.studies.compare import job

RANKS = job.steps(0), job.steps(1)
TABLE = job.table(*RANKS)


def damaged_zip(path, chance):
    path.write_bytes(damaged(job.archive(path, {"": TABLE}).read_bytes(), chance))


def damaged_parquet(path, chance):
    job.archive(path, {"": damaged(TABLE, chance)})


def wrong_cells(path, chance):
    columns = parquet.read_table(pyarrow.BufferReader(TABLE)).to_pydict()
    for name in chance.choices(list(columns), k=chance.randint(1, 4)):
        cells = columns[name]
        odd = [None, "", "Thunk:#hlo_op=#"] if name == "Name" else [None, 0, -1, 10**12, 2**63 - 1]
        for at in chance.sample(range(len(cells)), chance.choice([1, 8, len(cells)])):
            cells[at] = chance.choice([*odd, chance.choice(cells)])
    parquet.write_table(pyarrow.table(columns), written := io.BytesIO())
    job.archive(path, {"": written.getvalue()})


def damaged_xplane(path, chance):
    path.write_bytes(damaged(job.xplane(*RANKS), chance))


DAMAGES = damaged_zip, damaged_parquet, wrong_cells, damaged_xplane


@pytest.mark.parametrize("seeds", [range(25)], ids=["quick"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damage(damage, tmp_path, seeds):
    (module := tmp_path / "step.hlo").write_text(job.MODULE)
    trace, statuses = tmp_path / ("t.xplane.pb" if damage is damaged_xplane else "job.zip"), set()
    for seed in seeds:
        damage(trace, random.Random(seed))
        try:
            with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()):
                statuses.add(status := run(["compare", str(module), str(trace), "--json"]))
        except Exception as error:
            raise AssertionError(f"{damage.__name__}, seed {seed}") from error
        if status == 0:
            assert json.loads(out.getvalue(), parse_constant=pytest.fail)["runs"][0]["measured_step_us"] >= 0, seed
    assert statuses == {0, 2}, "some damage is harmless, and some is not"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for each in DAMAGES:
            test_damage(each, Path(folder), range(int(sys.argv[1])))
