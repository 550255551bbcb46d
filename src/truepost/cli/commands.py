"""The commands. Heavy libraries are imported only by the commands that need them."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from truepost import files, models  # type: ignore[attr-defined]
from truepost.cli import formatting
from truepost.cli.arguments import READER_OPTIONS, SAMPLING_OPTIONS, replace_keywords_with_flags
from truepost.cli.inputs import ModelInput, get_user_options, load_inputs
from truepost.cli.output import (
    ExitStatus,
    Output,
    combine_statuses,
    print_message,
    report_user_error,
)
from truepost.cli.script_loader import ScriptLoader, is_script
from truepost.core.progress import show_activity
from truepost.core.text import escape_controls
from truepost.core.validation import normalize_seed, validate_callable, validate_integer
from truepost.errors import InputError, NoExactPosterior
from truepost.files.atomic import write_new_file
from truepost.textbook.base import HyperparameterError

if TYPE_CHECKING:
    from truepost.calibration.report import Calibration
    from truepost.verdict import Report

_MAX_SIMULATED_ROWS = 5_000_000


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Make an InputError name command-line flags in place of keyword arguments."""
    try:
        yield
    except InputError as error:
        hint = " Use --set NAME=VALUE." * isinstance(error, HyperparameterError)
        error.args = (replace_keywords_with_flags(str(error)).removesuffix(hint) + hint,)
        raise


def run_list(options: Namespace, loader: ScriptLoader, output: Output) -> ExitStatus:
    for model in [models.named(name)() for name in options.names or models.NAMES]:
        if output.as_json:
            output.write_record(formatting.create_model_record(model))
        else:
            output.write_text(formatting.format_model(model, verbose=bool(options.names)))
    if not output.as_json:
        output.write_text("A hyperparameter that is None is set from the data.")
    return ExitStatus.PASS


@_translate_errors()
def run_check(options: Namespace, loader: ScriptLoader, output: Output) -> ExitStatus:
    from truepost import api

    if options.data and not options.models:
        raise InputError("--data needs a model to go with it. `truepost list` shows them.")
    inputs = load_inputs(options.models or models.NAMES, options, loader)
    settings = _load_settings(options, loader, "sampler", "reference")

    def check_model(item: ModelInput) -> Report:
        model = item.model
        # A textbook model is built in the form that suits NUTS.
        if options.reparameterize and not item.is_textbook:
            model = api.reparameterize(model, verbose=False)
            write = print_message if output.as_json else output.write_text
            write(f"{model.reparameterization}\n")
        return api.check(model, item.data, **settings)

    return _report_verdicts(inputs, check_model, loader, output)


@_translate_errors()
def run_compare(options: Namespace, loader: ScriptLoader, output: Output) -> ExitStatus:
    from truepost import api

    model, *paths = sorted([options.model, *options.files], key=_is_not_model)
    # The reading options are for the data if there are any, and otherwise for a table of draws.
    draws = files.read_draws(
        *paths, **({} if options.data else get_user_options(options, READER_OPTIONS))
    )
    inputs = load_inputs([model], options, loader)
    settings = _load_settings(options, loader, "reference")
    return _report_verdicts(
        inputs,
        lambda item: api.compare(draws, item.model, data=item.data, **settings),
        loader,
        output,
    )


@_translate_errors()
def run_calibrate(options: Namespace, loader: ScriptLoader, output: Output) -> ExitStatus:
    from truepost.calibration import run

    inputs = load_inputs(options.models, options, loader)
    settings = _load_settings(options, loader, "sampler", "simulator")
    settings["simulations"] = options.simulations
    return _report_verdicts(
        inputs,
        lambda item: run.calibrate(item.model, item.data, out=item.output_directory, **settings),
        loader,
        output,
    )


@_translate_errors()
def run_exact(options: Namespace, loader: ScriptLoader, output: Output) -> ExitStatus:
    from truepost.problem import create_problem
    from truepost.references import (
        REFERENCE_ACTIVITY,
        REFERENCE_SOLVERS,
        solve_exactly,
        solve_problem,
    )

    statuses = []
    for model_input in load_inputs(options.models, options, loader):
        problem = create_problem(model_input.model, model_input.data)
        # A deterministic answer is worth its cost here, so Monte Carlo is only the fallback.
        solvers = [solve_exactly, *(REFERENCE_SOLVERS if problem.has_derived_reference else ())]
        try:
            with show_activity(REFERENCE_ACTIVITY, None):
                posterior = solve_problem(problem, options.seed or 0, solvers)
                record = formatting.create_posterior_record(posterior)
        except NoExactPosterior as error:
            record = {"verdict": "inconclusive", "reason": str(error), "method": None}
        statuses.append(ExitStatus.PASS if record["method"] else ExitStatus.INCONCLUSIVE)
        record = {"model": model_input.name, "verdict": None, "quantities": []} | record
        record["hyperparameters"] = problem.report_fields.get("hyperparameters", {})
        record["notes"] = [*problem.notes, *model_input.notes]
        if output.as_json:
            output.write_record(record)
        else:
            output.write_text("\n" * (len(statuses) > 1) + formatting.format_posterior(record))
    return combine_statuses(statuses)


def run_lint(options: Namespace, loader: ScriptLoader, output: Output) -> ExitStatus:
    from truepost import api

    has_error = False
    for model_input in load_inputs(options.models, options, loader):
        findings = api.lint(model_input.model)
        has_error |= any(finding.severity == "error" for finding in findings)
        if output.as_json:
            output.write_record({"model": model_input.name, "findings": [*map(asdict, findings)]})
            continue
        messages = [f"{x.severity}: {x.code}: {x.message}" for x in findings]
        for message in messages or ["no findings."]:
            output.write_text(escape_controls(f"{model_input.name}: {message}"))
    return ExitStatus.FAIL if has_error else ExitStatus.PASS


def run_simulate(options: Namespace, loader: ScriptLoader, output: Output) -> ExitStatus:
    [model_input] = load_inputs(options.models, options, loader)
    if not model_input.is_textbook:
        raise InputError(f"Only a textbook model has a simulator, got {model_input.name}.")
    if options.n is not None:
        validate_integer("-n", options.n, 1, _MAX_SIMULATED_ROWS)
    seed = normalize_seed(options.seed)
    table = model_input.model.simulate(seed=seed, **get_user_options(options, ["n"]))
    if table is None or table.empty:
        raise InputError(f"{model_input.name} has no data to simulate.")
    text = table.to_csv(index=False, lineterminator="\n")
    if options.out is None:
        output.write_text(text.removesuffix("\n"))
    else:
        path = (
            options.out / f"{model_input.model.name}.csv" if options.out.is_dir() else options.out
        )
        write_new_file(path, text.encode())
        print_message(f"Wrote {len(table):,} rows to {path}")
    if options.seed is None:
        print_message(f"Seed {seed}.")
    return ExitStatus.PASS


COMMANDS: dict[str, Callable[[Namespace, ScriptLoader, Output], ExitStatus]] = {
    "list": run_list,
    "lint": run_lint,
    "check": run_check,
    "exact": run_exact,
    "compare": run_compare,
    "calibrate": run_calibrate,
    "simulate": run_simulate,
}


def _is_not_model(argument: str) -> bool:
    return not (argument in models.NAMES or is_script(argument))


def _load_settings(options: Namespace, loader: ScriptLoader, *from_scripts: str) -> dict[str, Any]:
    """Keyword arguments for the library, with each FILE.py:NAME replaced by what it names."""
    objects = {
        key: loader.load_object(target)
        for key, target in get_user_options(options, from_scripts).items()
    }
    for key in objects.keys() - {"reference"}:
        validate_callable(f"--{key}", objects[key])
    return (
        get_user_options(options, ("seed", "alpha", "var_names", "work_budget", *SAMPLING_OPTIONS))
        | objects
    )


def _report_verdicts(
    inputs: list[ModelInput],
    create_report: Callable[[ModelInput], Report | Calibration],
    loader: ScriptLoader,
    output: Output,
) -> ExitStatus:
    """Print and save each verdict in turn. An input error in one model does not stop the others."""
    has_many = len(inputs) > 1
    statuses, rows = [], []
    for position, model_input in enumerate(inputs, 1):
        if has_many:
            print_message(f"[{position}/{len(inputs)}] {model_input.name}")
        try:
            with _translate_errors():
                report = create_report(model_input)
            notes = (*map(replace_keywords_with_flags, report.notes), *model_input.notes)
            report = replace(report, model=model_input.name, notes=notes)
            if output.as_json:
                output.write_record(report.to_dict() | {"hyperparameters": report.hyperparameters})
            elif not has_many or report.verdict != "pass":
                output.write_text(formatting.format_report(report) + "\n" * has_many)
            if model_input.output_directory:
                print_message(f"Saved {report.save(model_input.output_directory)}")
        except Exception as error:
            if not has_many or not report_user_error(error, loader, f"{model_input.name}: "):
                raise
            statuses.append(ExitStatus.BAD_INPUT)
            rows.append([model_input.name, "error"])
        else:
            statuses.append(ExitStatus[report.verdict.upper()])
            rows.append(formatting.format_verdict_row(report))
    if has_many and not output.as_json:
        output.write_text(formatting.format_verdict_table(rows))
    return combine_statuses(statuses)
