// The part of MIOpen that Taper calls. This is its immediate mode, which lists solutions without timing them.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

struct MiopenApi {
  static constexpr int kSuccess = 0;           // miopenStatusSuccess
  static constexpr int kFloat16 = 0;           // miopenHalf
  static constexpr int kFloat32 = 1;           // miopenFloat
  static constexpr int kBFloat16 = 5;          // miopenBFloat16
  static constexpr int kPlainConvolution = 0;  // miopenConvolution
  static constexpr int kFft = 2;               // miopenConvolutionAlgoFFT
  static constexpr int kWinograd = 3;          // miopenConvolutionAlgoWinograd
  static constexpr int kMathType = 3;          // MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE. Since ROCm 7.
  static constexpr int kTf32Math = 0;          // miopenMathDefault. Since ROCm 7.

  // miopenConvSolution_t
  struct Solution {
    float time;
    size_t workspace_size;
    uint64_t solution_id;
    int algorithm;
  };

  // After the handle, each function takes four descriptors: the weight (or, for the weight's gradient, the
  // output's gradient), the input, the convolution and the result.
  using SolutionCount = int(Handle, Handle, Handle, Handle, Handle, size_t*);
  using Solutions = int(Handle, Handle, Handle, Handle, Handle, size_t, size_t*, void*);
  using WorkspaceSize = int(Handle, Handle, Handle, Handle, Handle, uint64_t, size_t*);
  using Run = int(Handle, Handle, const void*, Handle, const void*, Handle, Handle, void*, void*, size_t,
                  uint64_t);

  Library library;
  Function<int(Handle*)> create{library, "miopenCreate"};
  Function<int(Handle, Handle)> set_stream{library, "miopenSetStream"};
  Function<int(Handle*)> create_tensor{library, "miopenCreateTensorDescriptor"};
  Function<int(Handle, int, int, const int*, const int*)> set_tensor{library, "miopenSetTensorDescriptor"};
  Function<int(Handle)> destroy_tensor{library, "miopenDestroyTensorDescriptor"};
  Function<int(Handle*)> create_convolution{library, "miopenCreateConvolutionDescriptor"};
  Function<int(Handle, int, const int*, const int*, const int*, int)> init_convolution{
    library, "miopenInitConvolutionNdDescriptor"};
  Function<int(Handle, int)> set_groups{library, "miopenSetConvolutionGroupCount"};
  Function<int(Handle, int, int)> set_attribute{library, "miopenSetConvolutionAttribute"};
  Function<int(Handle)> destroy_convolution{library, "miopenDestroyConvolutionDescriptor"};

  Function<SolutionCount> forward_solution_count{library, "miopenConvolutionForwardGetSolutionCount"};
  Function<Solutions> forward_solutions{library, "miopenConvolutionForwardGetSolution"};
  Function<WorkspaceSize> forward_workspace_size{library, "miopenConvolutionForwardGetSolutionWorkspaceSize"};
  Function<Run> forward{library, "miopenConvolutionForwardImmediate"};
  Function<SolutionCount> backward_weights_solution_count{library,
                                                          "miopenConvolutionBackwardWeightsGetSolutionCount"};
  Function<Solutions> backward_weights_solutions{library, "miopenConvolutionBackwardWeightsGetSolution"};
  Function<WorkspaceSize> backward_weights_workspace_size{
    library, "miopenConvolutionBackwardWeightsGetSolutionWorkspaceSize"};
  Function<Run> backward_weights{library, "miopenConvolutionBackwardWeightsImmediate"};
};

}  // namespace taper::detail::gpu
