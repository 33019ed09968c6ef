#include "runtime/modules/module_tree.h"

#include "base/text.h"
#include "graph/key.h"
#include "runtime/modules/layers.h"
#include "runtime/modules/paths.h"

namespace taper::detail {
namespace {

bool has_mode_flag(const Node& node) {
  if (!node.op) {
    return std::ranges::any_of(
        node.blocks, [](const Graph& block) { return std::ranges::any_of(block.nodes, has_mode_flag); });
  }
  return node.op->has(Tag::random) || node.op->find("train") >= 0 || node.op->find("running_mean") >= 0;
}

// For each module, a text that differs between two graphs if the module's own work does.
std::map<std::string, std::string> describe_own_work(const CallGraph& source) {
  std::map<std::string, std::string> work;
  for (const Node& node : source.graph.nodes) {
    if (is_bookkeeping(node)) continue;
    Key key;
    for (const Value& input : node.inputs) key.add(Values{is_constant(input) ? input : Value()});
    work[node.module].append(node.op ? node.op->name : "control flow").append(key.bytes);
  }
  for (const CallSpan& span : source.calls)
    work[span.caller < 0 ? "" : source.calls[span.caller].path] += span.path;
  return work;
}

// Without a record of the modules, those that have weights were found before the others.
void sort_numbered_children(std::vector<TreeModule>& modules) {
  const auto number_of = [&](size_t child) { return parse_decimal<size_t>(last_name(modules[child].path)); };
  for (TreeModule& module : modules) std::ranges::stable_sort(module.children, {}, number_of);
}

}  // namespace

bool TreeModule::is_leaf_layer() const {
  return !layer.empty() && children.empty() && (type.empty() || type.starts_with("torch.nn."));
}

ModuleTree::ModuleTree(const Exported& exported) : model(exported), is_borrowed(exported.weights.size()) {
  modules.emplace_back();
  indices_[""] = 0;
  for (const ModuleRecord& record : model.modules) modules[add(record.path)].type = record.type;
  std::map<std::string, size_t> ties;
  for (size_t i = 0; i < model.weights.size(); ++i) {
    const Weight& weight = model.weights[i];
    first_tied.push_back(
        weight.tensor.numel() == 0 ? i : ties.try_emplace(view_key(weight.tensor), i).first->second);
    if (weight.kind == Weight::Kind::constant) continue;
    TreeModule& owner = modules[add(std::string(parent_path(weight.name)))];
    owner.weights.push_back(i);
    owner.has_weights = true;
  }
  graphs_.reserve(2);
  graphs_.emplace_back(model, model.graph, model.calls);
  if (model.training) graphs_.emplace_back(model, model.training->graph, model.calls);
  for (const CallGraph& source : graphs_) read_calls(source);
  if (model.modules.empty()) sort_numbered_children(modules);
  for (size_t i = modules.size() - 1; i > 0; --i) {
    TreeModule& parent = modules[modules[i].parent];
    parent.has_weights = parent.has_weights || modules[i].has_weights;
    parent.has_called_parts = parent.has_called_parts || modules[i].is_called ||
                              modules[i].has_called_parts || modules[i].is_in_block;
  }
  for (size_t i = 0; i < modules.size(); ++i) modules[i].layer = infer_layer(*this, i);
  for (const CallGraph& source : graphs_) find_borrowed_weights(source);
  find_modes();
  find_shared_modules();
}

size_t ModuleTree::add(const std::string& path) {
  if (const std::optional<size_t> found = find(path)) return *found;
  check_limit(Limit::nesting, std::ranges::count(path, '.'), "modules are nested more than {} deep");
  const size_t parent = add(std::string(parent_path(path)));
  const size_t index = modules.size();
  modules.push_back({.path = path, .type = "", .layer = "", .parent = parent, .canonical = index});
  modules[parent].children.push_back(index);
  indices_[path] = index;
  return index;
}

std::optional<size_t> ModuleTree::find(const std::string& path) const {
  const auto found = indices_.find(path);
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

std::pair<const CallGraph*, size_t> ModuleTree::first_call_of(size_t module) const {
  for (const CallGraph& source : graphs_) {
    const std::vector<size_t>& calls = source.calls_of(modules[module].path);
    if (!calls.empty()) return {&source, calls[0]};
  }
  return {nullptr, 0};
}

void ModuleTree::read_calls(const CallGraph& source) {
  modules[0].is_called = true;
  for (const CallSpan& span : source.calls) modules[add(span.path)].is_called = true;
  find_modules_in_blocks(source.graph, nullptr);
}

// `outer` is the module of the control flow around this graph, or null.
void ModuleTree::find_modules_in_blocks(const Graph& graph, const std::string* outer) {
  for (const Node& node : graph.nodes) {
    for (const Graph& block : node.blocks) find_modules_in_blocks(block, outer ? outer : &node.module);
    for (size_t i = outer ? find(node.module).value_or(0) : 0; i > 0; i = modules[i].parent) {
      if (is_within(*outer, modules[i].path)) break;
      modules[i].is_in_block = true;
      modules[i].has_modes = modules[i].has_modes || has_mode_flag(node);
    }
  }
}

void ModuleTree::find_modes() {
  if (graphs_.size() == 1) {
    for (const Node& node : graphs_[0].graph.nodes) {
      if (has_mode_flag(node)) modules[*find(node.module)].has_modes = true;
    }
    return;
  }
  std::map<std::string, std::string> in_eval = describe_own_work(graphs_[0]);
  std::map<std::string, std::string> in_training = describe_own_work(graphs_[1]);
  for (TreeModule& module : modules)
    module.has_modes = module.has_modes || in_eval[module.path] != in_training[module.path];
}

void ModuleTree::find_borrowed_weights(const CallGraph& source) {
  for (const Node& node : source.graph.nodes) {
    if (node.call < 0 || !modules[*find(node.module)].is_leaf_layer()) continue;
    const Values arguments = source.boundary_of(node.call).arguments;
    for_symbols(node.inputs, [&](Symbol symbol) {
      const std::optional<size_t> weight = source.weight_of(source.definition(symbol));
      const auto is_this = [&](const Value& argument) { return symbol_of(argument) == symbol; };
      if (weight && !is_within(model.weights[*weight].name, node.module) &&
          std::ranges::none_of(arguments, is_this))
        is_borrowed[*weight] = true;
    });
  }
}

// An export does not say that two names are one module. They are taken to be if they agree in their classes,
// in the names inside them and in all of their weights. A single tied weight is too little for two modules
// that are both called, as it is what tied embeddings look like.
void ModuleTree::find_shared_modules() {
  std::vector<std::vector<size_t>> weights(modules.size());
  for (size_t i = modules.size() - 1; i > 0; --i) {
    for (const size_t weight : modules[i].weights) weights[i].push_back(first_tied[weight]);
    std::ranges::sort(weights[i]);
    std::ranges::copy(weights[i], std::back_inserter(weights[modules[i].parent]));
  }
  const auto is_used = [&](size_t i) { return modules[i].is_called || modules[i].has_called_parts; };
  std::map<std::vector<size_t>, std::vector<size_t>> groups;
  for (const bool used : {true, false}) {
    for (size_t i = 1; i < modules.size(); ++i) {
      if (weights[i].empty() || is_used(i) != used || modules[i].canonical != i) continue;
      std::vector<size_t>& originals = groups[weights[i]];
      const auto original = std::ranges::find_if(
          originals, [&](size_t other) { return (weights[i].size() > 1 || !used) && merge(i, other, true); });
      if (original == originals.end())
        originals.push_back(i);
      else
        merge(i, *original, false);
    }
  }
  for (TreeModule& module : modules) {
    while (modules[module.canonical].canonical != module.canonical)
      module.canonical = modules[module.canonical].canonical;
  }
}

bool ModuleTree::merge(size_t alias, size_t original, bool is_trial) {
  TreeModule& a = modules[alias];
  const TreeModule& b = modules[original];
  const auto is_same_weight = [&](size_t x, size_t y) {
    return first_tied[x] == first_tied[y] &&
           last_name(model.weights[x].name) == last_name(model.weights[y].name);
  };
  const auto is_same_child = [&](size_t x, size_t y) {
    return last_name(modules[x].path) == last_name(modules[y].path) && merge(x, y, is_trial);
  };
  if (a.type != b.type && !a.type.empty() && !b.type.empty()) return false;
  if (!std::ranges::equal(a.weights, b.weights, is_same_weight) ||
      !std::ranges::equal(a.children, b.children, is_same_child))
    return false;
  size_t target = original;
  while (modules[target].canonical != target) target = modules[target].canonical;
  if (!is_trial && target != alias) a.canonical = target;
  return true;
}

}  // namespace taper::detail
