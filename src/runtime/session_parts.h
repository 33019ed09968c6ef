// What a session asks of its tree of modules, once a user has asked for that tree.
//
// This is an interface so that a program which only runs links none of runtime/modules.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

class ProgramSession;

class SessionParts {
 public:
  SessionParts() = default;
  SessionParts(const SessionParts&) = delete;
  SessionParts& operator=(const SessionParts&) = delete;
  virtual ~SessionParts() = default;

  // Runs the program as ProgramSession::run() does, with whatever the user has changed.
  virtual Values run(Values leaves, const TensorList& substitutes, bool training) = 0;
  // Whether a module has been replaced or hooked, or is in a mode of its own.
  virtual bool is_changed() = 0;
  // Returns all parameters and buffers of the tree, unless they are still those of the model.
  virtual std::optional<std::vector<Weight>> changed_weights() = 0;
  // Returns one model that computes what the tree does, unless the session's own model still does. Its
  // weights are the user's tensors.
  virtual std::optional<Exported> changed_model() = 0;
  // The modules of the session's own model whose mode makes a difference, and is not the session's.
  virtual std::set<std::string> modules_in_other_mode() = 0;
  // Gives a clone of the session the same changes.
  virtual void apply_to_clone(ProgramSession& clone) = 0;

  // Sets the mode of every module.
  virtual void train(bool mode) = 0;
  // These two come before and after a change of the session's model or device.
  virtual void forget_model() = 0;
  virtual void follow_model() = 0;
};

}  // namespace taper::detail
