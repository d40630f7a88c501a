"""Times ppl beside its peers, and writes the tables and the chart of docs/performance.md.

python -m benchmarks                      all but the groups that need --data or --pymc
python -m benchmarks flows tuned/garch    a group and a case; the other rows keep their figures
"""

import argparse
import sys
from pathlib import Path

from benchmarks import chart, page, running


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="group[/case]", help=", ".join(running.GROUPS))
    parser.add_argument("--data", type=Path, help="the folder that examples/posteriors.py reads")
    parser.add_argument("--pymc", metavar="PYTHON", help="an interpreter that has pymc and nutpie")
    parser.add_argument("--dry", action="store_true", help="print the figures, and write nothing")
    parser.add_argument("--redraw", action="store_true", help="run nothing; write the stored figures")
    options = parser.parse_args()
    if options.data and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    known = [
        f"{group}/{case}" for group in running.GROUPS for case in running.cases_of(f"benchmarks.{group}")
    ]
    if unknown := set(options.names) - {*known, *running.GROUPS}:
        parser.error(f"found no {', '.join(sorted(unknown))} among {', '.join(known)}")

    results, failed = running.load(), []
    for group in () if options.redraw else running.GROUPS:
        is_chosen = lambda case, group=group: (
            not options.names or {group, f"{group}/{case}"} & {*options.names}
        )
        cases = list(filter(is_chosen, running.cases_of(f"benchmarks.{group}")))
        needed = {"posteriors": "data", "samplers": "pymc"}.get(group)
        arguments = [getattr(options, needed)] if needed else []
        if cases and None in arguments:
            print(f"{group}: skipped, for want of --{needed}")
            continue
        for case, outcome in running.outcomes(f"benchmarks.{group}", cases, *arguments):
            name = f"{group}/{case}"
            results[name] = outcome
            failed += [name] if "error" in outcome else []
            print(name, *page.table_lines({name: outcome}, group)[2:], sep="\n  ", flush=True)
            if not options.dry:
                running.save({name: results[name] for name in known if name in results})
    if not options.dry:
        results = running.load()
        page.PAGE.write_text(page.filled(page.PAGE.read_text(), results))
        chart.draw(results)
    if failed:
        print(f"Failed to run: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
