// Reading an archive's record of the model's modules: their names, their classes and their calls.
#pragma once

#include <unordered_map>

#include "formats/containers/json.h"
#include "graph/exported.h"

namespace taper::detail {

// Fills Exported::modules and Exported::calls. The JSON must outlive the reader.
class ModuleRecordReader {
 public:
  // `module` is the JSON's "graph_module".
  ModuleRecordReader(const Json& module, Exported& out);

  // Gives a node its module and its call. `stack` has the form "key,path,class;key,path,class".
  void locate(Node& node, std::string_view stack);

 private:
  void find_renumbered_slices(std::string_view stack);
  int32_t read_stack(std::string_view stack);
  std::optional<std::string> resolve(std::string_view path) const;
  ModuleRecord& record_of(const std::string& path);

  Exported& out_;
  bool lists_modules_;                                             // Whether the archive names them all.
  std::map<std::string, size_t> records_;                          // By path.
  std::map<std::pair<int32_t, std::string_view>, int32_t> calls_;  // By the caller and the call's key.
  std::set<std::string_view> renumbered_;  // The slices of ModuleLists, as the stacks spell them.
  std::unordered_map<std::string_view, int32_t> stacks_;  // The innermost call of each.
};

// Adds the records of another export of the same model, and renumbers the calls in that export's graph.
void merge_module_records(Exported& other, Exported& out);

}  // namespace taper::detail
