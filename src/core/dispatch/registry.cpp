// Looking operators up by name, among the built-in ones and those that users have added.
#include <algorithm>
#include <map>

#include "base/mutex.h"
#include "core/dispatch/op.h"

namespace taper::detail {
namespace {

// The table is global because every thread, and every model that is loaded, must see a user's operators.
constinit Mutex added_mutex;
std::map<std::string_view, const Op*>& added_by_name() {
  static auto& ops = *new std::map<std::string_view, const Op*>;  // Other threads may use it during exit.
  return ops;
}

}  // namespace

const Op* find_op(std::string_view name) {
  const auto ops = all_ops();
  const auto built_in = std::ranges::lower_bound(ops, name, {}, &Op::name);
  if (built_in != ops.end() && (*built_in)->name == name) return *built_in;
  const std::lock_guard lock(added_mutex);
  const auto added = added_by_name().find(name);
  return added == added_by_name().end() ? nullptr : added->second;
}

void add_op(const Op& op) {
  const std::lock_guard lock(added_mutex);
  added_by_name().emplace(op.name, &op);
}

std::vector<const Op*> added_ops() {
  const std::lock_guard lock(added_mutex);
  std::vector<const Op*> ops;
  for (const auto& [name, op] : added_by_name()) ops.push_back(op);
  return ops;
}

}  // namespace taper::detail
