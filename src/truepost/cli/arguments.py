"""The commands and their options."""

import argparse
import ast
import csv
import re
from pathlib import Path
from typing import Any, NoReturn

from truepost import __version__
from truepost.errors import InputError

# The options that are passed on, under these names, to the sampler and to the table reader.
SAMPLING_OPTIONS = ("draws", "chains", "tune", "target_accept", "cores")
READER_OPTIONS = ("sheet", "header_row", "delimiter", "decimal", "encoding")

_SEPARATORS = {"comma": ",", "point": ".", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
_LITERALS = {"true": True, "false": False, "none": None, "inf": float("inf")}
# How the library's messages name a keyword argument: `decimal` or `decimal=','`.
_KEYWORD = re.compile(rf"`(columns|work_budget|{'|'.join(READER_OPTIONS)})(?:='?(.+?)'?)?`")
_MODEL_HELP = "a name from `truepost list`, FILE.py, or FILE.py:NAME"
_STATUS_HELP = "Exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="truepost",
        description="Do my MCMC draws follow the true posterior?",
        epilog=_STATUS_HELP,
    )
    parser.add_argument("--version", action="version", version=f"truepost {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, summary: str, *groups: Any) -> argparse.ArgumentParser:
        text = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(
            name, help=summary, description=text, epilog=_STATUS_HELP, allow_abbrev=False
        )
        subparser.set_defaults(command=name)
        for add_group in groups:
            add_group(subparser)
        return subparser

    listing = add_command("list", "show the textbook models and their hyperparameters", _add_json)
    listing.add_argument("names", nargs="*", metavar="NAME", help="show these in full")

    verdict_groups = (_add_set, _add_json, _add_verdict_options, _add_data_options)
    check = add_command(
        "check",
        "sample a model, and test the draws against its posterior",
        *verdict_groups,
        _add_sampling_options,
    )
    check.add_argument("models", nargs="*", metavar="MODEL", help=f"{_MODEL_HELP}; by default all")
    check.add_argument(
        "--reparameterize",
        action="store_true",
        help="sample the model in the form that suits NUTS best, and print the changes",
    )
    _add_reference(check)

    exact = add_command(
        "exact", "print a model's true posterior", _add_set, _add_json, _add_data_options
    )
    exact.add_argument("models", nargs="+", metavar="MODEL", help=_MODEL_HELP)
    _add_seed(exact)

    compare = add_command(
        "compare", "test saved draws against a model's posterior", *verdict_groups
    )
    compare.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    compare.add_argument(
        "files", nargs="+", metavar="DRAWS", help="netCDF, Zarr, CmdStan CSV, or a table"
    )
    compare.add_argument(
        "--var-names", type=_parse_names, metavar="A,B", help="the variables to test"
    )
    _add_reference(compare)

    calibrate = add_command(
        "calibrate", "run simulation-based calibration", *verdict_groups, _add_sampling_options
    )
    calibrate.add_argument("models", nargs="+", metavar="MODEL", help=_MODEL_HELP)
    calibrate.add_argument(
        "--simulations", type=int, default=500, metavar="N", help="data sets to fit (500)"
    )
    calibrate.add_argument(
        "--simulator", metavar="FILE.py:NAME", help="a function to simulate with"
    )

    lint = add_command("lint", "find defects in a model, without sampling", _add_set, _add_json)
    lint.add_argument("models", nargs="+", metavar="MODEL", help=_MODEL_HELP)

    simulate = add_command("simulate", "write data from a textbook model as CSV", _add_set)
    simulate.add_argument("models", nargs=1, metavar="MODEL", help=_MODEL_HELP)
    simulate.add_argument("-n", "--n", "--rows", type=int, help="the number of observations")
    _add_seed(simulate)
    simulate.add_argument(
        "--out", type=Path, metavar="FILE", help="a new file, in place of standard output"
    )

    if arguments and arguments[0] in commands.choices:
        # Only a subparser accepts options between positional arguments.
        return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def replace_keywords_with_flags(message: str) -> str:
    """Rewrite a message for the command line: `decimal=','` becomes --decimal comma."""
    value_names = {character: name for name, character in _SEPARATORS.items()}

    def format_flag(match: re.Match[str]) -> str:
        return f"--{match[1].replace('_', '-')} {value_names.get(match[2], match[2] or '')}".strip()

    return _KEYWORD.sub(format_flag, message)


def _add_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_parse_assignment,
        metavar="KEY=VALUE",
        help="set a hyperparameter, as in a=2 or alpha=1,2,3; may be repeated",
    )


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line of JSON a model")


def _add_seed(parser: Any) -> None:
    parser.add_argument(
        "--seed", type=_parse_natural, metavar="N", help="make the result reproducible"
    )


def _add_verdict_options(parser: argparse.ArgumentParser) -> None:
    _add_seed(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="save the HTML report, figures and draws"
    )
    parser.add_argument(
        "--alpha", type=float, default=0.01, metavar="P", help="the significance level (0.01)"
    )


def _add_reference(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference", metavar="FILE.py:NAME", help="a Posterior, or a dict of SciPy distributions"
    )
    parser.add_argument(
        "--work-budget",
        type=float,
        metavar="SECONDS",
        help="the nominal seconds allowed for finding a reference",
    )


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data for a textbook model").add_argument
    add("--data", type=Path, metavar="FILE", help="CSV, TSV or xlsx; by default its example")
    add(
        "--columns",
        type=_parse_names,
        metavar="A,B",
        help="the columns to use, by name or by position from 1",
    )
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--header-row", type=_parse_natural, metavar="N", help="the header's row, or 0 for none")
    add(
        "--delimiter",
        type=_parse_separator,
        metavar="CHAR",
        help="comma, semicolon, tab, space, or another",
    )
    add("--decimal", type=_parse_separator, metavar="CHAR", help="point or comma")
    add("--encoding", metavar="NAME", help="such as utf-8 or cp1250")


def _add_sampling_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--draws", type=int, metavar="N", help="draws in each chain")
    add("--chains", type=int, metavar="N", help="the number of chains")
    add("--tune", type=int, metavar="N", help="warm-up steps in each chain")
    add("--target-accept", type=float, metavar="P", help="the acceptance rate that NUTS aims for")
    add("--cores", type=int, metavar="N", help="the number of cores; by default all")
    add("--sampler", metavar="FILE.py:NAME", help="a function from a pm.Model to draws")


def _parse_natural(token: str) -> int:
    if not token.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an integer >= 0, got {token!r}")
    return int(token)


def _parse_names(token: str) -> list[str]:
    return next(csv.reader([token], skipinitialspace=True))


def _parse_separator(token: str) -> str:
    return _SEPARATORS.get(token.lower(), token)


def _parse_assignment(token: str) -> tuple[str, Any]:
    key, _, value = (part.strip() for part in token.partition("="))
    if not key or not value:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {token!r}")
    try:
        parsed = ast.literal_eval(value)
    except ValueError, SyntaxError, TypeError:
        parsed = _LITERALS.get(value.lower(), value)
    return key.replace("-", "_"), parsed
