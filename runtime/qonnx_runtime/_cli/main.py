"""The `qonnx` command. It exits with 0 if all is well, 1 if a check fails, and 2 on any error."""

import argparse
import io
import json
import math
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import onnxruntime as ort

from qonnx_core.errors import QonnxError, brief
from qonnx_core.targets.registry import DEFAULT, TARGETS
from qonnx_core.text import printable, wrapped
from qonnx_runtime._cli import commands, quantize

_INPUTS = "an .npy file, or an .npz with an array for each input"
_SHAPE = "for the noise, an axis as batch=8, or an input as x=1x3x64x64; may be repeated"
_BITS = "also fuse attention, normalization and GELU, as Session(same_bits=False) does"
_FATAL_ONLY = 4
# What a shell reports for a command that Ctrl-C ended.
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, warning: str) -> NoReturn:
        raise QonnxError(f"{warning}. See {self.prog} --help.")


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("expected a time above 0")
    return seconds


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", sizes):
        raise argparse.ArgumentTypeError("expected AXIS=SIZE or INPUT=SHAPE, such as x=1x3x64x64")
    return name, tuple(map(int, re.split("[x,]", sizes)))


def _parser() -> _Parser:
    parser = _Parser(prog="qonnx", description="Quantize, check, run and measure ONNX files.")
    choices = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> _Parser:
        own = choices.add_parser(name, help=purpose, description=purpose)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        if name == "compare":
            own.add_argument("float_model", type=Path, help="the float ONNX file")
        own.add_argument("model", type=Path, help="the ONNX file")
        if name in ("verify", "run", "bench"):
            own.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
        if name in ("verify", "run", "bench", "compile"):
            own.add_argument("--no-same-bits", dest="same_bits", action="store_false", help=_BITS)
        if name in ("inspect", "bench", "compare", "compile"):
            data = own.add_mutually_exclusive_group()
            data.add_argument("--inputs", type=Path, help=f"{_INPUTS}; by default noise")
            data.add_argument("--shape", type=_shape, action="append", default=[], help=_SHAPE)
        return own

    quantize.add_options(command("quantize", "quantize a float file, from calibration data"))
    verify = command("verify", "check a file layer by layer, on this machine")
    verify.add_argument("reference", type=Path, help=f"a reference from export, or {_INPUTS}")
    verify.add_argument("--html", type=Path, help="also write the report as a page")
    run = command("run", "run a file, and save its outputs")
    run.add_argument("inputs", type=Path, help=_INPUTS)
    run.add_argument("-o", "--output", type=Path, required=True, help="the .npz file to write")
    run.add_argument("--threads", type=int, help="by default onnxruntime chooses")
    inspect = command("inspect", "say which layers run in integers, and what each costs")
    inspect.add_argument("--target", choices=TARGETS, default=DEFAULT.name, help="check it there")
    inspect.add_argument("--float", type=Path, dest="float_model", help="give the SQNR against it")
    inspect.add_argument("--html", type=Path, help="also write the layers' costs as a page")
    bench = command("bench", "time stock onnxruntime beside Session")
    bench.add_argument("--threads", type=int, default=1, help="by default 1")
    bench.add_argument("--seconds", type=_seconds, default=3.0, help="by default 3")
    bench.add_argument(
        "--float", type=Path, dest="float_model", help="also time this file, in stock onnxruntime"
    )
    bench.add_argument("--layers", action="store_true", help="also give the time of each node")
    command("compare", "give each layer's SQNR against a float file")
    compiled = command("compile", "save the graph that Session runs, for programs without Python")
    compiled.add_argument("output", type=Path, help="the ONNX file to write")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit its encoding.
    try:
        args = _parser().parse_args(arguments)
        # It would print each error that it also raises.
        ort.set_default_logger_severity(_FATAL_ONLY)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            result = getattr(quantize if args.command == "quantize" else commands, args.command)(
                args
            )
        for message in dict.fromkeys(str(each.message) for each in caught):
            _say(f"warning: {message}")
        text = wrapped(printable(result.text, keep_lines=True))
        print(json.dumps(result.data) if args.json else text, flush=True)
    except KeyboardInterrupt:
        _say("Interrupted.")
        return _INTERRUPTED
    except QonnxError as error:
        _say(str(error))
    except (OSError, MemoryError) as error:
        _say(f"The command could not finish ({brief(error)}). Check the free space and memory.")
    except Exception as error:
        # Python's own exit status would be that of a failed check.
        _say(f"The command could not finish ({brief(error)}). Please report this fault of ours.")
    else:
        return 0 if result.ok else 1
    return 2


def _say(message: str) -> None:
    print(f"qonnx: {printable(' '.join(message.split()))}", file=sys.stderr)
