"""Files that are broken, or built to harm, get a quick refusal that names the cause."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from helpers import run_stock, with_constant
from qdq import Qdq, mobile_net, noise
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._cli.main import main

STORED = Path(__file__).parents[2] / "formats" / "v1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path / "model")
    for name in ("model.onnx", "reference.npz"):
        shutil.copy(STORED / name, name)


@pytest.fixture
def refusal(capsys):
    def run(line):
        assert main(line.split()) == 2
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run


def assert_refused(proto, message, refusal):
    Path("bad.onnx").write_bytes(proto if isinstance(proto, bytes) else proto.SerializeToString())
    with pytest.raises(QonnxError, match=message):
        Session("bad.onnx")
    for line in ("inspect bad.onnx", "verify bad.onnx reference.npz", "compile bad.onnx out.onnx"):
        assert message in refusal(line)
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize("kind", ["empty", "truncated", "foreign", "lfs"])
def test_no_model_at_all(kind, refusal):
    contents = {
        "empty": b"",
        "truncated": Path("model.onnx").read_bytes()[:-99],
        "foreign": Path("reference.npz").read_bytes(),
        "lfs": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    }
    assert_refused(contents[kind], "corrupt, incomplete or of another format", refusal)


def with_external_data(**entries):
    Path("m.data").unlink(missing_ok=True)
    onnx.save(mobile_net(), "m.onnx", save_as_external_data=True, location="m.data")
    proto = onnx.load("m.onnx", load_external_data=False)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            entry.value = entries.get(entry.key, entry.value)
    return proto


def test_external_data_that_is_missing_or_short(refusal):
    proto = with_external_data()
    assert_refused(with_external_data(length="8"), "too short", refusal)
    Path("m.data").write_bytes(b"abc")
    assert_refused(proto, "too short", refusal)
    Path("m.data").unlink()
    assert_refused(proto, "Keep that file beside the model", refusal)


@pytest.mark.parametrize("location", ["../secret", "sub/../../secret", "absolute", "link"])
def test_external_data_outside_the_folder(location, refusal, tmp_path):
    (tmp_path / "secret").write_bytes(bytes(10**5))
    Path("link").symlink_to(tmp_path / "secret")
    location = str(tmp_path / "secret") if location == "absolute" else location
    assert_refused(with_external_data(location=location), "outside its own folder", refusal)


def test_no_command_writes_over_the_models_data(refusal):
    with_external_data()
    np.save("x.npy", noise(1, 3, 8, 8))
    before = Path("m.data").read_bytes()
    for line in ("run m.onnx x.npy -o", "verify m.onnx x.npy --html", "compile m.onnx"):
        assert "one of the inputs" in refusal(f"{line} ../model/m.data")
    assert Path("m.data").read_bytes() == before


def test_a_download_cache_of_links_is_fine(tmp_path):
    with_external_data()
    (tmp_path / "blobs").mkdir()
    for name, blob in (("m.onnx", "1"), ("m.data", "2")):
        Path(name).rename(tmp_path / "blobs" / blob)
        Path(name).symlink_to(f"../blobs/{blob}")
    x = noise(1, 3, 8, 8)
    np.testing.assert_array_equal(Session("m.onnx").run(x)[0], run_stock(mobile_net(), x)[0])


def test_newer_formats(refusal):
    proto = onnx.load("model.onnx")
    (entry,) = proto.metadata_props
    entry.value = json.dumps(json.loads(entry.value) | {"version": 99})
    onnx.save(proto, "newer.onnx")
    assert "format version 99" in refusal("verify newer.onnx reference.npz")
    edit_reference(lambda header: header | {"version": 99})
    assert "format version 99" in refusal("verify model.onnx edited.npz")
    proto.ir_version = 99
    assert_refused(proto, "upgrade onnxruntime", refusal)


def test_nan_weights(refusal):
    g, weights = Qdq(), noise(4, 3, 1, 1)
    weights[2, 1] = np.nan
    assert_refused(g.model(g.op("Conv", g.input(1, 3, 2, 2), weights)), "holds NaN", refusal)


@pytest.mark.parametrize("factor", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize("rank", [0, 1], ids=["activation", "weight"])
def test_meaningless_scales(factor, rank, refusal):
    proto = mobile_net()
    name = next(t.name for t in proto.graph.initializer if (t.data_type, len(t.dims)) == (1, rank))
    assert_refused(with_constant(proto, name, lambda s: factor * s), f"The scale '{name}'", refusal)


def test_single_channels_of_a_weight_may_be_pruned_or_flipped():
    g, x = Qdq(), noise(2, 3)
    weight = g.op("DequantizeLinear", np.ones((3, 3), np.int8), np.float32([1, 0, -1]), axis=0)
    proto = g.model(g.op("Add", g.op("Unsqueeze", g.input(2, 3), np.int64([1])), weight))
    np.testing.assert_array_equal(Session(proto).run(x)[0], run_stock(proto, x)[0])


def with_functions(count, calls, last):
    """Each calls the next one `calls` times, and the last one calls `last`."""
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("f", 1)]

    def function(index):
        callee = f"f{index + 1}" if index + 1 < count else last
        domain = "" if callee == "Neg" else "f"
        nodes = [
            helper.make_node(callee, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)
        ]
        return helper.make_function("f", f"f{index}", ["v0"], [f"v{calls}"], nodes, opsets)

    x, y = (helper.make_tensor_value_info(name, 1, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("f0", ["x"], ["y"], domain="f")], "g", [x], [y])
    return helper.make_model(
        graph, opset_imports=opsets, functions=map(function, range(count)), ir_version=10
    )


@pytest.mark.parametrize("shape", [(1, 1, "f0"), (3, 1, "f1"), (2000, 1, "Neg"), (30, 2, "Neg")])
def test_functions_without_end(shape, refusal):
    assert_refused(with_functions(*shape), "calls itself, nests over 32 deep, or unfolds", refusal)


def test_functions_within_the_limits():
    assert Session(with_functions(32, 1, "Neg")).run(np.float32([2]))[0] == -2


def test_a_reference_that_unpacks_to_a_huge_size(refusal):
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("array0.npy", bytes(1000))
        # Refusal goes by the stated size, and unpacking never exceeds that.
        archive.filelist[0].file_size = 3 * 2**30
    assert "unpacks to 3.0 GiB" in refusal("verify model.onnx bomb.npz")
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(data := io.BytesIO(), header)
    Path("huge.npy").write_bytes(data.getvalue())
    assert "corrupt" in refusal("run model.onnx huge.npy -o y.npz")


def test_inputs_as_people_save_them(refusal):
    x = noise(2, 3, 6, 6)
    (expected,) = Session("model.onnx").run(x)
    for same in (
        x.astype(">f4"),
        np.asfortranarray(x),
        np.asfortranarray(x.astype(">f4")),
    ):
        np.save("x.npy", same)
        assert main(["run", "model.onnx", "x.npy", "-o", "y.npz"]) == 0
        np.testing.assert_array_equal(np.load("y.npz")["output"], expected)
    for other, message in ((x.astype("f2"), "got float16"), (x[0], "Add the batch axis")):
        np.save("x.npy", other)
        assert message in refusal("run model.onnx x.npy -o y.npz")


def edit_reference(change):
    with np.load("reference.npz") as archive:
        arrays = dict(archive)
    header = change(json.loads(arrays["qonnx_reference"].tobytes()))
    arrays["qonnx_reference"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez("edited.npz", **arrays)


ODD = [
    None,
    -1,
    0,
    2**70,
    1e308,
    float("nan"),
    "",
    "array0",
    "array3",
    True,
    [],
    [[1], 2],
    [0.5] * 7,
    {},
]


def spoiled(tree, random):
    """With one part, at any depth, replaced or dropped."""
    if not tree or not isinstance(tree, dict | list) or random.random() < 0.08:
        return ODD[random.integers(len(ODD))]
    key = list(tree if isinstance(tree, dict) else range(len(tree)))[random.integers(len(tree))]
    tree[key] = spoiled(tree[key], random)
    if random.random() < 0.04:
        del tree[key]
    return tree


# These seeds give a dangling value, a name that is no text, and a negative share.
@pytest.mark.parametrize("seed", [0, 4, 23])
@pytest.mark.parametrize("part", ["metadata", "reference", "bytes"])
def test_fuzzed_files_never_crash_a_command(part, seed):
    random, codes = np.random.default_rng(seed), set()
    for _ in range(12):
        proto = onnx.load("model.onnx")
        if part == "metadata":
            (entry,) = proto.metadata_props
            entry.value = json.dumps(spoiled(json.loads(entry.value), random))
        edit_reference(lambda header: spoiled(header, random) if part == "reference" else header)
        data = bytearray(proto.SerializeToString())
        if part == "bytes":
            data[random.integers(proto.graph.ByteSize())] = random.integers(256)
        Path("fuzzed.onnx").write_bytes(data)
        codes.add(main(["verify", "fuzzed.onnx", "edited.npz", "--html", "page.html"]))
        if part == "bytes":
            codes |= {
                main(["inspect", "fuzzed.onnx", "--target", "tensorrt"]),
                main(["compile", "fuzzed.onnx", "out.onnx"]),
            }
    assert codes - {0}
