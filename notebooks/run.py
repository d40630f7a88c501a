"""Runs the notebooks, and fails on an error, a warning, or a path of this machine in an output.

Run from the repository root: python notebooks/run.py [--save] [NOTEBOOK ...]
"""

import argparse
import json
import sys
import time
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).resolve().parent
MACHINE_PATHS = (str(FOLDER.parent / "ppl"), "site-packages", "ipykernel_")


def blemishes(notebook):
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            # ArviZ 0.23 announces its successor once a day.
            if output.get("name") == "stderr" and "ArviZ is undergoing" in output.text:
                continue
            text = json.dumps(output)
            if output.get("name") == "stderr" or any(path in text for path in MACHINE_PATHS):
                yield f"cell {cell.execution_count}: {text:.1000}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--save", action="store_true", help="write the new outputs into the notebooks")
    options = parser.parse_args()
    failures = []
    for path in options.paths:
        notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
        nbclient.execute(notebook, cwd=str(FOLDER), timeout=600, record_timing=False, coalesce_streams=True)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
        failures += [f"{path.name}, {blemish}" for blemish in blemishes(notebook)]
        if options.save:
            nbformat.write(notebook, path)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
