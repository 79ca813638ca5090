"""Modules as the hook of JAX 0.11.2 saw them, with the final dumps of the same compiles; and ways to run JAX."""

import importlib.util
import json
import lzma
import os
import re
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from autoreorder.hlo.proto_schema import MESSAGES
from tests.manual import REPOSITORY

MODULES = Path(__file__).parent / "modules"
TARGET = REPOSITORY / "autoreorder/configs/targets/H100.pbtxt"


def _jax_version():
    return tuple(map(int, re.findall(r"\d+", metadata.version("jax")))) if importlib.util.find_spec("jax") else ()


needs_hook = pytest.mark.skipif(_jax_version() < (0, 11, 2), reason="needs JAX 0.11.2 or newer")
needs_gpu_compiler = pytest.mark.skipif(
    _jax_version() < (0, 11, 2) or not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the compiler extra"
)


def hook_bytes(name):
    return lzma.decompress((MODULES / f"{name}.hook.pb.xz").read_bytes())


def final_dump(name):
    return MODULES / f"{name}.final.txt.xz"


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=REPOSITORY,
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def changed(data, change):
    message = MESSAGES["Module"].FromString(data)
    change(message)
    return message.SerializeToString()


def finish(process):
    """The JSON on its last line, and its standard error."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1]), errors
