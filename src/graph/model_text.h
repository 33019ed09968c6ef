// A model's graphs as text, with the names of its inputs and weights: as it was exported, and after each
// pass.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/exported.h"
#include "graph/pass.h"
#include "graph/printer.h"

namespace taper::detail {

std::string print_exported_graph(const Exported& model);

// While it lives, it records the graph after each pass on this thread that changes the graph's text. Layouts
// are shown, as some passes change nothing else.
class PassLog : public PassObserver {
 public:
  struct Entry {
    std::string pass;
    std::string graph;
  };

  // The passes are to run on the graph that a program of `model` starts with.
  explicit PassLog(const Exported& model);

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  void before_pass(std::string_view name, const Graph& graph) override;
  void after_pass(std::string_view name, const Graph& graph) override;
  std::string print(const Graph& graph);

  // By symbol, because most weights stop being inputs before the first pass.
  std::map<Symbol, std::string> input_names_;
  PrintOptions options_{.show_layouts = true};
  std::string text_before_;
  std::vector<Entry> entries_;
};

}  // namespace taper::detail
