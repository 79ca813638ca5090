"""Modules for the tests of this folder."""

import lzma
from pathlib import Path

FOLDER = Path(__file__).parent
TEXT_DUMPS = sorted((FOLDER / "dumps").glob("*.txt.xz"))
PROTO_DUMPS = sorted((FOLDER / "dumps").glob("*.pb.xz"))

SMALL = """HloModule small, is_scheduled=true, num_partitions=4

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %c = f32[] add(%a, %b)
}

ENTRY %main (x: f32[8]) -> (f32[8], f32[8]) {
  %x = f32[8]{0} parameter(0)
  %start = f32[8]{0} all-reduce-start(%x), channel_id=1, replica_groups={{0,1},{2,3}}, use_global_device_ids=true, to_apply=%sum
  %done = f32[8]{0} all-reduce-done(%start)
  %other = f32[8]{0} negate(%x), metadata={op_name="a, b=\\"c\\"}"}
  ROOT %both = (f32[8]{0}, f32[8]{0}) tuple(%done, %other)
}
"""  # noqa: E501


def dump(name):
    return FOLDER / "dumps" / f"{name}.xz"


def unpacked(path):
    return lzma.decompress(path.read_bytes())


def entry_module(*lines, header="HloModule m", before=""):
    """The first instruction stands on line 3, if nothing comes before the entry."""
    return "\n".join([header + before, "ENTRY e {", *lines, "}", ""])


def outline(module):
    """What scheduling needs of a module, however it was spelled."""
    return {
        name: [(i.name, i.opcode, i.shape, i.operands, i.control_predecessors, i.called) for i in each.instructions]
        for name, each in module.computations.items()
    }
