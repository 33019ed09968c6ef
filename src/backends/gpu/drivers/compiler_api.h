// The parts of NVRTC and hipRTC that Taper calls, and of AMD's code object manager (comgr), on which hipRTC
// is built.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

struct CompilerApi : PairedApi {
  static constexpr int kSuccess = 0;  // NVRTC_SUCCESS, HIPRTC_SUCCESS

  Function<int(Handle*, const char*, const char*, int, const char**, const char**)> create_program{
    library, either("nvrtcCreateProgram", "hiprtcCreateProgram")};
  Function<int(Handle*)> destroy_program{library, either("nvrtcDestroyProgram", "hiprtcDestroyProgram")};
  Function<int(Handle, int, const char**)> compile{library,
                                                   either("nvrtcCompileProgram", "hiprtcCompileProgram")};
  Function<const char*(int)> error_text{library, either("nvrtcGetErrorString", "hiprtcGetErrorString")};
  Function<int(Handle, size_t*)> log_size{library,
                                          either("nvrtcGetProgramLogSize", "hiprtcGetProgramLogSize")};
  Function<int(Handle, char*)> log{library, either("nvrtcGetProgramLog", "hiprtcGetProgramLog")};
  Function<int(Handle, size_t*)> binary_size{library, either("nvrtcGetCUBINSize", "hiprtcGetCodeSize")};
  Function<int(Handle, char*)> binary{library, either("nvrtcGetCUBIN", "hiprtcGetCode")};
  Function<int(Handle, size_t*)> ptx_size{library, "nvrtcGetPTXSize"};
  Function<int(Handle, char*)> ptx{library, "nvrtcGetPTX"};
  Function<int(int*, int*)> version{library, "nvrtcVersion"};
  Function<int(int*)> architecture_count{library, "nvrtcGetNumSupportedArchs"};
  Function<int(int*)> architectures{library, "nvrtcGetSupportedArchs"};
};

struct CodeObjectApi {
  static constexpr int kSuccess = 0;  // AMD_COMGR_STATUS_SUCCESS

  Library library;
  Function<int(size_t*)> architecture_count{library, "amd_comgr_get_isa_count"};
  Function<int(size_t, const char**)> architecture{library, "amd_comgr_get_isa_name"};
};

}  // namespace taper::detail::gpu
