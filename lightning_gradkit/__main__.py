"""``gradkit``, or ``python -m lightning_gradkit``, with the commands ``demo``, ``report`` and ``compare``."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradkit")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small model through some faults, without the kit and with it")
    demo.add_argument("--text", type=Path, metavar="FILE", help="the text to learn (default: Python's documentation)")
    demo.add_argument("--steps", type=int, default=600, help="of each run (default: %(default)s)")
    demo.add_argument("-o", "--output", type=Path, default=Path("demo_output"), metavar="FOLDER")
    report = commands.add_parser("report", help="write a run's report as one HTML page")
    report.add_argument("run", metavar="RUN", help="a log directory, a record's folder or an fsspec URL")
    report.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s")
    compare = commands.add_parser("compare", help="write a comparison of runs as one HTML page")
    compare.add_argument("runs", metavar="DIR", help="a folder or an fsspec URL above the runs")
    compare.add_argument("-o", "--output", default="compare.html", metavar="FILE", help="default: %(default)s")
    return parser


def _report(path: str, output: str) -> None:
    from .report.run import load_run

    run = load_run(path)
    run.save_html(output)
    print(f"{run.diagnose()}\nThe report is in {output}.")


def _compare(path: str, output: str) -> None:
    from .report.runs import load_runs

    runs = load_runs(path)
    runs.save_html(output)
    from .report.page import answer, ranked_tables  # saving has checked for the report extra

    table = ranked_tables(runs.comparison)[0].to_string(index=False, max_rows=30, max_colwidth=40)
    print(f"{'. '.join(answer(runs.comparison))}\n{table}\nThe comparison of {len(runs)} run(s) is in {output}.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    # The imports wait until here, because a report needs no torch and --help needs nothing.
    try:
        if args.command == "report":
            return _report(args.run, args.output)
        if args.command == "compare":
            return _compare(args.runs, args.output)
        from .demo.comparison import Demo

        demo = Demo(args.text, args.steps, args.output)
    except (OSError, ValueError, ImportError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    demo.run()


if __name__ == "__main__":
    main()
