"""``python -m lightning_gradkit demo`` and ``python -m lightning_gradkit report``."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m lightning_gradkit")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small model through some faults, without the kit and with it")
    demo.add_argument("--text", type=Path, metavar="FILE", help="the text to learn (default: Python's documentation)")
    demo.add_argument("--steps", type=int, default=600, help="of each run (default: %(default)s)")
    demo.add_argument("-o", "--output", type=Path, default=Path("demo_output"), metavar="FOLDER")
    report = commands.add_parser("report", help="write a run's report as one HTML page")
    report.add_argument("run", metavar="RUN", help="a log directory, a record's folder or an fsspec URL")
    report.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    # The imports wait until here, because a report needs no torch and --help needs nothing.
    try:
        if args.command == "report":
            from .report.run import load_run

            run = load_run(args.run)
            run.save_html(args.output)
            print(f"{run.diagnose()}\nThe report is in {args.output}.")
            return
        from .demo.comparison import Comparison

        comparison = Comparison(args.text, args.steps, args.output)
    except (OSError, ValueError, ImportError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    comparison.run()


if __name__ == "__main__":
    main()
