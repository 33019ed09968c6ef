// What a .pt2 archive records of where each node came from.
#pragma once

#include <unordered_map>

#include "formats/containers/json.h"
#include "graph/graph.h"

namespace taper::detail {

// An entry of a node's metadata, or nothing.
std::string_view metadata_of(const Json& node, const char* name);

// A program's JSON, and a SourceInfo's stack, without the folders of the machine that exported it.
std::string with_portable_tracebacks(std::string_view json);
std::string portable_stack(std::string_view stack);

// Valid while the JSON lives.
class NodeLocator {
 public:
  // Gives a node that is otherwise complete its module and its place.
  void locate(Node& node, const Json& json);

 private:
  std::unordered_map<std::string_view, std::shared_ptr<const std::string>> stacks_;  // By traceback.
};

}  // namespace taper::detail
