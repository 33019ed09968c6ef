// Reading and writing the .pt2 archives of torch.export.save, from PyTorch 2.6 on.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// `model` names one of the archive's programs. It may be empty if there is only one.
Exported read_pt2(const Bytes& bytes, const std::string& model);

// Returns a weight's tensor by its name.
using FindWeight = FunctionRef<Tensor(const std::string&)>;
// Reads the one program of an archive whose weights are stored elsewhere.
Exported read_pt2_without_weights(const Bytes& bytes, FindWeight find_weight);

// Whether the model has the archive that it came from, with an entry for each weight.
bool has_own_archive(const Exported& model);

// Writes a model that has no such archive. It must use only PyTorch's operators, and no constant tensors.
void write_new_pt2(const Exported& model, ByteSink& file);

// Writes the archive that `model` came from, with `weights` as the values of its weights, and with
// `extra_files` in place of the files of their names. Two things that may be private are left out: the
// folders in tracebacks, and the rest of any tensor that an example input was a view of.
void write_pt2(const Exported& model, const TensorList& weights, ByteSink& file,
               const std::map<std::string, std::string>& extra_files = {});

// Returns the model's archive with its weights emptied, deflated, and its size before deflating. The result
// is empty if the model has no archive, or shares the archive with other programs.
std::pair<Bytes, int64_t> deflate_without_weights(const Exported& model);
// Returns the model's archive, inflated if it came from a .taper file.
Bytes inflated_archive(const Exported& model);

// Returns the .pt file of example inputs with each storage cut down to the example's own elements. The result
// is empty if the file holds objects that Taper cannot read.
Bytes own_elements_only(const Bytes& sample_inputs);

}  // namespace taper::detail
