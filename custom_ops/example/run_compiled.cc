// Runs a file from `qonnx compile` with onnxruntime's C++ API and our library alone.
//
//   run_compiled LIBRARY MODEL SIZE... < input.f32 > output.f32
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <string>
#include <vector>

int main(int count, char** arguments) try {
  if (count < 4) throw std::invalid_argument("usage: run_compiled LIBRARY MODEL SIZE...");
  Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);
  Ort::Session session(environment, arguments[2], options);

  std::vector<int64_t> shape;
  for (int i = 3; i < count; ++i) shape.push_back(std::stoll(arguments[i]));
  Ort::AllocatorWithDefaultOptions allocator;
  Ort::Value x = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  const auto bytes = [](const Ort::Value& tensor) {
    return tensor.GetTensorTypeAndShapeInfo().GetElementCount() * sizeof(float);
  };
  if (!std::cin.read(x.GetTensorMutableData<char>(), bytes(x))) {
    throw std::invalid_argument("the input is too short");
  }

  const auto input = session.GetInputNameAllocated(0, allocator);
  const auto output = session.GetOutputNameAllocated(0, allocator);
  const char *input_name = input.get(), *output_name = output.get();
  const auto results = session.Run({}, &input_name, &x, 1, &output_name, 1);
  std::cout.write(results[0].GetTensorData<char>(), bytes(results[0]));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
