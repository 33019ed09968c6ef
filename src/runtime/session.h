// A session is what stands behind a Program. It owns a mode and a state, and runs the model on them.
//
// Other jobs are functions of a session: loading.h makes one, inputs.h prepares its inputs, moving.h takes it
// to another device, editing.h gives it another model, and saving.h writes it to a file.
#pragma once

#include <taper/program.h>

#include <atomic>
#include <mutex>

#include "compiler/plan/executor.h"
#include "runtime/session_parts.h"
#include "runtime/weights/session_weights.h"

namespace taper::detail {

class ProgramSession {
 public:
  // Starts with the model's own mode, and with the state as it was loaded.
  explicit ProgramSession(std::shared_ptr<SharedProgram> shared);
  ProgramSession(const ProgramSession&) = delete;
  ProgramSession& operator=(const ProgramSession&) = delete;
  ~ProgramSession();

  // Returns a session with a copy of this one's mode and state. It shares everything else.
  std::shared_ptr<ProgramSession> clone() const;
  bool has_clones() const { return shared_.use_count() > 1; }

  // Runs the model. `leaves` has one value for each of the signature's inputs, constants included.
  // `substitutes` is empty, or is a list from SessionWeights::substitutes_for().
  Values run(Values leaves, const TensorList& substitutes = {}) {
    return run(std::move(leaves), substitutes, is_training_);
  }
  // Runs the model in a given mode. A caller that also reads the mode's signature needs this, as another
  // thread may switch the mode in between.
  Values run(Values leaves, const TensorList& substitutes, bool training) {
    if (SessionParts* own = parts()) return own->run(std::move(leaves), substitutes, training);
    return run_model(std::move(leaves), substitutes, training);
  }
  // Runs the model itself, whatever the user has changed in its tree of modules.
  Values run_model(Values leaves, const TensorList& substitutes, bool training);
  // Optimizes the model for the present mode and packs its weights, so that the first run need not. It must
  // come before any other use of the weights. `optimized` is a file's cached graph, if that suits this
  // session.
  void prepare(std::optional<Graph> optimized);
  // What a call in eval mode runs, with the present weights and outside any autocast block.
  std::shared_ptr<Executable> executable_for_eval() const;
  // Describes the plans for the example inputs.
  PlanSummary plan() const;

  bool is_training() const { return is_training_; }
  void set_training(bool training);
  // The signature of the present mode.
  const Signature& signature() const;

  // The present value of each of model().weights.
  const TensorList& weights() const { return weights_.values(); }
  SessionWeights& own_weights() { return weights_; }
  const SessionWeights& own_weights() const { return weights_; }

  // Extra state is tensors that belong to the session but are not weights of the model, such as a key-value
  // cache that is passed as an input. A clone gets copies, reset() drops them, and they move with the
  // session. They are not saved.
  TensorDict extra_state() const;
  void set_extra_state(TensorDict tensors);

  // Puts the state back as it was loaded.
  void reset();
  // While the lock is held, no run writes the state.
  std::unique_lock<Mutex> lock_state() const { return std::unique_lock(state_mutex_); }

  Device device() const;
  // Continues on `device`, where `weights` are copies of weights(). The caller holds lock_state().
  void rebind(Device device, const TensorList& weights);
  // Continues with another model, for whose weights the user holds `handles`. See replace_model().
  void adopt(std::shared_ptr<SharedProgram> shared, const TensorList& handles);

  // The session's tree of modules. It is null until runtime/modules/parts.h has made it.
  SessionParts* parts() const { return parts_.load(std::memory_order_acquire); }
  // It does nothing if another thread came first.
  void set_parts(std::unique_ptr<SessionParts> made) {
    SessionParts* none = nullptr;
    if (parts_.compare_exchange_strong(none, made.get())) owned_parts_ = std::move(made);
  }

  const SharedProgram& shared() const { return *shared_; }
  const Exported& model() const { return shared_->model; }
  const std::string& path() const { return shared_->path; }
  bool is_optimized() const { return shared_->optimize; }

  // The maximum number of threads for a run, or 0 for the process's number.
  std::atomic<int> threads = 0;

 private:
  ProgramSession(const ProgramSession& other, ExecutableCache::InUse executables);

  void drop_executables();
  std::shared_ptr<Executable> executable(const ExecutableKey& key, const TensorList& substitutes,
                                         Executable::Options options) const;
  void prepare_for_gradients(const Values& inputs, const TensorList& substitutes, bool training) const;
  Values run_on_shapes(const Values& inputs, const TensorList& substitutes, const ExecutableKey& key) const;

  std::shared_ptr<SharedProgram> shared_;
  SessionWeights weights_;
  mutable ExecutableCache::InUse executables_;
  mutable ExecutableCache::Recent recent_executables_;
  std::atomic<bool> is_training_;
  mutable Mutex state_mutex_;
  TensorDict extra_state_;
  mutable Mutex extra_state_mutex_;
  std::unique_ptr<SessionParts> owned_parts_;
  std::atomic<SessionParts*> parts_ = nullptr;
};

// Runs a graph on the shapes of its arguments. A tensor that has data keeps it, and keeps its gradient.
Values interpret_on_shapes(Graph graph, Values arguments, std::optional<DType> precision);

}  // namespace taper::detail
