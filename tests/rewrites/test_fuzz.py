"""A damaged plan with rewrites is refused, or replays legally. Long run: `python -m tests.rewrites.test_fuzz N`."""

import json
import random
import re
import sys
import tempfile
from pathlib import Path

import pytest

import autoreorder
from autoreorder.errors import InputError, NoLegalOrderError
from autoreorder.hlo.structure import structures
from tests.hlo.mutation import mutate_text
from tests.search.test_rewrite_option import idle, looped, replayed, smallest

CASES = {"offload": idle, "loop": looped, "recompute": lambda: idle("gemm(p, p)")}


def misdirected(text, module, chance):
    """Still a well-formed plan, in which a rewrite names another instruction of the module, or is made twice."""
    plan = json.loads(text)
    plan["stages"] *= chance.choice([1, 1, 2])
    stages = json.dumps(plan["stages"])
    others = [use[:10] for structure in structures(module) for use in structure.uses.values()]
    stages = stages.replace(chance.choice(re.findall(r"[0-9a-f]{10}", stages)), chance.choice(others), 1)
    return json.dumps(plan | {"stages": json.loads(stages)})


@pytest.mark.parametrize("seeds", [range(30)], ids=["quick"])
@pytest.mark.parametrize("name", CASES)
def test_damage(name, tmp_path, seeds):
    module, path, refused = CASES[name](), tmp_path / "plan.json", 0
    smallest(module, rewrite="recompute" if name == "recompute" else "all", max_slowdown="3%").save_plan(path)
    text = path.read_text()
    for seed in seeds:
        chance = random.Random(seed)
        path.write_text(mutate_text(text, chance) if seed % 2 else misdirected(text, module, chance))
        try:
            result = replayed(module, path)
        except (InputError, NoLegalOrderError):
            refused += 1
        except Exception as error:
            raise AssertionError(f"{name}, seed {seed}") from error
        else:
            assert autoreorder.check(module, result.module, rewrite="all") == [], seed
    assert 0 < refused < len(seeds), "some damage is harmless, and some is not"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            test_damage(case, Path(folder), range(int(sys.argv[1])))
