"""Run the real onnxruntime-gpu without a GPU: on a mock of cudart, with our emulated kernels.

`python mock_gpu.py FOLDER PROVIDER_LIBRARY` fills a folder with all that test_mock_gpu.py needs.
"""

import ctypes
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from kernel_host import SOURCE, portable_sources

NETWORKS = ("resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k")
_COMPILE = ["c++", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", f"-I{SOURCE}"]


def build(folder, provider_library):
    """Our library, and each NVIDIA library that the provider links to.

    A function that mock_cudart.cc lacks does nothing, and succeeds.
    """
    emulation = SOURCE / "tests/emulation"
    sources = [*portable_sources(), emulation / "block.cc", emulation / "grid.cc"]
    subprocess.run([*_COMPILE, "-O2", *sources, "-o", folder / "libqonnx_kernels.so"], check=True)

    wanted = defaultdict(list)
    symbols = subprocess.check_output(["nm", "-Du", provider_library], text=True)
    for name, library in re.findall(r" U (_*cu\w+)(?:@(\S+))?", symbols):
        wanted[library or "libcuda.so.1"].append(name)
    linked = subprocess.check_output(["readelf", "-d", provider_library], text=True)
    dry_run = subprocess.run(
        [shutil.which("nvcc"), "--dryrun", "-c", "x.cu"], capture_output=True, text=True
    )
    headers = re.search(r'INCLUDES="(-I[^"]+)"', dry_run.stderr)[1]
    for library in re.findall(r"\[(libcu\S+)\]", linked):
        stubs, versions = folder / "stubs.cc", folder / "versions"
        stub = 'extern "C" __attribute__((weak)) int {}() {{ return 0; }}\n'
        stubs.write_text("".join(map(stub.format, wanted[library])))
        versions.write_text(f"{library} {{ global: *; }};")
        mock = [emulation / "mock_cudart.cc", headers] * library.startswith("libcudart")
        link = f"-Wl,-soname,{library},--version-script,{versions}"
        subprocess.run([*_COMPILE, *mock, stubs, link, "-o", folder / library], check=True)


def export_pretrained(folder):
    """With the default options."""
    import timm
    import transformers

    from qonnx_models.photos import crops
    from qonnx_torch import export_quantized, quantize

    batches = crops(32, 0).split(8)
    for name in NETWORKS:
        try:
            model = timm.create_model(name, pretrained=True).eval()
        except OSError as error:
            print(f"No {name}, so its test is skipped: {error}")
            continue
        export_quantized(quantize(model, batches), batches[:1], folder / f"{name}.onnx")

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = (SOURCE.parent / "docs/quantize.md").read_text().split("\n\n")
    options = {"padding": True, "truncation": True, "max_length": 32, "return_tensors": "pt"}
    batches = [dict(tokenizer(texts[i : i + 4], **options)) for i in range(0, 24, 4)]
    model = quantize(transformers.AutoModel.from_pretrained(name).eval(), batches)
    export_quantized(model, (), folder / "minilm.onnx", kwargs=batches[0])


class MockGpu:
    """Loads what `build` made. The provider then finds those in the place of NVIDIA's libraries."""

    def __init__(self, folder):
        self.kernels = Path(folder, "libqonnx_kernels.so")
        for path in Path(folder).glob("libcu*"):
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
            if path.name.startswith("libcudart"):
                self.cudart = library

    def take(self, counter):
        """How often that has happened since the last call."""
        variable = ctypes.c_int.in_dll(self.cudart, f"mock_{counter}")
        count, variable.value = variable.value, 0
        return count

    def current_device(self):
        self.cudart.cudaGetDevice(ctypes.byref(device := ctypes.c_int()))
        return device.value


if __name__ == "__main__":
    build(Path(sys.argv[1]), sys.argv[2])
    export_pretrained(Path(sys.argv[1]))
