// Loads the kernel library through its C ABI, and runs nodes from stdin without onnxruntime.
//
//   qonnx_host LIBRARY cpu | emulated | gpu | gpu-unfilled | gpu-timed
//
// Memory starts with a pattern, which shows an output that was never written. `gpu-unfilled` leaves
// it out, since compute-sanitizer's initcheck would take it for data.
//
// A node is lines of `float NAME BITS`, `ints NAME COUNT VALUES` and `input TYPE RANK SHAPE OFFSET`
// with the bytes after it, and then `run OP OFFSET`. The answer is `error TEXT`, `time MILLISECONDS
// COPY_MILLISECONDS`, or
// `output TYPE RANK SHAPE` with the bytes after it.
#include <dlfcn.h>

#include <iostream>

#include "tests/host/api.h"

namespace {

using namespace qonnx::abi;

const Api kApi;

template <typename T>
T Read() {
  T value{};
  std::cin >> value;
  return value;
}

std::vector<int64_t> ReadInts() {
  std::vector<int64_t> values(Read<size_t>());
  for (int64_t& value : values) std::cin >> value;
  return values;
}

Value ReadInput() {
  host::Memory memory;
  Value value{static_cast<ElementType>(Read<int>()), ReadInts(), nullptr};
  value.Allocate(memory, Read<size_t>());
  std::cin.ignore().read(value.data, value.Bytes());
  return value;
}

void Check(Status* status) {
  if (const std::unique_ptr<Status> owned{status}) throw std::invalid_argument(owned->message);
}

const CustomOp& Find(const Domain& domain, const std::string& name, const std::string& provider,
                     const KernelInfo& node) {
  for (const CustomOp* op : domain.ops) {
    const size_t count = op->GetInputTypeCount(op), given = node.inputs.size();
    const bool repeats = given > count && op->GetInputCharacteristic(op, count - 1) == kVariadic;
    bool fits = op->GetName(op) == name && op->GetExecutionProviderType(op) == provider &&
                (given == count || repeats ||
                 (given < count && op->GetInputCharacteristic(op, given) == kOptional));
    for (size_t i = 0; fits && i < node.inputs.size(); ++i)
      fits = op->GetInputType(op, std::min(i, count - 1)) == node.inputs[i].type;
    if (fits) return *op;
  }
  throw std::invalid_argument("no such op: " + name);
}

void Run(const CustomOp& op, KernelContext context, bool is_timed) {
  void* created;
  Check(op.CreateKernelV2(&op, &kApi, context.node, &created));
  const std::unique_ptr<void, void (*)(void*)> kernel(created, op.KernelDestroy);
  // The node leaves out what it may, and the first output is the answer.
  for (size_t i = 0; i < op.GetOutputTypeCount(&op); ++i) {
    if (i > 0 && op.GetOutputCharacteristic(&op, i) != kRequired) break;
    context.outputs.push_back({op.GetOutputType(&op, i), {}, nullptr});
  }
  const Value& y = context.outputs[0];
  const auto compute = [&] { Check(op.KernelComputeV2(kernel.get(), &context)); };
  compute();
  if (is_timed) {
    size_t moved = y.Bytes();
    for (const Value& input : context.node->inputs) moved += input.Bytes();
    const host::Times times = context.memory->TimeBesideCopy(compute, moved);
    std::cout << "time " << times.work << ' ' << times.copy << '\n';
    return;
  }
  std::string bytes(y.Bytes(), 0);
  context.memory->Copy(bytes.data(), y.data, bytes.size());
  std::cout << "output " << y.type << ' ' << y.shape.size();
  for (const int64_t extent : y.shape) std::cout << ' ' << extent;
  std::cout << '\n' << bytes;
}

const Domain& Load(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  using Register = Status*(SessionOptions*, const ApiBase*);
  const ApiBase base{[](uint32_t) { return &kApi; }, [] { return "test host"; }};
  SessionOptions options;
  Check(reinterpret_cast<Register*>(dlsym(library, "RegisterCustomOps"))(&options, &base));
  return *options.domain;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) throw std::runtime_error("usage: qonnx_host LIBRARY MODE");
  std::ios::sync_with_stdio(false);
  const Domain& domain = Load(arguments[1]);
  const std::string mode = arguments[2];
  const char* provider = mode == "cpu" ? "CPUExecutionProvider" : "CUDAExecutionProvider";
  auto memory = std::make_unique<host::Memory>();
#ifdef QONNX_HOST_GPU
  if (mode.rfind("gpu", 0) == 0) memory = host::GpuMemory(mode != "gpu-unfilled");
#endif
  KernelInfo node;
  for (std::string word; std::cin >> word;) {
    if (word == "input") {
      node.inputs.push_back(ReadInput());
      continue;
    }
    const auto name = Read<std::string>();
    if (word == "ints") {
      node.ints[name] = ReadInts();
    } else if (word == "float") {
      const auto bits = Read<uint32_t>();
      std::memcpy(&node.floats[name], &bits, sizeof bits);
    } else {
      const KernelContext context{&node, memory.get(), Read<size_t>(), {}};
      try {
        const CustomOp& op = Find(domain, name, provider, node);
        for (size_t i = 0; i < node.inputs.size(); ++i) {
          if (op.GetInputMemoryType(&op, i) != kHostInput) node.inputs[i].MoveTo(*memory);
        }
        Run(op, context, mode == "gpu-timed");
      } catch (const std::invalid_argument& error) {
        std::cout << "error " << error.what() << '\n';
      }
      node = {};
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
