"""Prints where each function is worst, and records the figures for docs/generate.py."""

import json
import math
import sys

import jax

from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.sweep import DTYPES, RECORD, errors

jax.config.update("jax_enable_x64", True)
record = json.loads(RECORD.read_text()) if sys.argv[1:] else {}
for name, case in CASES.items():
    if name in sys.argv[1:] or not sys.argv[1:]:
        record[name] = {output: [] for output in case.outputs}
        for dtype in DTYPES:
            rows, table = errors(case, dtype)
            for output, column in zip(case.outputs, table.T):
                print(f"{name:38}{output:14}{dtype} {column.max():9.3g} at {rows[column.argmax()].tolist()}")
                record[name][output].append(math.ceil(column.max()))
lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in sorted(record.items()))
RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
