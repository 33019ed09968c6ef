#include "runtime/modules/front.h"

#include "runtime/modules/paths.h"

namespace taper::detail {

void for_front_modules(const FrontModule& module, const std::string& path,
                       FunctionRef<void(const FrontModule&, const std::string&)> body) {
  body(module, path);
  for (const FrontModule& child : module.children)
    for_front_modules(child, child_path(path, child.name), body);
}

std::vector<Weight> named_weights_of(const FrontModule& module) {
  std::vector<Weight> weights;
  for_front_modules(module, "", [&](const FrontModule& owner, const std::string& path) {
    for (const Weight& weight : owner.tensors)
      weights.emplace_back(weight).name = child_path(path, weight.name);
  });
  return weights;
}

ModeScope::ModeScope(const Front& front, const FrontModule& module, bool training) : front_(front) {
  for_front_modules(module, "", [&](const FrontModule& inner, const std::string& /*path*/) {
    if (inner.training != training) switched_.push_back(&inner);
  });
  for (const FrontModule* inner : switched_) front.set_training(*inner, training);
}

ModeScope::~ModeScope() {
  for (const FrontModule* inner : switched_) front_.set_training(*inner, inner->training);
}

}  // namespace taper::detail
