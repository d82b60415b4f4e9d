"""The `covstep` command. Each subcommand imports what it needs, so that --help is instant."""

import atexit
import gc
import inspect
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import covstep
from covstep.analyses import COMMANDS
from covstep.errors import InputError, SearchError

if TYPE_CHECKING:
    from collections.abc import Callable

app = typer.Typer(
    help="Choose covariates for a mixed-effects model by stepwise likelihood-ratio tests.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

PlanPath = Annotated[
    Path, typer.Argument(metavar="PLAN", help="The plan: a TOML file, or a call in JSON.")
]
RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a finished run.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The run folder. A run there is resumed.")]
Jobs = Annotated[
    int | None, typer.Option(help="Worker processes. Default: all cores, if fits are slow.")
]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Fit on this dask cluster.")]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Try failed fits again.")]
Report = Annotated[bool, typer.Option(help="Write report.html.")]

INCOMPLETE = 3
INTERRUPTED = 130


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"covstep {covstep.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _search(
    command: "Callable[..., covstep.Result]", plan: Path, out: Path, events: bool, **options: Any
) -> None:
    """Runs a search or an analysis with the terminal as its observer, and sets the exit status."""
    from covstep.analyses.result import chapters
    from covstep.cli.events import Events, emit
    from covstep.reporting.forecast import forecasting
    from covstep.reporting.terminal import Terminal

    try:
        with (
            (Events if events else Terminal)(chapters()) as terminal,
            forecasting(terminal.show_progress, terminal.seconds_apart) as forecast,
        ):
            result = command(plan, out, observers=[terminal, forecast], **options)
            terminal.say(f"\nOutputs are in {out}.")
    except (InputError, SearchError) as error:
        if events:
            emit("error", message=str(error))
        raise
    except KeyboardInterrupt:
        again = shlex.join(["covstep", *sys.argv[1:]])
        print(f"\nStopped. Finished fits are kept. To resume, run:\n  {again}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    if not result.complete:
        raise typer.Exit(INCOMPLETE)


@app.command()
def run(
    plan: PlanPath,
    out: Out,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    retry_failed: RetryFailed = False,
    report: Report = True,
    events: Annotated[
        bool, typer.Option("--events", help="Print JSON events, one a line.")
    ] = False,
) -> None:
    """Run a search, or resume one."""
    _search(covstep.run, **locals())


def _add_analysis(name: str, summary: str, wanted: bool) -> None:
    """Adds a command like `run`, with the analysis's settings as further options.

    Only the analysis that is `wanted` on this command line is imported.
    """

    def command(**given: Any) -> None:
        _search(getattr(covstep, name), **given)

    parameters = list(inspect.signature(run).parameters.values())
    if wanted:
        from covstep.analyses.analysis import named

        for key, field in named(name).model_fields.items():
            kind = Annotated[field.annotation, typer.Option(help=field.description)]  # type: ignore[name-defined]
            parameters.append(
                parameters[-1].replace(name=key, default=field.default, annotation=kind)
            )
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    app.command(name, help=summary)(command)


@app.command()
def init(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="FILE", help="The data, a control stream (.mod, .ctl) or PsN's .scm file."
        ),
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(help="An nlmixr2 model (.R), a saved fit (.rds) or a control stream."),
    ] = None,
    formula: Annotated[str | None, typer.Option(help="A mixed model's formula.")] = None,
    family: Annotated[
        str | None, typer.Option(help="Of the formula's response, such as poisson.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The plan to write.")] = Path("search.toml"),
    encoding: Annotated[str, typer.Option(help="Of a text file.")] = "utf-8",
    sheet: Annotated[str | None, typer.Option(help="Of a workbook with several.")] = None,
    nonmem: Annotated[
        Path | None, typer.Option(help="A control stream, for its $INPUT and $DATA.")
    ] = None,
) -> None:
    """Write a commented plan, from a control stream or from a data file and a base model."""
    from covstep.cli.init import write_plan

    if model and formula:
        raise InputError("Give the base model with either --model or --formula.")
    write_plan(file, model or formula, out, encoding, sheet, nonmem, family)
    print(f"Wrote {out}. Read it, then: covstep check {shlex.quote(str(out))}")


@app.command()
def check(plan: PlanPath) -> None:
    """Check a plan and its data, and fit nothing."""
    from covstep.cli.check import preview

    preview(plan)


@app.command()
def explain(
    folder: RunFolder, effect: Annotated[str, typer.Argument(metavar="EFFECT", help="Its name.")]
) -> None:
    """Show every test of one effect, and why it is in or out."""
    print(covstep.load(folder).explain(effect))


@app.command()
def report(folder: RunFolder) -> None:
    """Write a finished run's report.html again."""
    print(f"Wrote {covstep.report(folder)}.")


@app.command()
def backends() -> None:
    """List the adapters, and whether each can run."""
    from covstep.adapter import plugins

    for name, backend in plugins.backends().items():
        state = f"cannot run: {backend.obstacle}" if backend.obstacle else "ready"
        print(f"{name:10} {backend.summary}\n{'':10} {state}")


def main() -> None:
    # Fits use one BLAS thread, and starting more costs time. So does searching the libraries'
    # objects for garbage, above all at exit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # A batch system ends a job with SIGTERM. It deserves the same orderly stop as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A name that the terminal cannot show must not end a run.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for name, summary in COMMANDS.items():
        _add_analysis(name, summary, wanted=name in sys.argv)
    try:
        app(prog_name="covstep")
    except (InputError, SearchError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
