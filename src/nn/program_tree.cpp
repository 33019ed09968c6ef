// The C++ modules that show a loaded program as a tree. runtime/modules/front.h says how the runtime reads
// them.
#include "nn/module.h"
#include "runtime/inputs.h"
#include "runtime/modules/parts.h"
#include "runtime/modules/paths.h"

namespace taper::detail {

struct PartLink {
  // The session holds the tree, so a part cannot hold the session.
  std::weak_ptr<ProgramSession> session;
  std::string path;
  std::optional<size_t> index;  // In the ModuleTree, for as long as the model has the module.
};

namespace {

using nn::Module;

const Module& module_of(const FrontModule& module) { return *static_cast<const Module*>(module.object); }

FrontModule describe_module(std::string name, const Module& module, const ProgramSession& session,
                            std::list<Module>& kept) {
  const ModuleImpl& own = module.impl_();
  FrontModule result{std::move(name), &kept.emplace_back(module)};
  if (own.part && own.part->session.lock().get() == &session) result.part = own.part->index;
  result.training = own.training;
  result.has_hooks = !own.pre_hooks.empty() || !own.hooks.empty();
  static_assert(static_cast<int>(ModuleImpl::Kind::transient_buffer) ==
                static_cast<int>(Weight::Kind::transient_buffer));
  for (const auto& [tensor_name, tensor, kind] : own.tensors) {
    if (tensor.defined()) result.tensors.push_back({tensor_name, static_cast<Weight::Kind>(kind), tensor});
  }
  if (own.program) {
    for (const auto& [path, tensor] : own.program->named_parameters())
      result.tensors.push_back({path, Weight::Kind::parameter, tensor});
    for (const auto& [path, tensor] : own.program->named_buffers())
      result.tensors.push_back({path, Weight::Kind::buffer, tensor});
  }
  for (const auto& [child_name, child] : own.children)
    result.children.push_back(describe_module(child_name, child, session, kept));
  return result;
}

FrontTree describe_tree(const Module& module, const ProgramSession& session) {
  auto kept = std::make_shared<std::list<Module>>();
  FrontModule root = describe_module("", module, session, *kept);
  return {std::move(root), std::move(kept)};
}

std::shared_ptr<ProgramSession> session_of(const PartLink& link) {
  std::shared_ptr<ProgramSession> session = link.session.lock();
  check(session != nullptr, "'{}' is a part of a program that no longer exists. Keep the Program", link.path);
  return session;
}

TensorList forward_part(const Module& self, const std::vector<nn::Argument>& arguments) {
  const PartLink& link = *self.impl_().part;
  const std::shared_ptr<ProgramSession> session = session_of(link);
  const FrontTree tree = describe_tree(self, *session);
  Parts& parts = Parts::of(*session);
  TensorList tensors = flatten_arguments(arguments);
  if (link.path.empty()) return as_tensors(parts.run_root(tree.root, leaves_for(*session, tensors)));
  std::erase_if(tensors, [](const Tensor& t) { return !t.defined(); });
  return as_tensors(parts.run_part(tree.root, std::move(tensors)));
}

class ModuleFront final : public Front {
 public:
  explicit ModuleFront(const std::shared_ptr<ProgramSession>& session) : session_(session) { follow_model(); }

  const Module& root() const { return parts_.at("").module; }

  std::optional<FrontTree> describe() const override { return describe_tree(root(), *session_.lock()); }
  void train(bool mode) const override { root().train(mode); }
  void refresh(bool absorbs_changes) const override {
    if (absorbs_changes) keep_parts_in_place();
    follow_model();
  }

  TensorList call(const FrontModule& module, const TensorList& arguments) const override {
    const bool takes_first = module_of(module).layer_name() == "Identity" && !arguments.empty();
    return module_of(module).call({arguments.begin(), takes_first ? arguments.begin() + 1 : arguments.end()});
  }
  void set_training(const FrontModule& module, bool training) const override {
    module_of(module).impl_().training = training;
  }
  std::string type_of(const FrontModule& module) const override {
    const std::string& layer = module_of(module).layer_name();
    return layer.empty() ? "" : "torch.nn.modules." + layer;
  }

  std::shared_ptr<void> watch(const FrontModule& module, std::function<void(bool)> listener) const override {
    const auto notify = [listener = std::move(listener)](bool is_entering) {
      listener(is_entering);
      return TensorList();
    };
    const Module& watched = module_of(module);
    const std::array hooks{
      watched.register_forward_pre_hook([notify](const TensorList&) { return notify(true); }),
      watched.register_forward_hook(
          [notify](const TensorList&, const TensorList&) { return notify(false); })};
    return {nullptr, [hooks](void* /*none*/) {
              for (const nn::ModuleHook& hook : hooks) hook.remove();
            }};
  }

 private:
  // A part, and the weights and children that the model gave it.
  struct Part {
    Module module;
    std::map<std::string, Tensor> tensors;
    std::map<std::string, const ModuleImpl*> children;
  };

  Part& part_for(const TreeModule& exported, bool training) const {
    const auto [entry, is_new] = parts_.try_emplace(exported.path);
    ModuleImpl& own = entry->second.module.impl_();
    if (!is_new) return entry->second;
    own.part = std::make_shared<PartLink>(PartLink{session_, exported.path, std::nullopt});
    own.forward = &forward_part;
    own.training = training;
    own.layer_name = exported.layer;
    if (exported.path.empty())
      own.before_train = [link = own.part](bool mode) { session_of(*link)->set_training(mode); };
    return entry->second;
  }

  // Whatever the user has put in the place of a weight or a child stays.
  static void follow(Part& part, const TreeModule& exported, const ModuleTree& tree,
                     const ProgramSession& session, FunctionRef<const Module&(size_t)> module_at) {
    ModuleImpl& own = part.module.impl_();
    const Part old = std::exchange(part, {part.module, {}, {}});
    const auto is_old_tensor = [&](const ModuleImpl::NamedTensor& entry) {
      return old.tensors.contains(entry.name) && is_same(old.tensors.at(entry.name), entry.tensor);
    };
    const auto is_old_child = [&](const ModuleImpl::Child& entry) {
      return old.children.contains(entry.name) && old.children.at(entry.name) == &entry.module.impl_();
    };
    for (const size_t index : exported.weights) {
      const Weight& weight = tree.model.weights[index];
      const std::string name(last_name(weight.name));
      part.tensors[name] = session.own_weights().handle(tree.first_tied[index]);
      const ModuleImpl::NamedTensor* present = own.find_tensor(name);
      if (!present || is_old_tensor(*present))
        own.set_tensor(name, part.tensors[name], static_cast<ModuleImpl::Kind>(weight.kind));
    }
    for (const size_t index : exported.children) {
      const std::string name(last_name(tree.modules[index].path));
      const Module& child = module_at(tree.modules[index].canonical);
      part.children[name] = &child.impl_();
      const Module* present = own.find_child(name);
      if (!present || is_old_child({name, *present})) own.set_child(name, child);
    }
    std::erase_if(own.tensors, [&](const auto& entry) {
      return is_old_tensor(entry) && !part.tensors.contains(entry.name);
    });
    std::erase_if(own.children, [&](const auto& entry) {
      return is_old_child(entry) && !part.children.contains(entry.name);
    });
  }

  // Forgets each part that has left its place, and lets the model fill the others anew.
  void keep_parts_in_place() const {
    std::map<std::string, Part> kept;
    for (const auto& [path, module] : root().named_modules()) {
      const ModuleImpl& own = module.impl_();
      if (!parts_.contains(path) || &parts_.at(path).module.impl_() != &own) continue;
      Part& part = kept.emplace(path, Part{module, {}, {}}).first->second;
      for (const ModuleImpl::NamedTensor& entry : own.tensors) part.tensors[entry.name] = entry.tensor;
      for (const ModuleImpl::Child& entry : own.children) part.children[entry.name] = &entry.module.impl_();
    }
    for (const auto& [path, part] : parts_) part.module.impl_().part->index.reset();
    parts_ = std::move(kept);
  }

  void follow_model() const {
    const std::shared_ptr<ProgramSession> session = session_.lock();
    Parts& parts = Parts::of(*session);
    const ModuleTree& tree = parts.tree();
    for (const auto& [path, part] : parts_) part.module.impl_().part->index.reset();
    const auto part_at = [&](size_t index) -> Part& {
      return part_for(tree.modules[index], parts.starts_training(index));
    };
    for (size_t i = 0; i < tree.modules.size(); ++i) {
      if (tree.modules[i].canonical != i) continue;
      part_at(i).module.impl_().part->index = i;
      follow(part_at(i), tree.modules[i], tree, *session,
             [&](size_t child) -> const Module& { return part_at(child).module; });
    }
  }

  std::weak_ptr<ProgramSession> session_;
  mutable std::map<std::string, Part> parts_;  // By path.
};

Module root_of(const std::shared_ptr<ProgramSession>& session) {
  Parts& parts = Parts::of(*session);
  if (!parts.front()) parts.set_front(std::make_shared<ModuleFront>(session));
  const auto front = std::dynamic_pointer_cast<ModuleFront>(parts.front());
  check(front != nullptr, "{}: the program's tree of modules belongs to Python", session->path());
  return front->root();
}

}  // namespace
}  // namespace taper::detail

namespace taper {

nn::Module Program::get_submodule(std::string_view name) const {
  return detail::root_of(shared_).get_submodule(name);
}

std::vector<std::pair<std::string, nn::Module>> Program::named_modules() const {
  return detail::root_of(shared_).named_modules();
}

std::vector<std::pair<std::string, nn::Module>> Program::named_children() const {
  return detail::root_of(shared_).named_children();
}

void Program::set_submodule(std::string_view name, const nn::Module& module) const {
  detail::root_of(shared_).set_submodule(name, module);
}

}  // namespace taper
