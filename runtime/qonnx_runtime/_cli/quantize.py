"""`qonnx quantize`: its options, and its result as data."""

import io
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, get_args

from qonnx_core.errors import QonnxError
from qonnx_core.placement.options import Attention, Ranges
from qonnx_core.placement.plan import WeightRounding
from qonnx_core.placement.rules import Rule, merged
from qonnx_core.targets.registry import DEFAULT, TARGETS
from qonnx_runtime._cli.commands import Result
from qonnx_runtime._quantize.api import quantize_onnx

# They have the names of `quantize_onnx`'s own.
_OPTIONS = (
    *("weight_bits", "activation_bits", "target", "ranges", "percentile", "smoothing"),
    *("bias_correction", "rounding", "attention", "min_sqnr", "external_data"),
)


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        type=Path,
        nargs="?",
        help="calibration data: an .npy file, an .npz file or a folder of them. "
        "Without any, layers round their inputs as they run",
    )
    add("-o", "--output", type=Path, required=True, help="the ONNX file to write")
    add("--min-sqnr", type=float, metavar="DB", help="raise precision until each output has this")
    add("--weight-bits", type=bits, default=8, metavar="N", help="by default 8; or ternary")
    add("--activation-bits", type=int, default=8, metavar="N", help="by default 8")
    add(
        "--rule",
        type=_rule,
        action="append",
        default=[],
        metavar="KEY=SETTINGS",
        help="for a node's name, a glob or an operator, as in 'head*=float' or "
        "'MatMul=weight_bits:4,group_size:32'; may be repeated",
    )
    add(
        "--state",
        type=_link,
        action="append",
        default=[],
        metavar="OUTPUT=INPUT",
        help="an output that feeds an input in the next step, as in 'present.*=past.*'; "
        "each file of data is then one sequence; may be repeated",
    )
    add("--target", choices=TARGETS, default=DEFAULT.name, help="the runtime that the file is for")
    add("--ranges", choices=get_args(Ranges), default="least_error")
    add("--percentile", type=float, default=99.99, help="for --ranges percentile")
    add("--attention", choices=get_args(Attention), default="float")
    add(
        "--rounding",
        choices=[x for x in get_args(WeightRounding) if x != "learned"],
        default="auto",
    )
    add("--no-smoothing", dest="smoothing", action="store_false")
    add("--no-bias-correction", dest="bias_correction", action="store_false")
    add("--external-data", action="store_true", default=None, help="save the weights beside it")


def quantize(args: Namespace) -> Result:
    rules: dict[str, Rule] = {}
    for key, rule in args.rule:
        rules[key] = merged(rules.pop(key, Rule()), rule)
    options = {name: getattr(args, name) for name in _OPTIONS}
    options["state"] = dict(args.state)
    # Progress goes to stderr, and `main` prints the summary.
    with redirect_stdout(io.StringIO()):
        result = quantize_onnx(args.model, args.data, args.output, rules=rules, **options)
    added = [_as_text(key, rule) for key, rule in result.rules.items()]
    data = {
        "path": str(result.path),
        # JSON has no infinity.
        "sqnr": {name: db if math.isfinite(db) else None for name, db in result.sqnr.items()},
        "size": result.size,
        "speedup": None if math.isnan(result.speedup) else result.speedup,
        "rules": added,
        "in_float": result.in_float,
        "is_accurate": result.is_accurate,
    }
    return Result(data, result.summary, result.is_accurate is not False)


def bits(text: str) -> int | str:
    return text if text == "ternary" else int(text)


def _link(text: str) -> tuple[str, str]:
    source, equals, target = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected OUTPUT=INPUT, not {text!r}")
    return source, target


def _rule(text: str) -> tuple[str, Rule]:
    key, _, settings = text.rpartition("=")
    fields: dict[str, Any] = {}
    try:
        for setting in settings.split(","):
            name, *numbers = setting.split(":")
            if name == "input_range":
                fields[name] = tuple(map(float, numbers))
            else:
                fields.update({name: bits(*numbers)} if numbers else {"mode": name})
        return key, Rule(**fields)
    except (QonnxError, TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"expected KEY=MODE or KEY=FIELD:NUMBER,..., not {text!r} ({error})"
        ) from error


def _as_text(key: str, rule: Rule) -> str:
    """As --rule takes it."""
    fields = {name: value for name, value in vars(rule).items() if value is not None}
    settings = (value if name == "mode" else f"{name}:{value}" for name, value in fields.items())
    return f"{key}={','.join(settings)}"
