import hashlib
import os
from collections import defaultdict

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


# Nearly every case in these folders exports a model, which takes a second.
SAMPLED = "tests/torch_side", "tests/core", "tests/models"


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run at most this many cases of a test that exports")
    parser.addoption("--sample-seed", default="0", help="another sample for --cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("cases")) is None:
        return

    def rank(item):
        return hashlib.sha256(f"{config.getoption('sample_seed')} {item.nodeid}".encode()).digest()

    by_test = defaultdict(list)
    for item in items:
        if item.nodeid.startswith(SAMPLED):
            by_test[item.path, item.originalname].append(item)
    left_out = {item for cases in by_test.values() for item in sorted(cases, key=rank)[most:]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
