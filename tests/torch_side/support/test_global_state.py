"""No call leaves anything behind in the process, and calls from several threads do not meet."""

import contextlib
import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from helpers import Lambda, calibrated, export, images
from qonnx_runtime import QonnxError
from qonnx_torch import as_deployed, validate_parity
from qonnx_torch._support.exclusive import one_thread_at_a_time


def global_state():
    backends = torch.backends
    return {
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        "tracing": (torch.compiler.is_exporting(), torch.compiler.is_compiling()),
        "patches": (nn.Module.__call__, nn.Module.__getattr__, torch.Tensor.__getitem__),
        "attention": backends.mha.get_fastpath_enabled(),
        "onednn": (backends.mkldnn.enabled, backends.mkldnn.deterministic),
        "precision": (backends.mkldnn.fp32_precision, torch.get_float32_matmul_precision()),
        "engine": (backends.quantized.engine, backends.cudnn.enabled),
        "defaults": (torch.get_default_dtype(), torch.get_num_threads(), np.geterr()),
        "hooks": len(nn.modules.module._global_forward_hooks),
        "logs": [logging.getLogger(name).level for name in ("", "torch", "torch.onnx")],
        "python": (sys.getrecursionlimit(), gc.isenabled(), list(warnings.filters)),
    }


def net(channels=4):
    return nn.Sequential(nn.Conv2d(3, channels, 3), nn.ReLU(), nn.Conv2d(channels, 2, 1))


@pytest.mark.slow
def test_global_state_is_as_it_was():
    model, x = net(), images()
    branching = Lambda(lambda _, x: x if x.sum() > 0 else -x)
    export(calibrated(model, x), x)  # for whatever the first imports do
    before = global_state()
    qmodel = calibrated(model, x)
    validate_parity(qmodel, export(qmodel, x).model, (x,))
    as_deployed(qmodel, (x,))
    with pytest.raises(QonnxError):
        export(branching, x)
    assert global_state() == before


@pytest.mark.slow
def test_threads_get_the_files_that_they_get_alone():
    models, x = [net(4), net(6)], images()

    def work(model):
        proto = export(qmodel := calibrated(model, x), x).model
        validate_parity(qmodel, proto, batches=[x, x]).assert_ok()
        return proto

    alone, before = list(map(work, models)), global_state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, models)) == alone
    assert global_state() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    inside, finish = threading.Event(), threading.Event()

    def hold():
        with one_thread_at_a_time():
            inside.set()
            finish.wait()

    threading.Thread(target=hold).start()
    inside.wait()
    if (child := os.fork()) == 0:
        signal.alarm(20)
        with one_thread_at_a_time():
            os._exit(0)
    finish.set()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("call", ["check", "refused export"])
def test_no_copy_of_a_weight_stays(call):
    def copies():
        gc.collect()
        with warnings.catch_warnings(action="ignore"):
            tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)]
        return len({t.data_ptr() for t in tensors if t.numel() == 123 * 77})

    model = calibrated(nn.Linear(123, 77), x := torch.randn(4, 123))
    proto = export(model, x).model
    before = copies()
    if call == "check":
        validate_parity(model, proto, (x,))
    else:
        with contextlib.suppress(QonnxError):
            export(Lambda(lambda m, x: m.layer(x) + 0 * torch.rand_like(x[:, :1]), layer=model), x)
    assert copies() == before
