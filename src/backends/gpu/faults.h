// Faults: errors that a kernel finds, such as an index out of range. A trap would lose the device's whole
// context, so the kernel skips the bad access, and writes the first fault to four words that each thread has
// on the device. The host reads those words afterwards, and raises the Error.
#pragma once

#include "base/function_ref.h"
#include "core/tensor.h"

namespace taper::detail::gpu {

// The code, never 0, that a kernel writes to the first word. `pattern` is the error's message, with up to
// three fields for the other words.
int64_t fault_code(Error::Kind kind, const char* pattern);

// Returns this thread's words on the device, and notes that a kernel may write them.
const Tensor& expect_fault(Device device);
// The devices whose words this thread has yet to read.
std::vector<Device>& expected_faults();
// The address of this thread's words, which are created if need be.
std::byte* fault_address(Device device);
// Waits for the kernels that may have failed, and raises the first error.
void raise_faults();

// Runs `call`, and then raises any fault of its kernels. Inside another such call, or with the setting
// `defer_errors`, the fault is left for later.
void with_faults_raised(FunctionRef<void()> call);

}  // namespace taper::detail::gpu
