// Writes what a .pt2 archive records of where each node came from: its stack of modules, and its traceback.
#pragma once

#include "formats/containers/json_writer.h"
#include "graph/exported.h"

namespace taper::detail {

// It serves one graph with its blocks, and must get the nodes in their order.
class NodeMetadataWriter {
 public:
  explicit NodeMetadataWriter(const Exported& model);

  JsonObject write(const Node& node);
  // The paths of all modules that the nodes so far were in.
  std::vector<std::string> modules() const;

 private:
  // A call of a module that is under way.
  struct Frame {
    int32_t call;  // An index into Exported::calls, or -1 if the model has no record of the call.
    std::string path;
    std::string entry;  // As in "key,path,class".
  };

  void enter(int32_t call, const std::string& path);
  void move_to(const Node& node);

  const Exported& model_;
  std::map<std::string, std::string> types_;  // By path.
  std::map<std::string, int> call_counts_;    // By path.
  std::map<int32_t, std::string> entries_;    // By call.
  std::vector<Frame> stack_;                  // That of the latest node. The root comes first.
};

}  // namespace taper::detail
