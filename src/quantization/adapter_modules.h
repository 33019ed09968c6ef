// The modules inside a layer that hold the nodes of its LoRA adapter. Quantizing leaves them in floats.
#pragma once

#include <string_view>

namespace taper::detail {

inline constexpr const char* kDropoutModule = ".lora_dropout";
inline constexpr const char* kDownModule = ".lora_A";
inline constexpr const char* kUpModule = ".lora_B";

inline bool is_adapter_module(std::string_view name) {
  return name.ends_with(kDropoutModule) || name.ends_with(kDownModule) || name.ends_with(kUpModule);
}

}  // namespace taper::detail
