// Reading the .pt2 archives of torch.export.save, as PyTorch 2.6 and later write them.
#pragma once

#include "formats/json.h"
#include "graph/exported.h"

namespace taper::detail {

// `model` may be empty if the archive holds one program. `verify` compares the weights with their checksums.
Exported read_pt2(const Bytes& bytes, const std::string& model, bool verify);

// Writes the archive that `model` came from, with those values for its weights.
void write_pt2(const Exported& model, const TensorList& weights, AtomicFile& file);

// That archive with no weights, deflated, and its size. Nothing if there is none, or if it has other
// programs. A temporary file is made `beside` that path.
std::pair<Bytes, int64_t> deflate_without_weights(const Exported& model, const std::string& beside);

// The parts of the reader.

// Where a weight's tensor comes from, by its name.
using FindWeight = FunctionRef<Tensor(const std::string&)>;
void read_program(const Json& root, FindWeight find_weight, Exported& out);

// Fills in the graph, and the operators that it needs. `inputs` replaces the declared example of each
// graph input where it is defined.
void read_graph(const Json& graph, const TensorList& inputs, Exported& out);

DType read_dtype(const Json& code);
// A tensor's recorded dtype, sizes and strides. A symbolic size is its example's.
Spec read_spec(const Json& meta);
Value read_literal(const Json& choice);

}  // namespace taper::detail
