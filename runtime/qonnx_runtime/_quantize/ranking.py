"""Find how much noise each scope adds at a file's outputs.

onnxruntime has no backward pass, so each scope or group of scopes takes a run. All runs share one
session, on a few samples: the float graph gets inputs for the layers' weights and for errors to
add to its tensors.
"""

import dataclasses
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from qonnx_core.calibration.sqnr import squared_error
from qonnx_core.graph.edits import Builder, first_input
from qonnx_core.placement.grids import rounded
from qonnx_core.placement.plan import PlannedLayer, Quantizer
from qonnx_core.placement.planner import Placement
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._quantize.insertion import insert_after, rounded_input, weight_quantizer
from qonnx_runtime._quantize.reading import FloatGraph
from qonnx_runtime._quantize.sites import LayerSite
from qonnx_runtime._quantize.spectra import as_heard
from qonnx_runtime._stock import open_session, run_by_name


class Ranking:
    """One serves all attempts at a model. A scope is measured again only once it has changed."""

    def __init__(self) -> None:
        self._known: dict[Hashable, float] = {}

    def noise_by_scope(
        self, source: FloatGraph, placement: Placement, batch: Feeds, least_share: float
    ) -> dict[str, float]:
        graph, sources = _OpenGraph(source, placement), placement.plan.noise_sources()
        tensors, exact = graph.tensors(batch), graph.outputs(batch)
        states = {
            scope: (scope, placement.options.rules.get(scope), frozenset(x.name for x in own))
            for scope, own in sources.items()
        }

        def noise_of(scopes: list[str]) -> float:
            quantizers = set[Quantizer]().union(*(sources[scope] for scope in scopes))
            changes = {k: v for x in quantizers for k, v in graph.changes(x, tensors).items()}
            return squared_error(graph.outputs(batch | changes), exact)

        found = {s: self._known[state] for s, state in states.items() if state in self._known}
        rest = [scope for scope in sources if scope not in found]
        noise = noise_of(rest) if rest else 0
        # A group with less than an average scope's noise has none that stands out.
        quiet = max(least_share, 1 / len(sources)) * (noise + sum(found.values()))

        def share_out(scopes: list[str], noise: float) -> None:
            """A quiet half is left whole."""
            if len(scopes) == 1:
                self._known[states[scopes[0]]] = noise
            if len(scopes) <= 1 or not noise > quiet:
                return found.update(dict.fromkeys(scopes, noise / max(len(scopes), 1)))
            first, second = scopes[: len(scopes) // 2], scopes[len(scopes) // 2 :]
            share_out(first, own := noise_of(first))
            # Noises add up, but a loud one hides the other's in its own chance.
            share_out(second, noise - own if own < noise / 2 else noise_of(second))

        share_out(rest, noise)
        return found


class _OpenGraph:
    def __init__(self, source: FloatGraph, placement: Placement) -> None:
        self._source, self._placement = source, placement
        self._keys = {
            quantizer: str(key)
            for found in (placement.outputs, placement.layers)
            for key, quantizer in found.items()
        }
        model = source.model.clone()
        self._graph = graph = model.graph
        values = ir.convenience.create_value_mapping(graph)
        nodes = {node.name: node for node in graph.all_nodes()}
        tapped = {key: values[key] for key in map(str, placement.outputs)}
        for key in map(str, placement.layers):
            site = source.sites[key]
            node = nodes[site.node.name]
            weight = self._open(f"{key}/weight", np.moveaxis(site.weight, 0, site.axis))
            node.replace_input_with(site.place, weight)
            if site.operator in ("Conv", "Gemm", "MatMul") and node.graph is graph:
                tapped[f"{key}/input"] = x = first_input(node)
                operands = [x, self._error(f"{key}/input")]
                node.replace_input_with(0, Builder(node, key).node("input", "Add", operands))
                self._open_result(values[key], f"{key}/bias")
        for key in map(str, placement.outputs):
            self._open_result(values[key], key)
        floats = [
            value for value in graph.outputs if value.dtype and value.dtype.is_floating_point()
        ]
        # For a model that gives only labels, the scores before them.
        keys = [str(key).partition("#")[0] for key in placement.layers]
        judged = (
            floats or [values[key] for key in keys if key in values][-1:] or list(graph.outputs)
        )
        self._judged = [str(value.name) for value in judged]
        self._tapped = {role: str(value.name) for role, value in tapped.items()}
        graph.outputs.extend(
            value for value in {*judged, *tapped.values()} if not value.is_graph_output()
        )
        self._session = open_session(model, log_severity_level=3)

    def tensors(self, feeds: Feeds) -> Feeds:
        found = run_by_name(self._session, feeds)
        return {
            role: np.nan_to_num(found[name], posinf=0, neginf=0)
            for role, name in self._tapped.items()
        }

    def outputs(self, feeds: Feeds) -> Feeds:
        results = dict(zip(self._judged, self._session.run(self._judged, feeds), strict=True))
        return as_heard(results) if self._source.is_voice else results

    def changes(self, quantizer: Quantizer, tensors: Feeds) -> Feeds:
        """The inputs that put it to work. A layer brings along an input that it has to itself."""
        if (key := self._keys.get(quantizer)) is None:
            return {}
        if isinstance(quantizer, PlannedLayer):
            return self._layer_changes(key, self._source.sites[key], quantizer, tensors)
        x, factors = tensors[key], 1 if quantizer.factors is None else quantizer.factors
        levels = rounded(quantizer.grid(quantizer.bounds, quantizer.max_code), x * factors)
        errors = levels / factors - x
        if quantizer.factors is not None and self._placement.options.bias_correction:
            felt = quantizer.felt_errors(x, levels / factors)
            errors -= felt.mean((0, *range(2, x.ndim)), keepdims=True)
        return {f"{key}/error": errors}

    def _layer_changes(
        self, key: str, site: LayerSite, layer: PlannedLayer, tensors: Feeds
    ) -> Feeds:
        # Weights that were rounded in sequence make up for errors that are not made here.
        if layer.is_rounded_in_sequence:
            layer = dataclasses.replace(layer, fitted=None)
        weight = np.moveaxis(weight_quantizer(key, site, layer).values, site.axis, 0)
        if layer.smoothing is not None:
            weight = site.divided(weight, 1 / layer.smoothing)
        changes = {f"{key}/weight": np.ascontiguousarray(np.moveaxis(weight, 0, site.axis))}
        if (x := tensors.get(f"{key}/input")) is not None and x.size:
            factors = 1 if layer.smoothing is None else site.along_channels(layer.smoothing)
            levels = rounded_input(layer, self._placement.inputs.get(key), x * factors)
            changes[f"{key}/input/error"] = levels / factors - x
            if layer.bias is not None:
                # So does its own bias, which gives way to the weight's mean error.
                lack = site.given(x, site.weight - weight)
                means = lack.matrix @ lack.mean_row().swapaxes(1, 2)
                changes[f"{key}/bias/error"] = site.along_channels(means.ravel())
        return {name: array.astype(np.float32) for name, array in changes.items()}

    def _open(self, name: str, default: np.ndarray) -> ir.Value:
        """A constant that a run may override."""
        value = ir.val(name, ir.DataType.FLOAT, const_value=ir.tensor(default))
        self._graph.register_initializer(value)
        self._graph.inputs.append(value)
        return value

    def _error(self, name: str) -> ir.Value:
        return self._open(f"{name}/error", np.zeros((), np.float32))

    def _open_result(self, value: ir.Value, name: str) -> None:
        error = self._error(name)
        insert_after(value, name, lambda builder: builder.node("Add", "Add", [value, error]))
