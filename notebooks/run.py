"""Runs the notebooks, two at a time, and fails if a cell raises.

Run from the repository root: python notebooks/run.py [--save] [NOTEBOOK ...]
"""

import argparse
import functools
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).resolve().parent
MACHINE_PATHS = (str(FOLDER.parent / "ppl"), "site-packages", "ipykernel_")


def blemishes(notebook):
    """The outputs that hold a warning or a path of this machine."""
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            text = json.dumps(output)
            if output.get("name") == "stderr" or any(path in text for path in MACHINE_PATHS):
                yield f"cell {cell.execution_count}: {text:.1000}"


def run(path, save):
    """Returns whether all went well. Chains differ between machines, so a warning only prevents saving."""
    notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
    try:
        nbclient.execute(notebook, cwd=str(FOLDER), timeout=600, record_timing=False, coalesce_streams=True)
    except nbclient.exceptions.CellExecutionError as error:
        print(f"{path.name} failed. {error}", flush=True)
        return False
    found = list(blemishes(notebook))
    print(f"{path.name}: {time.perf_counter() - start:.0f} s", *found, sep="\n  ", flush=True)
    if save and found:
        print(f"{path.name} was not saved, because of those outputs.", flush=True)
        return False
    if save:
        nbformat.write(notebook, path)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--save", action="store_true", help="write the new outputs into the notebooks")
    options = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        passed = list(pool.map(functools.partial(run, save=options.save), options.paths))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
