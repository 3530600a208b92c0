import hashlib
import os
import zlib
from collections import defaultdict

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Which kernels a test finds must not depend on a clock.
os.environ["QONNX_RACE"] = "0"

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
    parser.addoption("--slow-cases", type=int, help="the same, for the tests marked slow")
    parser.addoption("--sample-seed", default="0", help="other cases, and other drawn models")


def pytest_generate_tests(metafunc):
    """A test that takes `drawn_seed` runs on 16 seeds, or on as many as DRAWN_MODELS says."""
    if "drawn_seed" in metafunc.fixturenames:
        sample = metafunc.config.getoption("sample_seed")
        first = int(sample) if sample.isdecimal() else zlib.crc32(sample.encode())
        count = int(os.environ.get("DRAWN_MODELS", 16))
        metafunc.parametrize("drawn_seed", range(first, first + count))


def pytest_terminal_summary(terminalreporter, config):
    if (sample := config.getoption("sample_seed")) != "0":
        terminalreporter.write_line(f"To repeat this sample, pass --sample-seed={sample}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def rank(item):
        return hashlib.sha256(f"{config.getoption('sample_seed')} {item.nodeid}".encode()).digest()

    by_test = defaultdict(list)
    for item in items:
        most = config.getoption("slow_cases" if item.get_closest_marker("slow") else "cases")
        is_sampled = item.nodeid.startswith(SAMPLED) and not item.get_closest_marker("every_case")
        if is_sampled and most is not None:
            by_test[item.path, item.originalname, most].append(item)
    left_out = {
        item for (*_, most), cases in by_test.items() for item in sorted(cases, key=rank)[most:]
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
