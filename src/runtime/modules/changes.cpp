#include "runtime/modules/changes.h"

#include "runtime/modules/paths.h"

namespace taper::detail {
namespace {

const FrontModule* find_front_child(const FrontModule* parent, std::string_view name,
                                    size_t likely_position) {
  if (!parent) return nullptr;
  const std::vector<FrontModule>& children = parent->children;
  if (likely_position < children.size() && children[likely_position].name == name)
    return &children[likely_position];
  const auto found = std::ranges::find(children, name, &FrontModule::name);
  return found == children.end() ? nullptr : &*found;
}

class ChangeFinder {
 public:
  ChangeFinder(const ModuleTree& tree, const TensorList& weights, bool training)
      : tree_(tree), weights_(weights), changes_{.modes = {training}} {}

  Changes find(size_t scope, const FrontModule& front) && {
    const TreeModule& module = tree_.modules[scope];
    changes_.is_chained = must_chain(module, front);
    if (changes_.is_chained) return std::move(changes_);
    check(!module.is_leaf_layer() || !has_new_weight(module, front),
          "'{}' has no such weight in the exported graph, and cannot be given one. Replace the whole module",
          module.path);
    compare_contents(module, &front, false);
    return std::move(changes_);
  }

 private:
  bool is_part(const TreeModule& module, const FrontModule& front) const {
    return front.part == module.canonical;
  }

  bool must_chain(const TreeModule& module, const FrontModule& front) const {
    if (module.layer != "Sequential" || !module.is_called) return false;
    return !std::ranges::equal(module.children, front.children, [&](size_t index, const FrontModule& child) {
      const TreeModule& exported = tree_.modules[index];
      return last_name(exported.path) == child.name &&
             (exported.is_called || exported.is_in_block || (is_part(exported, child) && !child.has_hooks));
    });
  }

  bool has_new_weight(const TreeModule& module, const FrontModule& front) const {
    return std::ranges::any_of(front.tensors, [&](const Weight& tensor) {
      const auto is_named_so = [&](size_t i) {
        return last_name(tree_.model.weights[i].name) == tensor.name;
      };
      return (tensor.name == "weight" || tensor.name == "bias") &&
             std::ranges::none_of(module.weights, is_named_so);
    });
  }

  bool lacks_weight(const TreeModule& module, const FrontModule& front) const {
    return std::ranges::any_of(module.weights, [&](size_t i) {
      return std::ranges::count(front.tensors, last_name(tree_.model.weights[i].name), &Weight::name) == 0;
    });
  }

  // The graph may read a weight outside the calls of its module. It then gets the present tensor of that
  // name.
  void compare_weights(const TreeModule& module, const FrontModule* front) {
    for (const size_t i : module.weights) {
      const std::string_view name = last_name(tree_.model.weights[i].name);
      const Tensor* present = nullptr;
      for (size_t k = 0; front && k < front->tensors.size(); ++k) {
        if (front->tensors[k].name == name) present = &front->tensors[k].tensor;
      }
      if (present && is_handle_to(*present, weights_[i])) continue;
      if (tree_.is_borrowed[i] && !(front && is_part(module, *front))) continue;
      if (present) {
        changes_.substitutes.resize(weights_.size());
        changes_.substitutes[i] = *present;
      } else {
        changes_.absent.push_back(i);
      }
    }
  }

  // `front` is null if the module was removed. `is_bypassed` says that a module around this one is live.
  void compare_contents(const TreeModule& module, const FrontModule* front, bool is_bypassed) {
    compare_weights(module, front);
    for (size_t k = 0; k < module.children.size(); ++k) {
      const TreeModule& child = tree_.modules[module.children[k]];
      compare(child, find_front_child(front, last_name(child.path), k), is_bypassed);
    }
    const bool is_list = module.layer == "ModuleList" && module.has_called_parts;
    check(
        !is_list || is_bypassed || !front || front->children.size() <= module.children.size(),
        "'{}' has grown to {} modules, but the exported graph calls {}. Put several in the place of one with "
        "nn.Sequential, or change the model in PyTorch and export it again",
        module.path, front ? front->children.size() : 0, module.children.size());
  }

  void compare(const TreeModule& module, const FrontModule* front, bool is_bypassed) {
    const bool is_replaced =
        !front || !is_part(module, *front) || front->is_altered || must_chain(module, *front) ||
        (module.is_leaf_layer() && (has_new_weight(module, *front) || lacks_weight(module, *front)));
    const bool is_live = is_replaced || front->has_hooks;
    const bool has_own_mode = !is_live && module.has_modes && front->training != changes_.modes.training;
    if (!is_bypassed) {
      check(!module.is_in_block || !(is_live || (has_own_mode && tree_.model.training)),
            "'{}' is called inside torch.cond or a loop, where it cannot be replaced, hooked or given a mode "
            "of its own. Change a module around it",
            module.path);
      if (is_replaced && front && module.leaves_no_trace())
        changes_.untraced.emplace_back(module.path, front);
      if (has_own_mode) changes_.modes.in_other_mode.insert(module.path);
    }
    if (is_live && module.is_called) changes_.live[module.path] = {front, !is_replaced};
    compare_contents(module, front, is_bypassed || (is_live && module.is_called));
  }

  const ModuleTree& tree_;
  const TensorList& weights_;
  Changes changes_;
};

}  // namespace

Changes find_changes(const ModuleTree& tree, size_t scope, const FrontModule& front,
                     const TensorList& weights) {
  return ChangeFinder(tree, weights, front.training).find(scope, front);
}

}  // namespace taper::detail
