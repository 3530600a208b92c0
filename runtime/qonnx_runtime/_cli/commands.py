"""Each subcommand gives its result as data and as text, and whether its check passed."""

import io
import zipfile
from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from qonnx_core.errors import QonnxError
from qonnx_core.formats import reference_file
from qonnx_core.formats.inputs import files_read
from qonnx_core.formats.loading import load_model, require_source
from qonnx_core.formats.saving import check_outputs, save
from qonnx_core.formats.soundness import check_numbers
from qonnx_core.graph.functions import inline_functions
from qonnx_core.graph.interface import describe_inputs
from qonnx_core.graph.randomness import seed_random_nodes
from qonnx_core.targets.qonnx_reading import as_standard
from qonnx_core.targets.registry import target_named
from qonnx_core.targets.target import Target
from qonnx_core.text import as_table, percent
from qonnx_core.timing import Run, median_times
from qonnx_runtime._backends.cpu.compiling import compile_model
from qonnx_runtime._backends.cuda.provider import cuda_providers, gpu_of
from qonnx_runtime._backends.library import library_path, options_with_kernels
from qonnx_runtime._cli import costs, gpu_layers
from qonnx_runtime._cli.arrays import PROBE_SIZE, inputs_from, read_arrays
from qonnx_runtime._cli.comparison import compare_models
from qonnx_runtime._cli.inspection import inspect_model
from qonnx_runtime._cli.profiling import node_times
from qonnx_runtime._parity.engine import judge
from qonnx_runtime._parity.runners import Runners
from qonnx_runtime._parity.self_check import judge_against_itself
from qonnx_runtime._session.arrays import as_inputs
from qonnx_runtime._session.inputs import bind
from qonnx_runtime._session.session import Session
from qonnx_runtime._stock import CPU, Providers, open_session, run_by_name

_REAL_DATA = "Real data, with --inputs, tells more."


class Result(NamedTuple):
    data: dict[str, Any]
    text: str
    ok: bool = True


def verify(args: Namespace) -> Result:
    read = files_read(args.model, args.reference)
    check_outputs([args.html] if args.html else [], read)
    model, arrays = require_source(load_model(args.model)), read_arrays(args.reference)
    # A file that has meaningless numbers, or does not load, is bad input.
    inline_functions(flat := load_model(standard := as_standard(model)))
    check_numbers(flat)
    open_session(standard)
    runners = Runners(args.device, same_bits=args.same_bits)
    if reference_file.HEADER in arrays:
        report = judge(model, reference_file.from_arrays(arrays, args.reference), runners)
    else:
        report = judge_against_itself(model, as_inputs(describe_inputs(standard), arrays), runners)
    if args.html is not None:
        replace(report, _files=read).save_html(args.html)
    return Result(report.to_dict(), str(report), report.ok)


def run(args: Namespace) -> Result:
    check_outputs([args.output], read := files_read(args.model, args.inputs))
    session = Session(
        args.model, device=args.device, threads=args.threads, same_bits=args.same_bits
    )
    outputs = session.run(*inputs_from(session.inputs, args.inputs))
    if not all(isinstance(y, np.ndarray) and y.dtype != object for y in outputs):
        raise QonnxError("The model gives sequences or text, which no .npz holds. Use Session.")
    arrays = {info.name: y for info, y in zip(session.outputs, outputs, strict=True)}
    save({args.output: _as_npz(arrays)}, inputs=read)
    rows = [{"name": n, "dtype": str(y.dtype), "shape": list(y.shape)} for n, y in arrays.items()]
    listed = "; ".join("{name}: {dtype}{shape}".format(**row) for row in rows)
    return Result({"path": str(args.output), "outputs": rows}, f"Wrote {args.output} ({listed})")


def inspect(args: Namespace) -> Result:
    read = files_read(args.model, args.inputs) + files_read(args.float_model)
    check_outputs([args.html] if args.html else [], read)
    inputs = None
    if args.inputs or args.shape or args.float_model:
        declared = describe_inputs(load_model(args.float_model or args.model))
        inputs = inputs_from(declared, args.inputs, PROBE_SIZE, dict(args.shape))
    data = inspect_model(args.model, target := target_named(args.target), inputs)
    if inputs is not None and args.float_model:
        errors = {
            r["name"]: r["decibels"] for r in compare_models(args.float_model, args.model, inputs)
        }
        for row in data["layers"]:
            row["decibels"] = errors.get(row["name"])
        data["warnings"] += [f"The SQNR is on noise. {_REAL_DATA}"] * (args.inputs is None)
    if args.html:
        save({args.html: costs.as_page(args.model.name, data["layers"]).encode()}, inputs=read)
    return _inspection(data, target)


def _inspection(data: dict[str, Any], target: Target) -> Result:
    layers, broken = data["layers"], [(row["node"], row["reason"]) for row in data["violations"]]
    warnings = [f"warning: {text}" for text in data["warnings"]]
    cost_table = [costs.as_text(layers)] if layers else []
    violations = [as_table(("node", "why"), broken)] if broken else []
    if not target.is_checked_on_its_own_kernels:
        count = len(broken) or "No"
        verdict = f"{count} nodes break the known rules of {target.name}."
        faults = [f"{data['fault']}."] if data["fault"] else []
        lines = [verdict, *violations, data["on_target"], *faults, *cost_table, *warnings]
        return Result(data, "\n".join(lines), not broken and not faults)
    rows = [(row["name"], row["kernel"], row["reason"]) for row in layers]
    lines = [f"{sum(row['integer'] for row in layers)} of {len(layers)} layers run in integers."]
    lines += [as_table(("layer", "runs as", "why not in integers"), rows)] if rows else []
    lines += cost_table
    if missed := data["missed"]:
        rows = [(r["name"], percent(r["share"]) if r["share"] else "", r["reason"]) for r in missed]
        lines.append(f"Session leaves {len(missed)} quantized nodes to onnxruntime.")
        lines.append(as_table(("node", "share of the time", "why not on our kernels"), rows))
    if broken:
        lines += [f"{len(broken)} nodes break the rules of {target.name}.", *violations]
    return Result(data, "\n".join(lines + warnings), not broken)


def bench(args: Namespace) -> Result:
    model, gpu = as_standard(require_source(load_model(args.model))), gpu_of(args.device)
    seed_random_nodes(model)
    ours = Session(model, device=args.device, threads=args.threads, same_bits=args.same_bits)
    providers = [CPU] if gpu is None else cuda_providers(gpu, None)
    stock = open_session(model, providers=providers, intra_op_num_threads=args.threads)
    inputs = inputs_from(ours.inputs, args.inputs, shapes=dict(args.shape))
    feeds = {info.name: x for info, x in zip(ours.inputs, inputs, strict=True)}
    is_same = _same_bits(ours.run(feeds), stock.run(None, feeds))
    runs: dict[str, Run] = {
        "stock": partial(stock.run, None, feeds),
        "session": partial(ours.run, feeds),
    }
    if args.float_model is not None:
        runs["float"] = _float_run(args, feeds, providers)
    times = median_times(runs, args.seconds)
    data: dict[str, Any] = {
        **{f"{name}_ms": 1e3 * seconds for name, seconds in times.items()},
        "speedup": times["stock"] / times["session"],
        "same_bits": is_same,
        "device": args.device,
        "threads": args.threads,
        "kernels": len(ours.kernels),
        "instruction_set": ours.instruction_set if gpu is None else "cuda",
        "onnxruntime": ort.__version__,
    }
    text = (
        "onnxruntime {onnxruntime}: {stock_ms:.3f} ms\n"
        "Session: {session_ms:.3f} ms, {speedup:.2f}x, "
        "with {kernels} nodes on our kernels ({instruction_set}, threads: {threads})"
    ).format(**data)
    if "float" in times:
        data["speedup_over_float"] = times["float"] / times["session"]
        line = "Float file: {float_ms:.3f} ms; Session has {speedup_over_float:.2f}x its speed"
        text += f"\n{line.format(**data)}"
    if args.layers:
        data["layers"] = node_times(model, feeds, args.device, args.threads, args.same_bits)
        rows = [
            (
                r["name"],
                r["kernel"],
                "yes" * r["ours"],
                f"{r['ms']:.3f}",
                percent(r["share"]),
                r["reason"],
            )
            for r in data["layers"]
        ]
        heads = "node", "kernel", "ours", "ms", "share", "why not ours"
        text += f"\n{as_table(heads, rows)}"
    if gpu is not None:
        alone = gpu_layers.measure_layers(model.clone(), feeds, providers, gpu, args.seconds)
        data |= {"gpu": gpu_layers.gpu_name(gpu), "gpu_layers": alone}
        text = "\n".join([data["gpu"], text, *([gpu_layers.as_text(alone)] if alone else [])])
        if not all(row["same_bits"] for row in alone):
            verdict = "A layer does not have the CPU's bits. Please report this output."
            return Result(data, f"{text}\n{verdict}", ok=False)
    if is_same:
        return Result(data, text)
    excuse = ""
    if gpu is not None:
        excuse = ", as they can on CUDA, where Session keeps the CPU's rounding. See qonnx verify"
    elif not args.same_bits:
        excuse = ", as --no-same-bits allows. See qonnx verify --no-same-bits"
    elif ours._corrected:
        excuse = ", since onnxruntime saturates on this CPU"
    return Result(data, f"{text}\nThe two give different bits{excuse}.", bool(excuse))


def _float_run(args: Namespace, given: dict[str, np.ndarray], providers: Providers) -> Run:
    """The inputs go by name if both files have the same names, and otherwise by position."""
    model = load_model(args.float_model)
    declared = describe_inputs(model)
    is_alike = {info.name for info in declared} == given.keys()
    try:
        feeds = bind(declared, (), given) if is_alike else bind(declared, [*given.values()], {})
    except QonnxError as error:
        raise QonnxError(f"The float file takes other inputs. {error}") from error
    session = open_session(model, providers=providers, intra_op_num_threads=args.threads)
    run_by_name(session, feeds)
    return partial(session.run, None, feeds)


def compile(args: Namespace) -> Result:
    check_outputs([args.output], read := files_read(args.model, args.inputs))
    source = as_standard(load_model(args.model))
    compiled = checked = compile_model(load_model(source), args.same_bits)
    if seed_random_nodes(source):
        # The saved file draws fresh noise. For the check, both sides have to draw the same.
        checked = compile_model(load_model(source), args.same_bits)
    ours = Session(source, same_bits=args.same_bits)
    # onnxruntime optimizes the compiled graph once more when a program loads it.
    plain = open_session(checked.model, options_with_kernels())
    inputs = inputs_from(ours.inputs, args.inputs, PROBE_SIZE, dict(args.shape))
    feeds = {info.name: x for info, x in zip(ours.inputs, inputs, strict=True)}
    try:
        expected = ours.run(feeds)
    except QonnxError as error:
        raise QonnxError(f"Cannot check the result. Pass real --inputs. {error}") from error
    data = {"path": str(args.output), "kernels": compiled.kernels, "library": library_path()}
    if not _same_bits(expected, list(run_by_name(plain, feeds).values())):
        return Result(data, "The compiled graph gives other bits, so it was not saved.", ok=False)
    save({args.output: compiled.model}, inputs=read)
    count = len(compiled.kernels)
    text = f"Wrote {args.output}, with {count} nodes on our kernels. It needs {library_path()}"
    return Result(data, text)


def _same_bits(outputs: list[Any], others: list[Any]) -> bool:
    pairs = zip(outputs, others, strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def compare(args: Namespace) -> Result:
    declared = describe_inputs(load_model(args.float_model))
    inputs = inputs_from(declared, args.inputs, shapes=dict(args.shape))
    rows = compare_models(args.float_model, args.model, inputs)
    cells = [
        (str(r["name"]), "" if r["decibels"] is None else f"{r['decibels']:.1f}") for r in rows
    ]
    lines = [as_table(("layer", "SQNR, dB"), cells)]
    if args.inputs is None:
        lines.append(f"This is on noise. {_REAL_DATA}")
    return Result({"layers": rows}, "\n".join(lines))


def _as_npz(arrays: dict[str, np.ndarray]) -> bytes:
    """`numpy.savez` would take an output named "file" for its own argument."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
    return data.getvalue()
