// The public transforms, which are built from vmap, reverse mode and forward mode.
#include <taper/func.h>

#include "transforms/forward.h"
#include "transforms/reverse.h"
#include "transforms/vmap.h"

namespace taper::func {

using namespace detail;

namespace {

std::optional<int64_t> dim_at(const std::vector<std::optional<int64_t>>& dims, size_t i) {
  return dims.empty() ? 0 : dims[i];
}

TensorList map_once(const TensorFunction& function, TensorList inputs, int64_t size,
                    const VmapOptions& options) {
  const Active<Vmap> vmap(size, options.randomness);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const std::optional<int64_t> dim = dim_at(options.in_dims, i))
      inputs[i] = vmap->add_batch_dim(inputs[i], *dim);
  }
  TensorList outputs = function(inputs);
  check(options.out_dims.empty() || options.out_dims.size() == outputs.size(),
        "vmap: there are {} out_dims for {} outputs", options.out_dims.size(), outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    Tensor& t = outputs[i];
    if (!t.defined()) continue;
    t = settled(t);
    const std::optional<int64_t> dim = dim_at(options.out_dims, i);
    check(dim || !vmap->owns(t),
          "vmap: output {} differs between the examples, so its out_dim cannot be None", i);
    if (dim) t = vmap->remove_batch_dim(t, *dim);
  }
  return outputs;
}

// Calls compute(first, count) for each chunk of `total` rows, and joins each result's chunks along its
// `dims`.
TensorList in_chunks(int64_t total, std::optional<int64_t> chunk_size,
                     const std::vector<std::optional<int64_t>>& dims,
                     FunctionRef<TensorList(int64_t, int64_t)> compute) {
  if (!chunk_size || *chunk_size >= total) return compute(0, total);
  std::vector<TensorList> columns;
  for (int64_t first = 0; first < total; first += *chunk_size) {
    const TensorList chunk = compute(first, std::min(*chunk_size, total - first));
    check(first == 0 || chunk.size() == columns.size(), "the function returned other outputs for each chunk");
    columns.resize(chunk.size());
    for (size_t i = 0; i < chunk.size(); ++i) columns[i].push_back(chunk[i]);
  }
  TensorList results;
  for (size_t i = 0; i < columns.size(); ++i) {
    const std::optional<int64_t> dim = columns[i][0].defined() ? dim_at(dims, i) : std::nullopt;
    results.push_back(dim ? cat(columns[i], *dim) : columns[i][0]);
    columns[i].clear();
  }
  return results;
}

void check_chunk_size(std::optional<int64_t> chunk_size) {
  check(chunk_size.value_or(1) > 0, "chunk_size must be positive, not {}", chunk_size.value_or(1));
}

int64_t total_elements(const TensorList& tensors) {
  int64_t total = 0;
  for (const Tensor& t : tensors) total += t.numel();
  return total;
}

// Some rows of the identity matrix over all elements of the tensors, cut into a batch for each tensor.
TensorList unit_vectors(const TensorList& tensors, int64_t first, int64_t count) {
  const DispatchGuard constants(dispatch_state().with_transform(nullptr));
  TensorList batches;
  for (const Tensor& t : tensors) {
    const Tensor rows = zeros({count, t.numel()}, t.dtype(), std::nullopt, t.device());
    rows.diagonal(first).fill_(1);
    batches.push_back(rows.view(Shape{count} + t.shape()));
    first -= t.numel();
  }
  return batches;
}

// Cuts dimension `dim` of `rows`, which runs over all elements of the tensors, into the shape of each.
TensorList cut_into_shapes(const Tensor& rows, int64_t dim, const TensorList& tensors) {
  const Shape before = rows.shape().slice(0, dim);
  const Shape after = rows.shape().slice(dim + 1, rows.dim());
  TensorList blocks;
  int64_t first = 0;
  for (const Tensor& t : tensors) {
    const Tensor block = tensors.size() == 1 ? rows : rows.slice(dim, first, first + t.numel());
    blocks.push_back(block.reshape(before + t.shape() + after));
    first += t.numel();
  }
  return blocks;
}

void check_real(const TensorList& tensors, const char* transform, const char* role) {
  check(!tensors.empty(), "{}: there must be an {}", transform, role);
  for (const Tensor& t : tensors) {
    check(is_floating_point(t.dtype()), "{}: each {} must be real floating-point, but one is {}", transform,
          role, t.dtype());
  }
}

}  // namespace

TensorFunction vmap(TensorFunction function, VmapOptions options) {
  check_chunk_size(options.chunk_size);
  return [function = std::move(function), options = std::move(options)](const TensorList& inputs) {
    return map_over(function, inputs, options);
  };
}

Linearization vjp(const TensorFunction& function, const TensorList& primals) {
  auto pullback = std::make_shared<Pullback>(function, primals);
  TensorList outputs = std::move(pullback->outputs);
  return {std::move(outputs),
          [pullback](const TensorList& cotangents) { return (*pullback)(cotangents, true); }};
}

// The vector-Jacobian product is linear, and the Jacobian-vector product is its transpose.
Linearization linearize(const TensorFunction& function, const TensorList& primals) {
  const Linearization backward = vjp(function, primals);
  TensorList cotangents;
  for (const Tensor& t : backward.outputs)
    cotangents.push_back(is_differentiable(t) ? zeros_for(t) : Tensor());
  const auto product = [forward = vjp(backward.product, cotangents).product,
                        outputs = backward.outputs](const TensorList& tangents) {
    TensorList results = forward(tangents);
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].defined() && outputs[i].defined()) results[i] = zeros_for(outputs[i]);
    }
    return results;
  };
  return {backward.outputs, product};
}

TensorFunction grad_and_value(TensorFunction function) {
  return [function = std::move(function)](const TensorList& inputs) {
    const Pullback pullback(function, inputs);
    check(pullback.outputs.size() == 1, "grad: the function must return one tensor, not {}",
          pullback.outputs.size());
    const Tensor& value = pullback.outputs[0];
    check(value.dim() == 0,
          "grad: the function must return a scalar, but its result has shape {}. Use vjp or jacrev",
          value.shape());
    check(!is_complex(value.dtype()), "grad: the function must return a real number, not {}", value.dtype());
    TensorList results = pullback({ones({}, value.dtype(), std::nullopt, value.device())}, false);
    results.push_back(value);
    return results;
  };
}

TensorFunction grad(TensorFunction function) {
  return [with_value = grad_and_value(std::move(function))](const TensorList& inputs) {
    TensorList results = with_value(inputs);
    results.pop_back();
    return results;
  };
}

Duals jvp(const TensorFunction& function, const TensorList& primals, const TensorList& tangents,
          bool strict) {
  check(primals.size() == tangents.size(), "jvp: there are {} tangents for {} primals", tangents.size(),
        primals.size());
  Duals results;
  {
    const Active<ForwardMode> forward(/*is_block=*/false);
    TensorList duals;
    for (size_t i = 0; i < primals.size(); ++i) duals.push_back(forward->make_dual(primals[i], tangents[i]));
    for (const Tensor& output : function(duals)) {
      const Tensor t = settled(output);
      results.tangents.push_back(forward->tangent_of(t));
      results.primals.push_back(forward->primal_of(t));
    }
  }
  for (size_t i = 0; i < results.primals.size(); ++i) {
    if (results.tangents[i].defined() || !results.primals[i].defined()) continue;
    check(!strict,
          "jvp: output {} does not depend on the inputs. Pass strict=False to get a tangent of zeros", i);
    results.tangents[i] = zeros_like(results.primals[i]);
  }
  return results;
}

TensorFunction jacrev(TensorFunction function, std::optional<int64_t> chunk_size) {
  check_chunk_size(chunk_size);
  return [function = std::move(function), chunk_size](const TensorList& inputs) {
    check_real(inputs, "jacrev", "input");
    const Pullback pullback(function, inputs);
    const TensorList& outputs = pullback.outputs;
    check_real(outputs, "jacrev", "output");
    const int64_t total = total_elements(outputs);
    const TensorList rows = in_chunks(total, chunk_size, {}, [&](int64_t first, int64_t count) {
      const auto pull = [&](const TensorList& cotangents) {
        return pullback(cotangents, first + count < total);
      };
      // One row needs no vmap, so chunks of one suit even a gradient that vmap refuses.
      TensorList vectors = unit_vectors(outputs, first, count);
      if (count != 1) return map_once(pull, vectors, count, {});
      for (Tensor& t : vectors) t = t[0];
      TensorList row = pull(vectors);
      for (Tensor& t : row) t = t.unsqueeze(0);
      return row;
    });
    TensorList blocks(outputs.size() * inputs.size());
    for (size_t j = 0; j < inputs.size(); ++j) {
      const TensorList column = cut_into_shapes(rows[j], 0, outputs);
      for (size_t i = 0; i < outputs.size(); ++i) blocks[i * inputs.size() + j] = column[i];
    }
    return blocks;
  };
}

TensorFunction jacfwd(TensorFunction function, Randomness randomness) {
  return [function = std::move(function), randomness](const TensorList& inputs) {
    check_real(inputs, "jacfwd", "input");
    const int64_t total = total_elements(inputs);
    const auto push = [&](const TensorList& tangents) { return jvp(function, inputs, tangents).tangents; };
    const TensorList columns =
        map_once(push, unit_vectors(inputs, 0, total), total, {.randomness = randomness});
    check_real(columns, "jacfwd", "output");
    TensorList blocks;
    for (const Tensor& t : columns) {
      const TensorList row = cut_into_shapes(t.movedim(0, -1), t.dim() - 1, inputs);
      blocks.insert(blocks.end(), row.begin(), row.end());
    }
    return blocks;
  };
}

TensorFunction hessian(TensorFunction function) { return jacfwd(jacrev(std::move(function))); }

}  // namespace taper::func

namespace taper::detail {

TensorList map_over(const TensorFunction& function, const TensorList& inputs,
                    const func::VmapOptions& options) {
  const int64_t size = batch_size_of(inputs, options.in_dims);
  const bool is_chunked = options.chunk_size.value_or(size) < size;
  // With the same randomness for all examples, each chunk must draw what the first did.
  Tensor draws;
  if (is_chunked && options.randomness == func::Randomness::same) {
    const EagerScope eagerly;
    const DispatchGuard plain(dispatch_state().for_internal_work());
    draws = default_generator().get_state();
  }
  return func::in_chunks(size, options.chunk_size, options.out_dims, [&](int64_t first, int64_t count) {
    TensorList chunk = inputs;
    for (size_t i = 0; is_chunked && i < chunk.size(); ++i) {
      if (const auto dim = func::dim_at(options.in_dims, i))
        chunk[i] = chunk[i].slice(*dim, first, first + count);
    }
    if (draws.defined()) {
      const EagerScope eagerly;
      const DispatchGuard plain(dispatch_state().for_internal_work());
      default_generator().set_state(draws);
    }
    return func::map_once(function, std::move(chunk), count, options);
  });
}

}  // namespace taper::detail
