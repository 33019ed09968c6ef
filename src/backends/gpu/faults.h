// Errors that a kernel finds, such as an index out of range. The first is written to a few words that each
// thread has on the device, and the kernel goes on without the bad access. The host reads them afterwards.
#pragma once

#include "base/function_ref.h"
#include "core/tensor.h"

namespace taper::detail::gpu {

// What a kernel writes first. It never is 0. The pattern has up to three fields, for the words after it.
int64_t fault_code(Error::Kind kind, const char* pattern);

// This thread's words. From now on they have to be read.
const Tensor& expect_fault(Device device);
// Those that have to be.
std::vector<Device>& expected_faults();
// Their address, for which it makes them.
std::byte* fault_address(Device device);
// Waits for the kernels that may have failed, and raises the first error.
void raise_faults();

// Runs a call, and unless it is inside another or errors are deferred, raises what its kernels found.
void with_faults_raised(FunctionRef<void()> call);

}  // namespace taper::detail::gpu
