// Runs a model through the C++ or the C interface, and answers as engines.py does.
//
//   interfaces c++|c STEM THREADS
#include <taper/c_api.h>
#include <taper/taper.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void serve(const std::function<void()>& call) {
  std::cout << "{}" << '\n';
  for (double seconds = 0; std::cin >> seconds;) {
    call();  // Another engine has had the caches.
    std::vector<double> times;
    for (const double end = now() + seconds; times.size() < 2 || now() < end;) {
      const double start = now();
      call();
      times.push_back(now() - start);
    }
    std::ranges::sort(times);
    const double median = (times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2;
    std::cout << R"({"memory": 0, "time": )" << median << "}" << '\n';
  }
}

void require(taper_status status) {
  if (status != TAPER_OK) throw std::runtime_error(taper_last_error());
}

// The process ends when this returns, so the handles are not freed.
void serve_through_c(const std::string& path, const taper::TensorList& inputs) {
  taper_program* program = nullptr;
  require(taper_load(path.c_str(), nullptr, &program));
  std::vector<taper_tensor*> handles;
  for (const taper::Tensor& t : inputs) {
    const bool has_ids = t.dtype() == taper::DType::int64;
    const void* data = has_ids ? static_cast<const void*>(t.data<const int64_t>()) : t.data<const float>();
    require(taper_tensor_wrap_const(data, has_ids ? TAPER_INT64 : TAPER_FLOAT32,
                                    static_cast<int32_t>(t.dim()), t.shape().data(), nullptr,
                                    &handles.emplace_back()));
  }
  serve([&] {
    taper_tensor* output = nullptr;
    require(taper_program_run(program, handles.data(), handles.size(), &output, 1));
    taper_tensor_free(output);
  });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: interfaces c++|c STEM THREADS");
  const std::string stem = argv[2];
  taper::set_num_threads(std::stoi(argv[3]));
  taper::TensorList inputs;
  for (const auto& [name, tensor] : taper::load_tensors(stem + ".inputs.npz")) inputs.push_back(tensor);
  if (std::string(argv[1]) == "c") {
    serve_through_c(stem + ".pt2", inputs);
  } else {
    const taper::Program program = taper::load(stem + ".pt2");
    serve([&] { program(inputs); });
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
