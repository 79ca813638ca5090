"""From the trace of a trial to a profile and a fitted cluster."""

from __future__ import annotations

import base64
import zlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from autoreorder import files
from autoreorder.compiler.situation import with_link
from autoreorder.durations.fitting.cluster import fitted_cluster
from autoreorder.durations.fitting.traced import traced
from autoreorder.durations.profile import parse_profile
from autoreorder.errors import InputError
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.job.compile_facts import Facts
from autoreorder.job.dispatch import Fields, file_stem
from autoreorder.report.exported_profile import exported_profile
from cost_models import format_cluster

if TYPE_CHECKING:
    from autoreorder.compiler.solver import Solver


def serve(solver: Solver, fields: Fields, data: bytes | None) -> tuple[Fields, None]:
    """`data` is the module that ran, and then its trace. The answer is what `with_measurements` takes, or a failure."""
    name, situation, end = fields["name"], solver.options_for(fields["situation"]), fields["module_bytes"]
    target, before = situation.target, situation.target.cluster
    try:
        module, trace = parse_proto((data or b"")[:end], name), parse_profile((data or b"")[end:], "its trace")
        run = traced(module, trace, before, dict(target.trip_count))
        cluster = with_link(fitted_cluster([run], before).cluster, situation.machine)
        profile = exported_profile(run.module, replace(target, cluster=cluster), trace).encode()
        if fields["folder"]:
            stem = file_stem(name)
            named = cluster.with_values({"name": stem, "description": f"{before.name}, fitted to a trial"})
            files.write_bytes(Path(fields["folder"], f"{stem}.profile.pbtxt"), profile)
            files.write_bytes(Path(fields["folder"], f"{stem}.cluster.toml"), format_cluster(named).encode())
    except InputError as error:
        return {"failure": str(error)}, None
    figures = {key: value for key, value in vars(cluster).items() if value != getattr(before, key)}
    return {"profile": base64.b64encode(zlib.compress(profile)).decode(), "cluster": figures}, None


def with_measurements(solver: Solver, facts: Facts, measured: Fields) -> tuple[Solver, Facts]:
    """They replace what was stated or assumed. The profile counts as the compile's, so holes in it are no error."""
    if measured["profile"] is None:  # for an edited step, whose kernels the job's profile does not name
        options = replace(solver.options, profile=None)
        return replace(solver, options=options), replace(facts, profile="", profile_path="")
    cluster = solver.options_for(facts).target.cluster.with_values(measured["cluster"])
    options = replace(solver.options, cluster=cluster, profile=None, stated=solver.options.stated | {"cluster"})
    profile = base64.b64encode(zlib.decompress(base64.b64decode(measured["profile"]))).decode()
    return replace(solver, options=options), replace(facts, profile=profile)
