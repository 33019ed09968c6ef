// The models of a server, and finding the one that a request names.
#pragma once

#include <taper/text.h>

#include <initializer_list>

#include "text/server/batcher.h"

namespace taper::text::server {

struct NamedModel {
  std::string id;  // What /v1/models lists. A request may also give the name of the export.
  Model model;
};

struct ServedModel : NamedModel {
  bool generates() const;

  std::unique_ptr<Batcher> batcher;  // For an embedder or a reranker.
};

class ServedModels {
 public:
  // Throws if two ids are equal, or if no route serves a model's task.
  explicit ServedModels(const std::vector<NamedModel>& models);

  const std::vector<ServedModel>& all() const { return models_; }
  const ServedModel& named(std::string_view name) const;
  // Returns the named model, which must have one of those tasks. A request needs no name if only one has.
  const ServedModel& choose(std::optional<std::string_view> name, std::initializer_list<Task> tasks) const;

 private:
  std::vector<ServedModel> models_;
};

}  // namespace taper::text::server
