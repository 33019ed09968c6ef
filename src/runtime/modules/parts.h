// Running a program whose tree of modules the user may have changed, and running one part of it.
//
// The model stays as it was exported. A module that was replaced or hooked is live: the graph is cut at its
// calls, the front end calls it as it would any module, and the nodes in between run compiled. A module's own
// mode needs no cut. Only saving makes one graph of it all, which flatten.h does.
#pragma once

#include "runtime/modules/route.h"

namespace taper::detail {

class Parts final : public SessionParts {
 public:
  // Returns the session's parts, which it makes on first use.
  static Parts& of(ProgramSession& session);
  explicit Parts(ProgramSession& session);

  const ModuleTree& tree();
  // Gives these modules the other mode than the session's, as a file may record. A front end takes over from
  // it.
  void set_saved_modes(std::set<std::string> in_other_mode);
  // The mode that a part starts in, when a front end makes it.
  bool starts_training(size_t module);
  // From now on, the front end's tree says what the program does.
  void set_front(std::shared_ptr<Front> front);
  std::shared_ptr<Front> front() const;

  // Runs the whole program as `root` shows it, but not the root's own hooks.
  Values run_root(const FrontModule& root, Values leaves, const TensorList& substitutes = {});
  // Runs one part on the tensors that its first call took, but not the part's own hooks.
  Values run_part(const FrontModule& part, TensorList arguments);

  // Makes the changed model the session's own, so that its new modules can be edited as the others are. It
  // does nothing unless a module or a weight has been replaced.
  void absorb_changes();

  Values run(Values leaves, const TensorList& substitutes, bool training) override;
  bool is_changed() override;
  std::optional<std::vector<Weight>> changed_weights() override;
  std::optional<Exported> changed_model() override;
  std::set<std::string> modules_in_other_mode() override;
  void apply_to_clone(ProgramSession& clone) override;
  void train(bool mode) override;
  void forget_model() override;
  void follow_model() override;

 private:
  // Which call of which module a route runs. The root has the empty path.
  struct Scope {
    auto operator<=>(const Scope&) const = default;

    std::string path;
    size_t occurrence = 0;
  };
  struct CachedRoute {
    std::string key;
    std::shared_ptr<const Route> route;
  };

  std::optional<FrontTree> describe() const;
  Changes changes_in(size_t scope, const FrontModule& module);
  Changes changes_in(const std::optional<FrontTree>& whole);
  Scope scope_for(size_t module, const TensorList& arguments);
  // Returns null if the graph of those modes has no call of the module.
  std::shared_ptr<const Route> route_for(const Scope& scope, const Changes& changes);
  Values run_changed(Changes changes, Values leaves, const TensorList& substitutes);
  Values run_route(const Route& route, const Changes& changes, Values inputs);
  void check_inputs(const Route& route, const Changes& changes, const Values& leaves);
  void check_weights(const Route& route, const Changes& changes, const Values& user_inputs);
  Values run_chain(const FrontModule& sequential, TensorList values) const;

  ProgramSession& session_;
  std::atomic<int> calls_in_progress_ = 0;
  bool is_absorbing_ = false;
  mutable Mutex mutex_;  // It guards the members below.
  std::shared_ptr<Front> front_;
  std::set<std::string> in_other_mode_;  // See set_saved_modes().
  std::unique_ptr<ModuleTree> tree_;
  std::map<Scope, std::list<CachedRoute>> routes_;  // The most recently used is first.
  // By the input of the signature, the shape that a replaced first layer last took in place of the example's.
  std::map<size_t, Shape> input_shapes_;
};

}  // namespace taper::detail
