"""A forward and a backward scan, written as XLA leaves them once it has peeled and pipelined their loops.

With y0 = x, y1 = sin(y0), y2 = sin(y1) and y3 = cos(y2) as the stack's four slices, the result is
((y2 * y3 + y2) * y2 + y1) * y1 + y0.
"""

import re
from dataclasses import replace

from autoreorder.hlo.text_reader import parse_module
from autoreorder.rewrites.stacks import find_stacks

SLICE_BYTES = 3 * 8 * 4

# `A|B` lists the stacking axis, then the other one.
_TEXT = """HloModule scans, is_scheduled=true

padded { p = SLICE parameter(0)  zero = f32[] constant(0)  ROOT pad = STACK pad(p, zero), padding=0_3|0_0x0_0 }

sine { s = SLICE parameter(0)  ROOT sin = SLICE sine(s) }

write {
  w.stack = STACK parameter(0)  w.y = SLICE parameter(1)  w.i = s32[] parameter(2)  w.0 = s32[] constant(0)
  ROOT w.update = STACK dynamic-update-slice(w.stack, w.y, w.i|w.0, w.0)
}

next.i { n.i = s32[] parameter(0)  n.1 = s32[] constant(1)  ROOT n.sum = s32[] add(n.i, n.1) }

forward {
  f = (s32[], SLICE, STACK) parameter(0)
  i = s32[] get-tuple-element(f), index=0
  y = SLICE get-tuple-element(f), index=1
  saved = STACK get-tuple-element(f), index=2
  y.next = SLICE fusion(y), kind=kLoop, calls=sine
  saved.next = STACK fusion(saved, y.next, i), kind=kLoop, calls=write
  i.next = s32[] fusion(i), kind=kLoop, calls=next.i
  ROOT f.next = (s32[], SLICE, STACK) tuple(i.next, y.next, saved.next)
}

forward.test {
  ft = (s32[], SLICE, STACK) parameter(0)  ft.i = s32[] get-tuple-element(ft), index=0  ft.3 = s32[] constant(3)
  ROOT ft.less = pred[] compare(ft.i, ft.3), direction=LT
}

write.last {
  l.stack = STACK parameter(0)  l.y = SLICE parameter(1)  l.0 = s32[] constant(0)  l.3 = s32[] constant(3)
  l.cos = SLICE cosine(l.y)
  ROOT l.update = STACK dynamic-update-slice(l.stack, l.cos, l.3|l.0, l.0)
}

read.old {
  o.y = SLICE parameter(0)  o.stack = STACK parameter(1)  o.0 = s32[] constant(0)  o.3 = s32[] constant(3)
  o.update = STACK dynamic-update-slice(o.stack, o.y, o.3|o.0, o.0)
  ROOT o.slice = SLICE slice(o.update), slice={[2:3]|[0:3], [0:8]}
}

read.two {
  r.sum = SLICE parameter(0)  r.stack = STACK parameter(1)  r.j = s32[] parameter(2)
  r.0 = s32[] constant(0)  r.2 = s32[] constant(2)  r.3 = s32[] constant(3)
  r.high = s32[] subtract(r.3, r.j)  r.low = s32[] subtract(r.2, r.j)
  r.first = SLICE dynamic-slice(r.stack, r.high|r.0, r.0), dynamic_slice_sizes={1|3,8}
  r.second = SLICE dynamic-slice(r.stack, r.low|r.0, r.0), dynamic_slice_sizes={1|3,8}
  r.product = SLICE multiply(r.sum, r.first)
  ROOT r.next = SLICE add(r.product, r.second)
}

next.j { m.j = s32[] parameter(0)  m.1 = s32[] constant(1)  ROOT m.sum = s32[] add(m.j, m.1) }

backward {
  b = (s32[], SLICE, STACK) parameter(0)
  j = s32[] get-tuple-element(b), index=0
  sum = SLICE get-tuple-element(b), index=1
  kept = STACK get-tuple-element(b), index=2
  sum.next = SLICE fusion(sum, kept, j), kind=kLoop, calls=read.two
  j.next = s32[] fusion(j), kind=kLoop, calls=next.j
  ROOT b.next = (s32[], SLICE, STACK) tuple(j.next, sum.next, kept)
}

backward.test {
  bt = (s32[], SLICE, STACK) parameter(0)  bt.j = s32[] get-tuple-element(bt), index=0  bt.3 = s32[] constant(3)
  ROOT bt.less = pred[] compare(bt.j, bt.3), direction=LT
}

whole {
  c.x = SLICE parameter(0)  c.0 = s32[] constant(0)
  ROOT c.all = SLICE dynamic-slice(c.x, c.0, c.0, c.0), dynamic_slice_sizes={1|3,8},
    backend_config={"dynamic_slice_config":{"byte_offset":"0","byte_stride":"0"}}
}

ENTRY main {
  x = SLICE parameter(0)
  one = s32[] constant(1)  i.first = s32[] copy(one)
  nought = s32[] constant(0)  j.first = s32[] copy(nought)
  y.first = SLICE fusion(x), kind=kLoop, calls=whole
  fill = STACK fusion(x), kind=kLoop, calls=padded
  up.state = (s32[], SLICE, STACK) tuple(i.first, y.first, fill)
  up = (s32[], SLICE, STACK) while(up.state), condition=forward.test, body=forward, backend_config=COUNTED(2,1)
  y.last = SLICE get-tuple-element(up), index=1
  three = STACK get-tuple-element(up), index=2
  again = STACK copy(three)
  four = STACK fusion(again, y.last), kind=kLoop, calls=write.last
  old = SLICE fusion(y.last, three), kind=kLoop, calls=read.old
  down.state = (s32[], SLICE, STACK) tuple(j.first, old, four)
  down = (s32[], SLICE, STACK) while(down.state), condition=backward.test, body=backward, backend_config=COUNTED(3,0)
  result = SLICE get-tuple-element(down), index=1
  ROOT out = SLICE copy(result)
}
"""
_COUNTED = (
    r'{"known_trip_count":{"n":"\1"},"known_init_step":{"init":"\2","step":"1"},'
    r'"known_induction_variable":{"tuple_index":"0"}}'
)


def taken(module, variant="", parts=256, least_bytes=1):
    """A candidate for every stack: the variant where it has that, and so many parts where it can be divided."""
    variants = ("", "revisited", variant)
    offered = [each for each in find_stacks(module, least_bytes).candidates if each.variant in variants]
    return [replace(each, parts=parts) for each in {each.place: each for each in offered}.values()]


def scans(*changes, is_major=False):
    """Each change is a piece of the text above, and what takes its place."""
    text = _TEXT
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    text = text.replace("SLICE", "f32[1|3,8]{2,1,0}").replace("STACK", "f32[4|3,8]{2,1,0}")
    text = re.sub(r"(\d_\d+)\|(\d_\d)", r"\1x\2" if is_major else r"\2x\1", text)
    text = re.sub(r"([\w.]+|\[\d:\d\])\|([\w.]+|\[\d:\d\])", r"\1,\2" if is_major else r"\2,\1", text)
    return parse_module(re.sub(r"COUNTED\((\d+),(\d+)\)", _COUNTED, text), "scans.hlo")
