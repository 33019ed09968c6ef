#include "text/server/served_models.h"

#include <algorithm>

#include "text/server/parameters.h"

namespace taper::text::server {

bool ServedModel::generates() const {
  return model.task() == Task::text_generation || model.task() == Task::text2text_generation;
}

ServedModels::ServedModels(const std::vector<NamedModel>& models) {
  for (const NamedModel& entry : models) {
    check(std::ranges::count(models, entry.id, &NamedModel::id) == 1,
          "two models are named '{}'. Give each its own name with --name", entry.id);
    const Task task = entry.model.task();
    const bool is_batched = task == Task::embedding || task == Task::reranking;
    models_.push_back({entry, is_batched ? std::make_unique<Batcher>(entry.model) : nullptr});
    check(is_batched || models_.back().generates() || task == Task::speech_to_text || task == Task::ctc,
          "'{}' is a model for {}, for which the server has no route", entry.id, task);
  }
}

const ServedModel& ServedModels::named(std::string_view name) const {
  std::vector<std::string> ids;
  for (const ServedModel& served : models_) {
    if (served.id == name) return served;
    ids.push_back(served.id);
  }
  const auto has_export_name = [&](const ServedModel& served) { return served.model.name() == name; };
  if (std::ranges::count_if(models_, has_export_name) == 1)
    return *std::ranges::find_if(models_, has_export_name);
  throw ApiError(404, format("there is no model {}. The server has: {}", excerpt(name), join(ids)),
                 "model_not_found", "model");
}

const ServedModel& ServedModels::choose(std::optional<std::string_view> name,
                                        std::initializer_list<Task> tasks) const {
  const auto fits = [&](const ServedModel& served) {
    return std::ranges::count(tasks, served.model.task()) > 0;
  };
  if (name && !name->empty()) {
    const ServedModel& served = named(*name);
    if (fits(served)) return served;
    throw ApiError(400,
                   format("'{}' is a model for {}, and this route needs one for {}", served.id,
                          served.model.task(), join(tasks, " or ")),
                   "model_not_supported", "model");
  }
  const auto count = std::ranges::count_if(models_, fits);
  if (count > 1) JsonParameters::refuse_missing("model");
  if (count == 1) return *std::ranges::find_if(models_, fits);
  throw ApiError(404, format("the server has no model for {}", join(tasks, " or ")), "model_not_found",
                 "model");
}

}  // namespace taper::text::server
