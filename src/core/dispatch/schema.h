// Reading a schema at run time, for the operators that users define.
#pragma once

#include <deque>

#include "core/dispatch/op.h"

namespace taper::detail {

// A parsed schema. It cannot be copied, because `name` and `parameters` point into `text` and `defaults`.
struct Schema {
  explicit Schema(std::string source);
  Schema(const Schema&) = delete;
  Schema& operator=(const Schema&) = delete;

  std::string text;
  std::string_view name;
  std::vector<Parameter> parameters;
  Returns returns = Returns::nothing;
  std::deque<Value> defaults;
};

}  // namespace taper::detail
