// What a .pt2 archive records of where each node came from.
#pragma once

#include <unordered_map>

#include "formats/containers/json.h"
#include "graph/graph.h"

namespace taper::detail {

// Returns an entry of a node's metadata, or an empty string if there is none.
std::string_view metadata_of(const Json& node, const char* name);

// These remove the folders of the exporting machine: from a program's JSON, and from a SourceInfo's stack.
std::string with_portable_tracebacks(std::string_view json);
std::string portable_stack(std::string_view stack);

// Turns metadata into source info. Nodes with one traceback share one stack. The JSON must outlive the
// locator.
class NodeLocator {
 public:
  // Gives a node that is otherwise complete its source info.
  void locate(Node& node, const Json& json);

 private:
  std::unordered_map<std::string_view, std::shared_ptr<const std::string>> stacks_;  // By traceback.
};

}  // namespace taper::detail
