// Scores jets one at a time with a tagger from `jetjax export RUN --out FILE.onnx`, and checks the
// scores against those in FILE.onnx.json. Every input and output is a float tensor.
//
//   conda create -p env -c conda-forge onnxruntime-cpp nlohmann_json
//   g++ -std=c++17 score.cpp -Ienv/include -Ienv/include/onnxruntime/core/session
//       -Lenv/lib -Wl,-rpath,env/lib -lonnxruntime -o score
//   ./score FILE.onnx

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

// One input of one jet, in row-major order. For example, "p4" has the shape {1, constituents, 4}
// and holds px, py, pz and E in GeV, and "sv.dxy" has the shape {1, vertices}.
struct Tensor {
  std::vector<int64_t> shape{1};
  std::vector<float> values;
};

// Returns the first output: one number for two classes or a regression, and else one per class.
std::vector<float> score_jet(Ort::Session& session, std::map<std::string, Tensor> inputs) {
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  std::vector<const char*> input_names;
  std::vector<Ort::Value> tensors;
  for (auto& [name, input] : inputs) {
    input_names.push_back(name.c_str());
    tensors.push_back(Ort::Value::CreateTensor(memory, input.values.data(), input.values.size(),
                                               input.shape.data(), input.shape.size()));
  }
  const auto first_output = session.GetOutputNameAllocated(0, Ort::AllocatorWithDefaultOptions());
  const char* output_name = first_output.get();
  const auto outputs = session.Run(Ort::RunOptions(), input_names.data(), tensors.data(),
                                   tensors.size(), &output_name, 1);
  const float* scores = outputs[0].GetTensorData<float>();
  return {scores, scores + outputs[0].GetTensorTypeAndShapeInfo().GetElementCount()};
}

// Appends a number or a nested list, whose first axis is `axis` of the tensor.
void append_json(const nlohmann::ordered_json& json, Tensor& tensor, size_t axis = 1) {
  if (!json.is_array()) {
    tensor.values.push_back(json.get<float>());
    return;
  }
  if (tensor.shape.size() == axis) tensor.shape.push_back(json.size());
  for (const auto& item : json) append_json(item, tensor, axis + 1);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: score FILE.onnx\n";
    return 2;
  }
  Ort::Env environment;
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  Ort::Session session(environment, argv[1], options);

  const auto examples = nlohmann::ordered_json::parse(std::ifstream(argv[1] + std::string(".json")));
  const auto& expected_scores = examples["outputs"].front();
  bool all_agree = true;
  for (size_t jet = 0; jet < expected_scores.size(); ++jet) {
    std::map<std::string, Tensor> inputs;
    for (size_t index = 0; index < session.GetInputCount(); ++index) {
      const std::string name =
          session.GetInputNameAllocated(index, Ort::AllocatorWithDefaultOptions()).get();
      append_json(examples["inputs"][name][jet], inputs[name]);
    }
    Tensor expected_tensor;
    append_json(expected_scores[jet], expected_tensor);
    const auto scores = score_jet(session, inputs);
    for (size_t index = 0; index < scores.size(); ++index) {
      const float actual = scores[index], expected = expected_tensor.values.at(index);
      std::cout << "jet " << jet << ": " << actual << ", expected " << expected << "\n";
      all_agree &= std::abs(actual - expected) <= 1e-4 * std::max(1.0f, std::abs(expected));
    }
  }
  return all_agree ? 0 : 1;
}
