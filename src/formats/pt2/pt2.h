// Reading the .pt2 archives of torch.export.save, as PyTorch 2.6 and later write them.
#pragma once

#include "formats/containers/json.h"
#include "graph/exported.h"

namespace taper::detail {

struct ModeEvidence;

// `model` may be empty if the archive holds one program.
Exported read_pt2(const Bytes& bytes, const std::string& model);

// Writes the archive that `model` came from, with those values for its weights, and with `extra_files` in
// place of those of their names. It leaves out what the archive should not have held: the folders of source
// files, and the rest of a tensor that the example was a view of.
void write_pt2(const Exported& model, const TensorList& weights, ByteSink& file,
               const std::map<std::string, std::string>& extra_files = {});

// That archive with no weights, deflated, and its size. Nothing if there is none, or if it has other
// programs.
std::pair<Bytes, int64_t> deflate_without_weights(const Exported& model);
Bytes inflated_archive(const Exported& model);

// The nested .pt file of an example, with nothing but the example's own elements. It is empty if it holds
// objects that Taper cannot read.
Bytes own_elements_only(const Bytes& sample_inputs);

// The parts of the reader.

// Where a weight's tensor comes from, by its name.
using FindWeight = FunctionRef<Tensor(const std::string&)>;
void read_program(const Json& root, FindWeight find_weight, Exported& out);
// The one program of an archive whose weights are elsewhere.
Exported read_pt2_without_weights(const Bytes& bytes, FindWeight find_weight);

// Fills in the graph, and the operators that it needs. `inputs` replaces the declared example of each
// graph input where it is defined.
void read_graph(const Json& graph, const TensorList& inputs, ModeEvidence& evidence, Exported& out);

// Stands for the example of a size that depends on data.
inline constexpr int64_t kUnknownSize = 2;

// A plain number, or the example value of a formula if it has one.
std::optional<Scalar> read_example(const Json& number);
// Nothing if any of them depends on data.
std::optional<Shape> read_examples(const Json& list);
DType read_dtype(const Json& code);
// A tensor's recorded dtype, sizes and strides. A symbolic size is its example's.
Spec read_spec(const Json& meta);
Value read_literal(const Json& choice);

}  // namespace taper::detail
