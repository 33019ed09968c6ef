// What the core knows of fake devices. Their back end is in backends/fake, and only a program that makes a
// FakeTensorMode links it.
#pragma once

#include "core/backend.h"

namespace taper::detail {

// Must be called before a fake device is named.
void install_fake_backends(Backend& cpu, Backend& gpu);

// Raises the Error for code that needs a fake tensor's values.
[[noreturn]] void fail_fake_values();

}  // namespace taper::detail
