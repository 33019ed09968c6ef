// Quantizing one program: choosing its layers, and measuring what that costs.
#pragma once

#include <taper/quantize.h>

#include <functional>

#include "quantization/observers.h"
#include "quantization/rewriting.h"

namespace taper::detail {

class Quantization {
 public:
  // Told the step, and how many of its parts are done.
  using Progress = std::function<void(std::string_view, size_t done, size_t total)>;

  struct Sensitivity {
    std::string layer;
    double error;
  };

  Quantization(const Program& program, const std::string& scheme, std::vector<Sample> calibration,
               const QuantizeOptions& options, Progress progress = {});

  Program prepared() const;
  Program quantized() const;

  // The calibration, or else the archive's sample.
  const std::vector<Sample>& samples();
  // False if there are none, or if they are a placeholder such as zeros, on which any error may vanish.
  bool has_real_samples();
  // Of a form of the program, in eval mode: for its worst output, the norm of the difference over that of the
  // float program's, on all the samples.
  double error_of(const Program& form);
  // The error on the first sample with each layer quantized alone, largest first.
  const std::vector<Sensitivity>& sensitivities();

  std::span<const Layer> quantized_layers() const { return std::span(layers_).subspan(kept_); }
  // Those that stay in float: for max_error, or because the samples give them only zeros.
  std::vector<Layer> kept_layers() const;

 private:
  Program program_of(Exported model, bool optimize = true) const;
  std::vector<TensorList> outputs_of(Exported model, size_t count, bool optimize);
  void check_samples();
  void observe(bool clip);
  void keep_until(double max_error);

  Program source_;
  Exported model_;
  Scheme scheme_;
  std::vector<Sample> samples_;
  bool has_calibration_;
  std::vector<std::string> excluded_;
  Progress progress_;
  std::vector<Layer> layers_, unobserved_;
  size_t kept_ = 0;
  std::vector<TensorList> expected_;
  std::vector<Sensitivity> sensitivities_;
};

std::map<std::string, TensorList> example_inputs_of(const Program& program, const Sample& sample);

}  // namespace taper::detail
