// Giving a program an edited model, in place.
//
//   Exported model = editable_model(session);
//   ... change its graphs, and add or remove weights ...
//   replace_model(session, std::move(model));
#pragma once

#include "runtime/session.h"

namespace taper::detail {

// Returns a copy of the session's model, without its archive. The tensors of its weights are the user's
// handles, on the session's device. Those that are held only in packed form have no values until
// ProgramSession::weights() is called.
Exported editable_model(const ProgramSession& session);

// Makes the session run `model`, which is compiled by its next call. The mode stays. Each tensor of
// model.weights becomes the user's handle to that weight, with its identity, gradient and requires_grad, and
// is moved to the session's device. So an optimizer that holds a parameter goes on updating the program.
// Clones keep the old model. No call of the program may be in progress.
void replace_model(ProgramSession& session, Exported model);

// Adds a weight, and an input for it to the graph of each mode. Returns the index of both.
size_t add_weight(Exported& model, Weight weight);
// Removes the weights that `is_removed` chooses by their index, and their inputs. No node may read them.
void remove_weights(Exported& model, FunctionRef<bool(size_t)> is_removed);
// Returns the main graph, and then the graph of training mode if there is one.
std::vector<Graph*> graphs_of(Exported& model);
// Adds the operators of the model's graphs to its list of those that it needs.
void list_operators(Exported& model);

}  // namespace taper::detail
