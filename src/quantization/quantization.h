// Quantizes one program: chooses and calibrates its layers, and measures the error that results.
#pragma once

#include <taper/quantize.h>

#include <functional>

#include "quantization/observers.h"
#include "quantization/rewriting.h"

namespace taper::detail {

class Quantization {
 public:
  // It is called with the name of the current stage, and with how many of its parts are done.
  using Progress = std::function<void(std::string_view, size_t done, size_t total)>;

  // The model's error when one layer alone is quantized.
  struct Sensitivity {
    std::string layer;
    double error;
  };

  // Training rounds each weight by itself, so the result for it does without error feedback.
  enum class Purpose : uint8_t { inference, training };

  // Finds the layers, calibrates them if the scheme needs it, and chooses those that meet options.max_error.
  Quantization(const Program& program, const std::string& scheme, std::vector<Sample> calibration,
               const QuantizeOptions& options, Progress progress = {}, Purpose purpose = Purpose::inference);

  // Returns the program with fake quantization in floats, for quantization-aware training.
  Program prepared() const;
  // Returns the program with integer weights.
  Program quantized() const;

  // Returns the calibration data, or without any the sample inputs that the archive stores.
  const std::vector<Sample>& samples();
  // It is false if there are no samples, or if they are a dummy such as zeros, on which any error may vanish.
  bool has_real_samples();
  // Compares a quantized program with the source on the samples, in eval mode. It returns the relative
  // error of the worst output: the norm of the difference over the norm of the source's result.
  double error_of(const Program& quantized);
  // Measures each layer's sensitivity on the first sample. The largest comes first.
  const std::vector<Sensitivity>& sensitivities();

  std::span<const Layer> quantized_layers() const { return std::span(layers_).subspan(kept_); }
  // Returns the layers that stay in floats, either to meet max_error or because the samples give them only
  // zeros.
  std::vector<Layer> kept_layers() const;

 private:
  Program program_of(Exported model, bool optimize = true) const;
  // Returns the model's outputs for each of the first `count` samples, or for as many as fit in memory.
  std::vector<TensorList> outputs_of(Exported model, size_t count, bool optimize);
  void check_samples();
  void observe(bool clip);
  void calibrate_weights();
  void keep_until(double max_error);

  Program source_;
  Exported model_;
  Scheme scheme_;
  std::vector<Sample> samples_;
  bool has_calibration_;
  std::vector<std::string> excluded_;
  Progress progress_;
  std::vector<Layer> layers_;
  size_t kept_ = 0;  // The first so many of `layers_` stay in floats.
  std::vector<Layer> unobserved_;
  std::vector<TensorList> expected_;  // The source's outputs, once they have been needed.
  std::vector<Sensitivity> sensitivities_;
};

// Throws if there is no scheme of that name.
Scheme find_scheme(const std::string& name);

// Returns the error of the worst output, as Quantization::error_of() does. Both lists have the outputs for
// each sample.
double relative_error(const std::vector<TensorList>& actual, const std::vector<TensorList>& expected);

// Checks the sample, and returns the inputs that each of the program's modules gets from it.
std::map<std::string, TensorList> example_inputs_of(const Program& program, const Sample& sample);

}  // namespace taper::detail
