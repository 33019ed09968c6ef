// The readers of the parts of a .pt2 file's JSON.
#pragma once

#include "formats/containers/json.h"
#include "formats/pt2/pt2.h"

namespace taper::detail {

struct ModeEvidence;

// Reads a whole program: its graph, weights, signature and conditions.
void read_program(const Json& root, FindWeight find_weight, Exported& out);

// Fills in the graph of `out`, its modules and the operators that it needs, from the JSON's "graph_module".
// `inputs` has an entry for each of the graph's inputs: the weight's tensor, or an undefined one.
void read_graph(const Json& module, const TensorList& inputs, ModeEvidence& evidence, Exported& out);

// The example that is given to a size which depends on data. Sizes 0 and 1 would take special paths.
inline constexpr int64_t kUnknownSize = 2;

// Reads a plain number, or the example value of a symbolic one. Returns nothing if the number depends on
// data.
std::optional<Scalar> read_example(const Json& number);
// Reads a list of such numbers. Returns nothing if any of them depends on data.
std::optional<Shape> read_examples(const Json& list);
DType read_dtype(const Json& code);
// Reads a tensor's dtype, sizes and strides. A symbolic size is replaced by its example.
Spec read_spec(const Json& meta);
bool read_requires_grad(const Json& meta);
// Reads a constant argument from the one member of its tagged union, such as "as_int".
Value read_literal(const Json& choice);

}  // namespace taper::detail
