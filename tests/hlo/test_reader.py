import bz2
import gzip
import io
import lzma
import pickle
import sys
import zipfile
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.hlo.reader import read_module
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.writer import write_module
from tests.hlo.samples import FOLDER, SMALL, dump, entry_module, outline, unpacked

GREEN = "\x1b[32m"
FINAL = "module_0007.jit_step.sm_9.0_gpu_after_optimizations"


def prefixed(prefix):
    return "".join(f"{prefix(number)}{line}".rstrip() + "\n" for number, line in enumerate(SMALL.split("\n"))).encode()


def saved(folder, name, data):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


@pytest.mark.parametrize(
    "data",
    [
        SMALL.replace("\n", "\r\n").encode(),
        SMALL.encode("utf-8-sig"),
        SMALL.encode("utf-16"),
        SMALL.replace("\n", " \t\n").encode(),
        f"Here it is:\n```\n{SMALL}```\nThanks".encode(),
        f"starting\nINFO: {SMALL.replace('ROOT', GREEN + 'ROOT')}done\n".encode(),
        gzip.compress(SMALL.encode()),
        prefixed(lambda number: "[rank0]: "),
        prefixed(lambda number: " 0: "),
        prefixed(lambda number: f"I0102 03:04:05.{number * 997} {number:5} dump.cc:42] "),
    ],
    ids=["crlf", "bom", "utf-16", "blanks", "fence", "log", "gzip", "torchrun", "srun", "glog"],
)
def test_files_as_people_save_them(tmp_path, data):
    assert outline(read_module(saved(tmp_path, "m.txt", data))) == outline(parse_module(SMALL))


@pytest.mark.parametrize("name", ["jax0.6.2_gpu_fft.txt", "jax0.6.2_gpu_fft.hlo.pb"])
def test_standard_input(monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(unpacked(dump(name)))))
    module = read_module("-")
    assert (module.name, module.source) == ("jit_fft", "standard input")


def test_text_bytes_and_a_compiled_function_are_read():
    compiled = SimpleNamespace(as_text=lambda: SMALL)
    for source in (SMALL, SMALL.encode(), gzip.compress(SMALL.encode("utf-16")), compiled):
        assert outline(read_module(source)) == outline(parse_module(SMALL))
    with pytest.raises(InputError, match="not compiled yet"):
        read_module(SimpleNamespace(as_text=lambda: "module @f {}", compile=lambda: compiled))
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_module(SMALL.encode("utf-16-le"))


def test_a_module_from_a_proto_survives_pickling(tmp_path):
    module = read_module(unpacked(dump("jax0.6.2_gpu_fft.hlo.pb")))
    write_module(module, tmp_path / "a.pb")
    write_module(pickle.loads(pickle.dumps(module)), tmp_path / "b.pb")
    assert (tmp_path / "a.pb").read_bytes() == (tmp_path / "b.pb").read_bytes()


def test_a_folder_yields_its_largest_final_module_and_says_so(tmp_path):
    saved(tmp_path, f"{FINAL}.txt", SMALL)
    saved(tmp_path, f"{FINAL}.hlo.pb", unpacked(dump("jax0.6.2_gpu_fft.hlo.pb")))
    saved(tmp_path, f"{FINAL}-buffer-assignment.txt", "BufferAssignment:\n" * 999)
    saved(tmp_path, "module_0007.jit_step.before_optimizations.txt", SMALL + "\n" * 999)
    saved(tmp_path, "module_0009.jit_add.sm_9.0_gpu_after_optimizations.txt", entry_module("x = f32[] parameter(0)"))
    module = read_module(tmp_path)
    assert module.name == "small"
    assert f"reading {FINAL}.txt, the largest of 2 final modules" in module.warnings[0]


def test_a_folder_with_one_folder_for_each_host(tmp_path):
    (tmp_path / "host0").mkdir()
    saved(tmp_path / "host0", f"{FINAL}.txt", SMALL)
    assert read_module(tmp_path).name == "small"


def test_a_folder_with_no_final_module(tmp_path):
    saved(tmp_path, "module_0007.jit_step.before_optimizations.txt", SMALL)
    with pytest.raises(InputError, match="only modules from before optimization"):
        read_module(tmp_path)


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        ("BufferAssignment:\nallocation 0: size 4, parameter 0\n", "buffer assignment"),
        ("Total bytes used: 8524 (8.3KiB)\n\nAllocations sorted by size:\n", "memory usage report"),
        ("001: kCustomKernel   [source | next=002] loop_fusion\n", "sequence of thunks"),
        ("module @jit_f attributes {mhlo.num_partitions = 8 : i32} {\n", "StableHLO"),
        (b"ML\xefR\x0dStableHLO_v1\x00\x01\x03", "StableHLO"),
        ("; ModuleID = 'jit_f'\n", "LLVM IR"),
        ('costs { name: "fusion" cost_us: 1 }\n', "PGLE profile"),
        (unpacked(FOLDER / "wrong" / "unpartitioned.txt.xz"), "not yet partitioned"),
        (unpacked(FOLDER / "wrong" / "unpartitioned.hlo.pb.xz"), "not yet partitioned"),
        (entry_module("x = f32[8] parameter(0), sharding={devices=[4]<=[4]}"), "not yet partitioned"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_wrong_file_is_named_with_the_right_one(tmp_path, data, kind):
    wrong = saved(tmp_path, "module_0007.jit_step.other", data)
    with pytest.raises(InputError, match=f"{kind}.*--xla_dump_to"):
        read_module(wrong)
    saved(tmp_path, f"{FINAL}.txt", SMALL)
    with pytest.raises(InputError, match=f"{kind}.*pass .*{FINAL}.txt"):
        read_module(wrong)


def test_a_partitioned_module_may_keep_its_shardings(tmp_path):
    text = SMALL.replace(" is_scheduled=true,", "").replace(
        "{0} parameter(0)", "{0} parameter(0), sharding={devices=[4]<=[4]}"
    )
    assert not read_module(saved(tmp_path, "m.txt", text)).is_scheduled


@pytest.mark.parametrize(
    ("sharding", "is_read"), [("replicated", True), ("devices=[1]<=[1]", True), ("devices=[1,2]<=[2]", False)]
)
def test_sharding_calls_are_harmless_on_one_gpu(sharding, is_read):
    call = f'y = f32[8] custom-call(x), custom_call_target="Sharding", sharding={{{sharding}}}'
    with nullcontext() if is_read else pytest.raises(InputError, match="not yet partitioned"):
        assert read_module(entry_module("x = f32[8] parameter(0)", call)).entry.root.name == "y"


def test_a_tpu_module_is_refused_and_tiles_alone_are_warned_of(tmp_path):
    x = "x = f32[8,128]{1,0:T(8,128)} parameter(0)"
    assert "suggest a TPU" in read_module(saved(tmp_path, "tiled.txt", entry_module(x))).warnings[0]
    with pytest.raises(InputError, match="compiled for a TPU"):
        read_module(
            saved(tmp_path, "m.txt", entry_module(x, 'y = f32[8,128] copy(x), backend_config={"flag_configs":[]}'))
        )


def test_a_truncated_proto(tmp_path):
    with pytest.raises(InputError, match=r"m\.pb: .*truncated"):
        read_module(saved(tmp_path, "m.pb", unpacked(dump("jax0.6.2_gpu_fft.hlo.pb"))[:3000]))


@pytest.mark.parametrize(
    ("form", "same", "other"), [("txt", "out.hlo.xz", "out.hlo.pb"), ("hlo.pb", "out.pb", "out.hlo")]
)
def test_a_module_is_written_in_its_own_form_only(tmp_path, form, same, other):
    module = read_module(dump(f"jax0.6.2_gpu_fft.{form}"))
    write_module(module, tmp_path / same)
    assert outline(read_module(tmp_path / same)) == outline(module)
    with pytest.raises(InputError, match="end the name in"):
        write_module(module, tmp_path / other)
    assert [path.name for path in tmp_path.iterdir()] == [same]


_MEMBER = "module_0001.step.sm_9.0_gpu_after_optimizations.txt.xz"


def _zip_of(member, data):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, data)
    return packed.getvalue()


@pytest.mark.parametrize("junk", [b"\0", b"no hlo\n", b"\x0a\x01\x10"], ids=["zeros", "text", "tags"])
@pytest.mark.parametrize(
    "pack",
    [bytes, gzip.compress, lzma.compress, bz2.compress, lambda data: _zip_of(_MEMBER, lzma.compress(data))],
    ids=["plain", "gzip", "xz", "bzip2", "xz in zip"],
)
def test_a_long_file_of_something_else_is_refused_by_its_head(tmp_path, monkeypatch, junk, pack):
    monkeypatch.setattr(files, "HEAD_BYTES", 4096)
    (path := tmp_path / "step").write_bytes(pack(junk * 5000 + SMALL.encode()))
    with pytest.raises(InputError, match="not an HLO module: there is no sign of one in its first"):
        read_module(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "proto"])
def test_a_module_that_is_longer_than_the_head_is_read(monkeypatch, encoding):
    monkeypatch.setattr(files, "HEAD_BYTES", 8192)
    data = unpacked(dump(f"jax0.11.2_gpu_fsdp.{'hlo.pb' if encoding == 'proto' else 'txt'}"))
    data = data if encoding == "proto" else data.decode().encode(encoding)
    assert len(data) > 8192
    assert outline(read_module(gzip.compress(data))) == outline(read_module(data))
