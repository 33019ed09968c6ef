// The update steps of Adam and SGD. In float32, each is one parallel pass over all the parameters.
#include "backends/cpu/kernels/kernels.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

using TensorLists = std::initializer_list<const TensorList*>;

// Checks that each list is empty, or has the shapes of the first list, which holds the parameters. Returns
// whether the kernels can treat them all as flat arrays: each tensor is float32, dense, and laid out as its
// parameter is.
bool check_and_match_layouts(TensorLists lists) {
  const TensorList& params = **lists.begin();
  bool layouts_match = true;
  for (const TensorList* list : lists) {
    check(list->empty() || list->size() == params.size(),
          "there are {} parameters, but {} of something that each needs", params.size(), list->size());
    for (size_t i = 0; i < list->size(); ++i) {
      const Tensor& t = (*list)[i];
      check(t.shape() == params[i].shape(), "parameter {} has shape {}, but its gradient or state has {}", i,
            params[i].shape(), t.shape());
      const bool has_same_layout =
          params[i].is_contiguous() ? t.is_contiguous() : is_dense(t) && t.strides() == params[i].strides();
      layouts_match = layouts_match && t.dtype() == DType::float32 && has_same_layout;
    }
  }
  return layouts_match;
}

// Splits the elements of all the parameters evenly among the threads, and calls body(i, first, count) for
// each piece of parameter i. `written` lists the tensors that the step changes, with the parameters first.
template <class Body>
void for_each_chunk(TensorLists written, Body body) {
  const TensorList& params = **written.begin();
  std::vector<Write> writes;
  writes.reserve(written.size() * params.size());
  for (const TensorList* list : written) {
    for (const Tensor& t : *list) writes.push_back(begin_write(t));
  }
  int64_t total = 0;
  for (const Tensor& t : params) total += t.numel();
  // A model this small runs on one thread, and its parameters should stay in that thread's cache.
  const Context context = total < 8 * Context::kGrain ? Context::serial() : Context();
  context.parallel_for(total, 2, [&](int64_t begin, int64_t end) {
    // `begin` and `end` are kept relative to the start of parameter i.
    for (size_t i = 0; i < params.size() && end > 0; ++i) {
      const int64_t count = params[i].numel();
      const int64_t first = std::max<int64_t>(begin, 0);
      if (first < count) body(i, first, std::min(end, count) - first);
      begin -= count;
      end -= count;
    }
  });
}

float* floats_at(const TensorList& list, size_t i, int64_t first) {
  return list.empty() ? nullptr : pointer<float>(list[i]) + first;
}

template <class Args>
Tensor decayed_gradient(const Args& a, size_t i, double weight_decay) {
  const Tensor grad = a.maximize ? -a.grads[i] : a.grads[i];
  return weight_decay == 0 ? grad : add(grad, a.params[i], weight_decay);
}

// Adam's averages start at zero, which biases them. This returns the corrected learning rate, and the factor
// that corrects the square root of the average of squares.
std::pair<double, double> bias_corrections(const op_adam_step_::Args& a, size_t i) {
  check(a.steps.size() == a.params.size() && !a.grads.empty() && !a.averages.empty() && !a.squares.empty(),
        "each parameter needs a step count, a gradient and two averages");
  return {a.lr / (1 - std::pow(a.beta1, a.steps[i])), 1 / std::sqrt(1 - std::pow(a.beta2, a.steps[i]))};
}

}  // namespace

// `averages`, `squares` and `maxima` are PyTorch's exp_avg, exp_avg_sq and max_exp_avg_sq. `maxima` is empty
// except for AMSGrad. With `decoupled`, the weight decay is AdamW's.
TAPER_OP(adam_step_,
         "taper::adam_step_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] averages, Tensor(c!)[] "
         "squares, Tensor(d!)[] maxima, float[] steps, float lr, float beta1, float beta2, float eps, float "
         "weight_decay, bool decoupled, bool maximize) -> ()"){
  .accepts =
      [](const Args& a) {
        return check_and_match_layouts({&a.params, &a.grads, &a.averages, &a.squares, &a.maxima});
      },
  .direct =
      [](const Args& a) {
        if (a.meta || a.params.empty()) return;
        bias_corrections(a, 0);  // Checks the lists before anything is written.
        for_each_chunk(
            {&a.params, &a.averages, &a.squares, &a.maxima}, [&](size_t i, int64_t first, int64_t count) {
              const auto [rate, scale] = bias_corrections(a, i);
              cpu::kernels().adam({{count, floats_at(a.params, i, first), floats_at(a.grads, i, first),
                                    a.maximize, rate, a.decoupled ? 0 : a.weight_decay},
                                   floats_at(a.averages, i, first),
                                   floats_at(a.squares, i, first),
                                   floats_at(a.maxima, i, first),
                                   a.beta1,
                                   a.beta2,
                                   a.eps,
                                   scale,
                                   a.decoupled ? 1 - a.lr * a.weight_decay : 1});
            });
      },
  .ref =
      [](const Args& a) {
        check_and_match_layouts({&a.params, &a.grads, &a.averages, &a.squares, &a.maxima});
        for (size_t i = 0; i < a.params.size(); ++i) {
          const auto [rate, scale] = bias_corrections(a, i);
          const auto as_real = [](const Tensor& t) { return is_complex(t.dtype()) ? view_as_real(t) : t; };
          const Tensor grad = as_real(decayed_gradient(a, i, a.decoupled ? 0 : a.weight_decay));
          const Tensor average = as_real(a.averages[i]).lerp_(grad, 1 - a.beta1);
          Tensor squares = as_real(a.squares[i]).mul_(a.beta2).addcmul_(grad, grad, 1 - a.beta2);
          if (!a.maxima.empty()) squares = as_real(a.maxima[i]).copy_(maximum(as_real(a.maxima[i]), squares));
          if (a.decoupled) a.params[i].mul_(1 - a.lr * a.weight_decay);
          as_real(a.params[i]).addcdiv_(average, sqrt(squares) * scale + a.eps, -rate);
        }
      },
};

// `velocities` holds the momentum buffers, and is empty if there is no momentum.
TAPER_OP(sgd_step_,
         "taper::sgd_step_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] velocities, float lr, float "
         "momentum, float dampening, float weight_decay, bool nesterov, bool maximize) -> ()"){
  .accepts = [](const Args& a) { return check_and_match_layouts({&a.params, &a.grads, &a.velocities}); },
  .direct =
      [](const Args& a) {
        if (a.meta || a.grads.empty()) return;
        for_each_chunk({&a.params, &a.velocities}, [&](size_t i, int64_t first, int64_t count) {
          cpu::kernels().sgd({{count, floats_at(a.params, i, first), floats_at(a.grads, i, first), a.maximize,
                               a.lr, a.weight_decay},
                              floats_at(a.velocities, i, first),
                              a.momentum,
                              a.dampening,
                              a.nesterov});
        });
      },
  .ref =
      [](const Args& a) {
        check_and_match_layouts({&a.params, &a.grads, &a.velocities});
        for (size_t i = 0; i < a.grads.size(); ++i) {
          Tensor grad = decayed_gradient(a, i, a.weight_decay);
          if (!a.velocities.empty()) {
            const Tensor velocity = a.velocities[i].mul_(a.momentum).add_(grad, 1 - a.dampening);
            grad = a.nesterov ? add(grad, velocity, a.momentum) : velocity;
          }
          a.params[i].add_(grad, -a.lr);
        }
      },
};

}  // namespace taper::detail
