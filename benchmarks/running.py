"""Runs benchmarks in a process apart, so that one that fails, hangs or crashes loses no other."""

import dataclasses
import faulthandler
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

GROUPS = (
    "untuned",
    "tuned",
    "loops",
    "flows",
    "measures",
    "integrals",
    "models",
    "overheads",
    "gamma",
    "posteriors",
    "samplers",
)
RESULTS = Path(__file__).parent / "results.json"
TIME_LIMIT = 900  # seconds for one case

# For each "group/case": the machine, and the fields of its rows or else its error.
Results = dict[str, dict[str, Any]]


def cases_of(module: str) -> dict[str, Any]:
    return importlib.import_module(module).CASES


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    packages = {
        "JAX": "jax",
        "NumPy": "numpy",
        "NumPyro": "numpyro",
        "distrax": "distrax",
        "TFP": "tfp-nightly",
    }
    versions = ", ".join(
        f"{name} {importlib.metadata.version(package)}" for name, package in packages.items()
    )
    device = "" if jax.default_backend() == "cpu" else f" and {jax.devices()[0].device_kind}"
    processor = model[1] if model else platform.processor()
    return f"{cores} cores of {processor}{device}; Python {platform.python_version()}, {versions}"


def _run_case(module: str, case: str, arguments: Sequence[Any]) -> dict[str, Any]:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    faulthandler.dump_traceback_later(TIME_LIMIT, exit=True)
    try:
        outcome = {"rows": [dataclasses.asdict(row) for row in cases_of(module)[case](*arguments)]}
    except Exception as error:
        traceback.print_exc()
        outcome = {"error": type(error).__name__}
    faulthandler.cancel_dump_traceback_later()
    return {"machine": machine(), **outcome}


def outcomes(module: str, cases: Sequence[str], *arguments: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each case's entry in the results, as soon as it is ready."""
    waiting = list(cases)
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                while waiting:
                    case, start = waiting.pop(0), time.perf_counter()
                    outcome = pool.submit(_run_case, module, case, arguments).result()
                    yield case, outcome | {"seconds": round(time.perf_counter() - start)}
            except BrokenExecutor:
                yield case, {"error": f"its process crashed, or ran for over {TIME_LIMIT} s"}


def load(path: Path = RESULTS) -> Results:
    return json.loads(path.read_text()) if path.exists() else {}


def save(results: Results, path: Path = RESULTS) -> None:
    """One case a line, to five figures."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = (f"{json.dumps(name)}: {json.dumps(outcome)}" for name, outcome in rounded.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
