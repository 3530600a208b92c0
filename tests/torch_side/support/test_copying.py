import logging
import math
import queue
import threading
from types import SimpleNamespace

import torch
from torch import nn

from helpers import Lambda, assert_mostly_same_codes, calibrated, export


def test_a_model_may_hold_what_cannot_be_copied(tmp_path):
    def forward(m, x):
        with m.tools["locks"][0]:
            m.log.debug("called")
            m.state.calls += 1
            return m.layer(x) * m.state.settings.pi

    with (tmp_path / "log").open("w") as file:
        model = Lambda(
            forward,
            layer=nn.Linear(8, 4),
            log=logging.LoggerAdapter(logging.getLogger("model")),
            handler=logging.StreamHandler(file),
            tools={"locks": [threading.RLock(), threading.Lock()], "queue": queue.Queue()},
            state=SimpleNamespace(settings=math, calls=0, numbers=(n for n in range(3))),
        )
        quantized = calibrated(model, torch.randn(16, 8))
        proto = export(quantized, torch.randn(2, 8)).model
    assert model.state.calls == 0
    assert quantized.state.settings is math
    assert_mostly_same_codes(proto, quantized, torch.randn(5, 8))
