// The Snake activation, x + sin(ax)^2 / a with an `a` for each channel, as a plug-in.
#include <taper/extension.h>

#include <cmath>

namespace {

using taper::Tensor, taper::TensorList, taper::library::Arguments;

TensorList snake(const Arguments& arguments) {
  const Tensor x = arguments[0].tensor().contiguous();
  const Tensor a = arguments[1].tensor().contiguous();
  if (x.dim() != 2 || a.shape() != taper::Shape{x.size(1)})
    throw taper::Error("expected x of shape [rows, channels] and a of shape [channels]");
  const Tensor y = taper::empty_like(x);
  const float* in = x.data<const float>();
  const float* frequency = a.data<const float>();
  float* out = y.data<float>();
  for (int64_t i = 0, count = x.numel(), channels = a.numel(); i < count; ++i) {
    const float wave = std::sin(frequency[i % channels] * in[i]);
    out[i] = in[i] + wave * wave / frequency[i % channels];
  }
  return {y};
}

TensorList gradients(const Arguments& arguments, const TensorList& results, const TensorList& grads) {
  const Tensor x = arguments[0].tensor();
  const Tensor a = arguments[1].tensor();
  const Tensor slope = taper::sin(2 * a * x);
  return {grads[0] * (1 + slope), (grads[0] * (x * slope - (results[0] - x)) / a).sum(0)};
}

}  // namespace

extern "C" void taper_define_operators() {
  taper::library::define({
    .schema = "example::snake(Tensor x, Tensor a) -> Tensor",
    .kernel = snake,
    .shape = [](const Arguments& arguments) { return TensorList{taper::empty_like(arguments[0].tensor())}; },
    .gradient = gradients,
  });
}
