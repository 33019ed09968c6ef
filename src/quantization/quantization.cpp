#include "quantization/quantization.h"

#include <taper/ops.h>

#include <cmath>

#include "base/context.h"
#include "core/dispatch/autocast.h"
#include "quantization/error_feedback.h"
#include "runtime/files/loading.h"
#include "runtime/files/saving.h"
#include "runtime/inputs.h"
#include "runtime/session.h"

namespace taper {
namespace detail {
namespace {

// While it lives, the caller's modes, autograd and default dtype do not affect the weights that are made
// here.
struct QuantizationScope {
  EagerScope eagerly;
  DispatchGuard guard{dispatch_state().for_internal_work()};
  DefaultFloats floats;
};

// Copies the weights that lie in a file's memory or in the user's. Writes to the new program then never reach
// the old one, and the old one's file may be replaced.
Exported with_own_weights(Exported model) {
  std::map<const Storage*, std::shared_ptr<Storage>> copies;
  for (Weight& weight : model.weights) {
    const std::shared_ptr<Storage> original = weight.tensor.impl_().storage;
    std::shared_ptr<Storage>& copy = copies[original.get()];
    if (!copy) copy = original->external ? original->copy() : original;
    weight.tensor = bare(weight.tensor);
    weight.tensor.impl_().storage = copy;
  }
  const Bytes samples = std::exchange(model.sample_inputs, Bytes::allocate(model.sample_inputs.size));
  std::copy_n(samples.data, samples.size, model.sample_inputs.data);
  return model;
}

// A program is quantized on the CPU. This moves the result to the device of the source.
Program on_device_of(const Program& source, const Program& made) {
  return has_host_memory(source.device()) ? made : made.to(source.device());
}

double squared_norm(const Tensor& t) { return sum(square(abs(t).to(DType::float64))).item<double>(); }

Tensor equal_or_both_nan(const Tensor& a, const Tensor& b) { return (a == b) | (isnan(a) & isnan(b)); }

// Returns the error of one of the model's outputs, over all samples. For floats it is the norm of the
// difference over the norm of the expected values. Otherwise it is the fraction of the elements that differ.
// Only outputs of the one kind are compared, and the error of the others is 0. It returns nothing if the
// shapes differ.
std::optional<double> output_error(const std::vector<TensorList>& actual,
                                   const std::vector<TensorList>& expected, size_t output,
                                   bool compares_floats) {
  double difference = 0;
  double total = 0;
  for (size_t sample = 0; sample < actual.size(); ++sample) {
    const Tensor& a = actual[sample][output];
    const Tensor& b = expected[sample][output];
    if (!b.defined() || is_integral(b.dtype()) == compares_floats) continue;
    if (a.shape() != b.shape()) return std::nullopt;
    const Tensor is_same = equal_or_both_nan(a, b);
    if (compares_floats) {
      difference += squared_norm(masked_fill(a - b, is_same, 0));
      total += squared_norm(masked_fill(b, ~isfinite(b), 0));
    } else {
      difference += sum(~is_same).item<double>();
      total += static_cast<double>(b.numel());
    }
  }
  if (difference == 0) return 0;
  return compares_floats ? std::sqrt(difference / total) : difference / total;
}

bool is_float_output(const Tensor& t) { return t.defined() && !is_integral(t.dtype()); }

bool has_finite_float(const TensorList& outputs) {
  return std::ranges::any_of(
      outputs, [](const Tensor& t) { return is_float_output(t) && any(isfinite(t)).item<bool>(); });
}

// Returns the float model's outputs for each sample, unless no error can be measured against them.
std::vector<TensorList> checked_reference(std::vector<TensorList> outputs) {
  check(std::ranges::none_of(outputs[0], is_float_output) || std::ranges::any_of(outputs, has_finite_float),
        "the float model gives no finite result for the samples, so the error cannot be measured on them. "
        "Give real inputs as calibration data");
  return outputs;
}

// Whether all elements of that input are equal, throughout the samples.
bool is_uniform(std::span<const Sample> samples, size_t input) {
  Tensor value;
  for (const Sample& sample : samples) {
    const auto& t = sample[input].get<Tensor>();
    if (t.numel() == 0) continue;
    if (!value.defined()) value = t.flatten()[0];
    if (!all(equal_or_both_nan(t, value)).item<bool>()) return false;
  }
  return true;
}

std::vector<Sample> samples_of(const Program& program, const std::vector<TensorList>& calibration) {
  std::vector<Sample> samples;
  samples.reserve(calibration.size());
  for (const TensorList& inputs : calibration) samples.push_back(leaves_for(program.session_(), inputs));
  return samples;
}

}  // namespace

Scheme find_scheme(const std::string& name) {
  constexpr std::array<std::string_view, 5> kNames{"int8-dynamic", "int8-static", "int8-weight",
                                                   "int4-weight", "int4-dynamic"};
  const auto* found = std::ranges::find(kNames, name);
  check(found != kNames.end(), "there is no scheme '{}', only: {}", name, join(kNames));
  return static_cast<Scheme>(found - kNames.begin());
}

// Outputs that are not floats count only in a model that has no others.
double relative_error(const std::vector<TensorList>& actual, const std::vector<TensorList>& expected) {
  const bool has_floats = std::ranges::any_of(expected[0], is_float_output);
  double worst = 0;
  for (size_t output = 0; output < expected[0].size(); ++output) {
    const std::optional<double> error = output_error(actual, expected, output, has_floats);
    if (!error) return 1;
    worst = std::max(worst, std::isfinite(*error) ? *error : std::numeric_limits<float>::max());
  }
  return worst;
}

Quantization::Quantization(const Program& program, const std::string& scheme, std::vector<Sample> calibration,
                           const QuantizeOptions& options, Progress progress, Purpose purpose)
    : source_(program),
      scheme_(find_scheme(scheme)),
      samples_(std::move(calibration)),
      has_calibration_(!samples_.empty()),
      excluded_(options.exclude),
      progress_(progress ? std::move(progress) : [](auto...) {}) {
  const QuantizationScope scope;
  check(options.observer == "histogram" || options.observer == "min-max",
        "the observer must be 'histogram' or 'min-max', not '{}'", options.observer);
  check(options.max_error.value_or(0) >= 0, "max_error must not be negative");
  // Its search of many scales rounds a weight afresh after each step, so training cannot learn the rounding.
  check(scheme_ != Scheme::int4_dynamic || purpose != Purpose::training,
        "int4-dynamic has no quantization-aware training. Train first and then quantize with calibration "
        "data, or train with int4-weight");
  check(scheme_ != Scheme::int8_static || !samples_.empty(),
        "int8-static needs calibration data: a few calls' worth of real inputs");
  model_ = snapshot_of(program.session_());
  for (Sample& sample : samples_) {
    for (Value& input : sample) for_tensors(input, [](Tensor& t) { t = moved(t, {}); });
  }
  with_error_context(program.session_().path(), [&] {
    for (size_t i = 0; i < samples_.size(); ++i)
      with_error_context(format("calibration sample {}", i),
                         [&] { model_.signature.check_inputs(samples_[i]); });
    layers_ = find_layers(model_);
    check(!layers_.empty(),
          "the model has no linear layer, convolution or embedding with constant float weights. Is it "
          "quantized already?");
    for (const std::string& name : options.exclude) {
      const auto is_there = [&](const std::string& path) { return is_inside(path, name); };
      check(std::ranges::any_of(model_.graph.nodes, is_there, &Node::module) ||
                std::ranges::any_of(model_.weights, is_there, &Weight::name),
            "there is no module '{}' to exclude. The first layer is '{}'", name,
            layers_.empty() ? "" : layers_[0].name);
      std::erase_if(layers_, [&](const Layer& layer) { return layer.is_inside(name); });
    }
  });
  if (scheme_ == Scheme::int8_static || options.max_error)
    observe(scheme_ == Scheme::int8_static && options.observer == "histogram");
  if (has_calibration_ && has_real_samples()) {
    if (scheme_ == Scheme::int8_dynamic)
      with_error_context(source_.session_().path(), [&] { observe_outliers(model_, samples_, layers_); });
    if (has_int4_weights(scheme_) && purpose == Purpose::inference) calibrate_weights();
  }
  if (options.max_error) keep_until(*options.max_error);
}

void Quantization::calibrate_weights() {
  const ThreadScope threads(source_.session_().threads);
  with_error_context(source_.session_().path(), [&] {
    round_on_samples(model_, samples_, layers_, scheme_,
                     [&](size_t done, size_t total) { progress_("rounding layers", done, total); });
  });
}

// A layer that the samples give only zeros, or never reach, has no known range or error. So it stays in
// floats.
void Quantization::observe(bool clip) {
  check_samples();
  progress_("calibrating", 0, 1);
  with_error_context(source_.session_().path(), [&] { observe_ranges(model_, samples_, layers_, clip); });
  const auto is_unobserved = [](const Layer& layer) {
    return std::ranges::any_of(layer.uses, [](const WeightUse& use) {
      return use.kind != WeightUse::Kind::embedding && use.input_range.low == use.input_range.high;
    });
  };
  std::ranges::copy_if(layers_, std::back_inserter(unobserved_), is_unobserved);
  std::erase_if(layers_, is_unobserved);
}

std::vector<Layer> Quantization::kept_layers() const {
  std::vector<Layer> kept = unobserved_;
  std::ranges::copy(std::span(layers_).first(kept_), std::back_inserter(kept));
  return kept;
}

// Real calls have uniform inputs too, such as masks. So calibration data counts as a dummy only if all its
// inputs are uniform. An archive's sample more often is one, and counts as one if its first or its largest
// input is uniform.
bool Quantization::has_real_samples() {
  if (!has_calibration_ && model_.sample_inputs.size == 0) return false;
  const QuantizationScope scope;
  const Sample& first = samples()[0];
  std::vector<size_t> tensors;
  for (size_t i = 0; i < first.size(); ++i) {
    if (first[i].is<Tensor>()) tensors.push_back(i);
  }
  if (tensors.empty()) return true;
  const auto varies = [&](size_t input) { return !is_uniform(samples_, input); };
  if (has_calibration_) return std::ranges::any_of(tensors, varies);
  const auto size = [&](size_t input) { return first[input].get<Tensor>().numel(); };
  return varies(tensors[0]) && varies(std::ranges::max(tensors, {}, size));
}

void Quantization::check_samples() {
  if (has_real_samples()) return;
  check(!has_calibration_,
        "each input of the calibration data repeats one value, as a dummy example does. Give real inputs");
  fail(
      "the archive's sample inputs are missing or a dummy, such as zeros, so the error cannot be measured on "
      "them. Give real inputs as calibration data");
}

Program Quantization::program_of(Exported model, bool optimize) const {
  const ProgramSession& source = source_.session_();
  return make_program(std::move(model), source.path(),
                      LoadOptions{.optimize = optimize && source.is_optimized(), .threads = source.threads});
}

Program Quantization::prepared() const {
  const QuantizationScope scope;
  return on_device_of(
      source_,
      program_of(with_own_weights(with_fake_quantization(model_, quantized_layers(), scheme_, excluded_))));
}

Program Quantization::quantized() const {
  const QuantizationScope scope;
  Exported faked = with_fake_quantization(model_, quantized_layers(), scheme_, excluded_);
  if (!quantized_layers().empty()) faked = with_quantized_weights(std::move(faked), quantized_layers());
  return on_device_of(source_, program_of(with_own_weights(std::move(faked))));
}

const std::vector<Sample>& Quantization::samples() {
  if (samples_.empty()) samples_.push_back(sample_leaves(source_.session_()));
  return samples_;
}

std::vector<TensorList> Quantization::outputs_of(Exported model, size_t count, bool optimize) {
  const Program program = program_of(in_eval_mode(std::move(model)), optimize);
  constexpr int64_t kMaxBytes = int64_t{1} << 30;
  std::vector<TensorList> outputs;
  int64_t bytes = 0;
  for (Sample sample : std::span(samples()).first(count)) {
    // The model may write to its inputs.
    for (Value& input : sample) for_tensors(input, [](Tensor& t) { t = t.clone(); });
    outputs.push_back(as_tensors(program.session_().run(sample)));
    for (const Tensor& t : outputs.back()) bytes += t.defined() ? nbytes(t) : 0;
    if (bytes > kMaxBytes) break;
  }
  return outputs;
}

double Quantization::error_of(const Program& quantized) {
  const QuantizationScope scope;
  check_samples();
  if (expected_.empty()) expected_ = checked_reference(outputs_of(model_, samples().size(), true));
  return relative_error(outputs_of(snapshot_of(quantized.session_()), expected_.size(), true), expected_);
}

const std::vector<Quantization::Sensitivity>& Quantization::sensitivities() {
  if (sensitivities_.size() == layers_.size()) return sensitivities_;
  const QuantizationScope scope;
  check_samples();
  const std::vector<TensorList> expected = checked_reference(outputs_of(model_, 1, false));
  Exported in_eval = model_;
  in_eval.training.reset();
  std::vector<std::pair<double, Layer>> ranked;
  for (const Layer& layer : layers_) {
    progress_("measuring layers", ranked.size(), layers_.size());
    Exported with_one_layer = with_fake_quantization(in_eval, {&layer, 1}, scheme_, excluded_);
    ranked.emplace_back(relative_error(outputs_of(std::move(with_one_layer), 1, false), expected), layer);
  }
  std::ranges::stable_sort(ranked, std::greater(), &std::pair<double, Layer>::first);
  layers_.clear();
  for (auto& [error, layer] : ranked) {
    sensitivities_.push_back({layer.name, error});
    layers_.push_back(std::move(layer));
  }
  return sensitivities_;
}

// Keeps the most sensitive layers in floats, as few as meet the limit. It bisects on their number, and
// `enough` always meets the limit, as there is no error with every layer kept.
void Quantization::keep_until(double max_error) {
  if (error_of(quantized()) <= max_error) return;
  sensitivities();  // This sorts the layers.
  size_t too_few = 0;
  size_t enough = layers_.size();
  while (too_few + 1 < enough) {
    progress_("choosing layers", layers_.size() - (enough - too_few), layers_.size());
    kept_ = (too_few + enough) / 2;
    if (error_of(quantized()) <= max_error)
      enough = kept_;
    else
      too_few = kept_;
  }
  kept_ = enough;
}

std::map<std::string, TensorList> example_inputs_of(const Program& program, const Sample& sample) {
  const QuantizationScope scope;
  return with_error_context(program.session_().path(), [&] {
    program.session_().model().signature.check_inputs(sample);
    return inputs_by_module(snapshot_of(program.session_()), sample);
  });
}

}  // namespace detail

Program quantize(const Program& program, const std::string& scheme,
                 const std::vector<TensorList>& calibration, const QuantizeOptions& options) {
  return detail::Quantization(program, scheme, detail::samples_of(program, calibration), options).quantized();
}

Program ao::quantization::prepare_qat(const Program& program, const std::string& scheme,
                                      const std::vector<TensorList>& calibration,
                                      const QuantizeOptions& options) {
  using detail::Quantization;
  return Quantization(program, scheme, detail::samples_of(program, calibration), options, {},
                      Quantization::Purpose::training)
      .prepared();
}

Program ao::quantization::convert(const Program& prepared) {
  using namespace detail;
  const QuantizationScope scope;
  const ProgramSession& source = prepared.session_();
  Exported model = with_error_context(source.path(), [&] {
    return with_own_weights(with_quantized_weights(in_eval_mode(snapshot_of(source))));
  });
  const LoadOptions options{.optimize = source.is_optimized(), .threads = source.threads};
  return on_device_of(prepared, make_program(std::move(model), source.path(), options));
}

std::map<std::string, TensorList> ao::quantization::get_fqn_to_example_inputs(const Program& program,
                                                                              const TensorList& inputs) {
  return detail::example_inputs_of(program, leaves_for(program.session_(), inputs));
}

}  // namespace taper
