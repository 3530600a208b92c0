"""TensorRT's own parser and builder, which need no GPU. They come from TensorRT-RTX."""

import functools
import importlib.util

import pytest


@functools.cache
def _library():
    if not importlib.util.find_spec("tensorrt_rtx_bindings"):
        pytest.skip("runs in .ci/check-cuda")
    import tensorrt_rtx_bindings as trt

    class Errors(trt.ILogger):
        def __init__(self):
            trt.ILogger.__init__(self)
            self.lines = []

        def log(self, severity, text):
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.lines.append(text)

    logger = Errors()
    return trt, logger, trt.Builder(logger)


def new_parser():
    trt, logger, builder = _library()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    return trt.OnnxParser(network, logger), network


def refusal(proto, *shapes):
    """Why TensorRT builds no engine for sm_86, or "". `shapes` are for inputs of dynamic size."""
    (trt, logger, builder), (parser, network) = _library(), new_parser()
    logger.lines.clear()
    if not parser.parse(proto.SerializeToString()):
        return f"parser: {parser.get_error(0).desc()}"
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    if shapes:
        profile = builder.create_optimization_profile()
        for index, shape in enumerate(shapes):
            profile.set_shape(network.get_input(index).name, shape, shape, shape)
        config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        return f"builder: {logger.lines[-1:]}"
    return ""
