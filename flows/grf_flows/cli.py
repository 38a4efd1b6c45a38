"""The `grf` command. Heavy imports wait until the arguments are parsed."""

import argparse
import gc
import importlib.metadata
import io
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

BAD_INPUT, FAILED = 2, 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="grf", description="Generalized Random Forests on Dask.")
    version = importlib.metadata.version("grf-pipeline")
    parser.add_argument("--version", action="version", version=f"grf {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    configured = argparse.ArgumentParser(add_help=False)
    configured.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a config key, such as dask.address",
    )
    every = argparse.ArgumentParser(add_help=False, parents=[configured])
    every.add_argument("--json", action="store_true", help="print the result as one JSON object")
    every.add_argument("--direct", action="store_true", help="run the stages without Prefect")

    run = commands.add_parser("run", parents=[every], help="fit, estimate and publish one run")
    run.add_argument("config", help="a TOML file")
    saved = argparse.ArgumentParser(add_help=False, parents=[every])
    saved.add_argument("model", help="a run's folder, a saved model or an export")
    saved.add_argument("--out", required=True, help="the folder to publish")
    predict = commands.add_parser("predict", parents=[saved], help="score data with a saved model")
    predict.add_argument("data", help="a file, a folder of parts or a glob")
    predict.add_argument("--moment", metavar="FILE.py:NAME", help="the model's own ψ, if any")
    evaluate = commands.add_parser("evaluate", parents=[saved], help="judge a model on a new trial")
    evaluate.add_argument("data", help="the trial: a file, a folder of parts or a glob")
    evaluate.add_argument("--against", metavar="MODEL", help="another model to compare it with")
    commands.add_parser("export", parents=[saved], help="write a small model for scoring")
    study = commands.add_parser("study", parents=[every], help="run or resume a Monte Carlo study")
    study.add_argument("config", help="a TOML file")

    serve = commands.add_parser("serve", parents=[configured], help="run a config on its schedule")
    serve.add_argument("config", help="a TOML file with a [schedule]")

    commands.add_parser("warm", help="compile the kernels, for an image or a new node")

    init = commands.add_parser("init", help="print a starter config for a file")
    init.add_argument("data", help="a file, a folder of parts or a glob")
    return parser


def _work(command: str, arguments: dict[str, Any]) -> list[str]:
    if command == "init":
        from grf_flows.starter import starter

        return [starter(**arguments)]
    if command == "warm":
        from grf_flows.warm import warm

        return [warm()]
    if command == "serve":
        from grf_flows.schedule import serve

        serve(**arguments)
        return ["Stopped. The schedule is paused."]
    return _run_job(command, **arguments)


def _import_library(command: str) -> None:
    """Imports make many lasting objects. Searching them for garbage takes a third of the time."""
    if (module := f"grf_flows.{'run' if command == 'serve' else command}") not in sys.modules:
        gc.disable()
        importlib.import_module(module)
        gc.freeze()
        gc.enable()


def _run_job(command: str, direct: bool, **arguments: Any) -> list[str]:
    from grf_flows.progress import showing_progress

    # A bad config is refused here, before Prefect starts.
    job = importlib.import_module(f"grf_flows.{command}").prepare(**arguments)
    if direct or command == "export":  # which is one brief step
        with showing_progress() as progress:
            return job.execute(progress, local_dask=False)
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "CRITICAL")
    logging.getLogger("EventsWorker").setLevel(logging.ERROR)  # no Prefect setting reaches it
    from grf_flows import flows

    return getattr(flows, command)(**arguments)


def _failure(error: BaseException) -> tuple[str, int]:
    """Its message and the exit status."""
    from grf_pipeline.runtime.errors import ClusterError, InputError

    if isinstance(error, InputError | ClusterError):
        return f"Error: {error}", BAD_INPUT if isinstance(error, InputError) else FAILED
    if isinstance(error, OSError | MemoryError):
        return f"Error: {type(error).__name__}: {error}", FAILED
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. Nothing was published; the same command resumes.", FAILED
    return "".join(traceback.format_exception(error)).rstrip(), FAILED


def _outcome(arguments: dict[str, Any]) -> int:
    from grf_flows.secrecy import scrub

    as_json = arguments.pop("json", False)
    try:
        # Whatever users' own code prints would spoil the JSON.
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            lines: Any = _work(arguments.pop("command"), arguments)
        print(json.dumps(lines.record) if as_json else "\n".join(lines))
    except (Exception, KeyboardInterrupt) as error:
        message, status = _failure(error)
        print(message, file=sys.stderr)
        if as_json:
            print(json.dumps({"error": scrub(message).removeprefix("Error: ")}))
        return status
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `grf` command, and return 0, 2 for bad input, or 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a config is UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8")
    parsed, unknown = (parser := _parser()).parse_known_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clean-up runs
    if parsed.command != "init" and not unknown:
        _import_library(parsed.command)  # before the next lines do so with the collector on
    from grf_flows.secrecy import public
    from grf_flows.terminal import filtered_output

    for override in getattr(parsed, "overrides", ()):
        public(override)  # before an error can quote it
    with filtered_output():
        if unknown:
            parser.error(f"unrecognized arguments: {' '.join(map(public, unknown))}")
        return _outcome(vars(parsed))
