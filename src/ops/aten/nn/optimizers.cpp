// The update steps of the optimizers. Each is one parallel pass over all the parameters. Adam and SGD have
// loops of their own for float32, and the others are fused programs.
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/pointwise/evaluator.h"
#include "backends/cpu/kernels/pointwise/updater.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

using TensorLists = std::initializer_list<const TensorList*>;

// Whether both tensors, which have one shape, are dense in the same order.
bool is_laid_out_as(const Tensor& t, const Tensor& param) {
  return param.is_contiguous() ? t.is_contiguous() : is_dense(t) && t.strides() == param.strides();
}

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
      layouts_match = layouts_match && t.dtype() == DType::float32 && is_laid_out_as(t, params[i]);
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

// The tensors of a fused update, which come in sets. A set has one tensor for each input of the program.
struct UpdateSets {
  explicit UpdateSets(const op_fused_update_::Args& args)
      : a(args), written(a.results.size()), read(a.program.input_count() - written) {
    check(written > 0 && read >= 0, "the program has {} inputs, so it cannot have {} results",
          a.program.input_count(), written);
    count = std::ssize(a.written) / written;
    check(std::ssize(a.written) == count * written && std::ssize(a.read) == count * read,
          "{} written and {} read tensors do not make sets of {} and {}", a.written.size(), a.read.size(),
          written, read);
  }

  const Tensor& at(int64_t set, int64_t input) const {
    return input < written ? a.written[set * written + input] : a.read[set * read + input - written];
  }

  // Checks the program and the shapes. Returns whether all tensors can be treated as flat arrays of one
  // dtype.
  bool check_and_match() const {
    cpu::check_program(a.program, written + read);
    check(!a.program.has_reduction(), "the program must have no reduction");
    for (const int64_t value : a.results)
      check(value >= written + read && value <= a.program.result() && !a.program.empty(),
            "no instruction computes value {}", value);
    bool all_match = true;
    for (int64_t set = 0; set < count; ++set) {
      for (int64_t input = 0; input < written + read; ++input) {
        const Tensor& t = at(set, input);
        check_floating(t);
        check(t.shape() == at(set, 0).shape(), "parameter {} has shape {}, but its gradient or state has {}",
              set, at(set, 0).shape(), t.shape());
        all_match = all_match && t.dtype() == at(0, 0).dtype() && is_laid_out_as(t, at(set, 0));
      }
    }
    return all_match;
  }

  const op_fused_update_::Args& a;
  int64_t written;
  int64_t read;
  int64_t count = 0;
};

// Returns the program that ends with `value`.
FusedProgram program_up_to(const FusedProgram& program, int64_t value) {
  FusedProgram start(program.input_count());
  for (const auto& instruction : program.instructions().first(value - program.input_count() + 1))
    start.append(instruction);
  return start;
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

// Runs the program on each set of tensors. Its first inputs are the set's part of `written`, and its others
// the set's part of `read`. Then input k is replaced by the program's value results[k].
TAPER_OP(fused_update_,
         "taper::fused_update_(Tensor(a!)[] written, Tensor[] read, FusedProgram program, int[] results) -> "
         "()"){
  .accepts = [](const Args& a) { return UpdateSets(a).check_and_match(); },
  .direct =
      [](const Args& a) {
        const UpdateSets sets(a);
        if (a.meta || sets.count == 0) return;
        const DType dtype = sets.at(0, 0).dtype();
        const cpu::Updater updater(a.program, {a.results.begin(), a.results.end()}, dtype);
        TensorList params;
        TensorList states;
        for (int64_t i = 0; i < std::ssize(a.written); ++i)
          (i % sets.written == 0 ? params : states).push_back(a.written[i]);
        for_each_chunk({&params, &states}, [&](size_t set, int64_t first, int64_t count) {
          std::array<std::byte*, FusedProgram::kMaxInputs> arrays{};
          for (int64_t input = 0; input < a.program.input_count(); ++input)
            arrays[input] = pointer(sets.at(set, input)) + first * itemsize(dtype);
          updater.run(arrays, count);
        });
      },
  .ref =
      [](const Args& a) {
        const UpdateSets sets(a);
        sets.check_and_match();
        for (int64_t set = 0; set < sets.count; ++set) {
          TensorList inputs;
          for (int64_t input = 0; input < a.program.input_count(); ++input)
            inputs.push_back(sets.at(set, input));
          TensorList values;
          for (int64_t k = 0; k < sets.written; ++k)
            values.push_back(fused(inputs, program_up_to(a.program, a.results[k]), inputs[k].dtype()));
          for (int64_t k = 0; k < sets.written; ++k) inputs[k].copy_(values[k]);
        }
      },
};

}  // namespace taper::detail
