// The part of cuDNN 9 that Taper calls. This is its graph (or "backend") API, in which every object is a
// descriptor: it is created, given attributes, and then finalized.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

struct CudnnApi {
  static constexpr int kSuccess = 0;  // CUDNN_STATUS_SUCCESS

  // Kinds of descriptors.
  static constexpr int kTensor = 17;      // CUDNN_BACKEND_TENSOR_DESCRIPTOR
  static constexpr int kConvolution = 1;  // CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR
  static constexpr int kForwardOp = 10;   // CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR
  static constexpr int kBackwardFilterOp =
      11;                                  // CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR
  static constexpr int kPointwise = 0;     // CUDNN_BACKEND_POINTWISE_DESCRIPTOR
  static constexpr int kPointwiseOp = 13;  // CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR
  static constexpr int kMatmul = 18;       // CUDNN_BACKEND_MATMUL_DESCRIPTOR
  static constexpr int kMatmulOp = 19;     // CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR
  static constexpr int kReduction = 21;    // CUDNN_BACKEND_REDUCTION_DESCRIPTOR
  static constexpr int kReductionOp = 22;  // CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR
  static constexpr int kGraph = 15;        // CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR
  static constexpr int kHeuristics = 4;    // CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR
  static constexpr int kEngineConfig = 3;  // CUDNN_BACKEND_ENGINECFG_DESCRIPTOR
  static constexpr int kEngine = 2;        // CUDNN_BACKEND_ENGINE_DESCRIPTOR
  static constexpr int kPlan = 5;          // CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR
  static constexpr int kVariantPack = 16;  // CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR

  // The descriptors' attributes.
  static constexpr int kTensorAlignment = 900;    // CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT
  static constexpr int kTensorType = 901;         // CUDNN_ATTR_TENSOR_DATA_TYPE
  static constexpr int kTensorShape = 902;        // CUDNN_ATTR_TENSOR_DIMENSIONS
  static constexpr int kTensorStrides = 903;      // CUDNN_ATTR_TENSOR_STRIDES
  static constexpr int kTensorId = 906;           // CUDNN_ATTR_TENSOR_UNIQUE_ID
  static constexpr int kTensorIsVirtual = 907;    // CUDNN_ATTR_TENSOR_IS_VIRTUAL
  static constexpr int kTensorIsByValue = 908;    // CUDNN_ATTR_TENSOR_IS_BY_VALUE
  static constexpr int kConvComputeType = 100;    // CUDNN_ATTR_CONVOLUTION_COMP_TYPE
  static constexpr int kConvMode = 101;           // CUDNN_ATTR_CONVOLUTION_CONV_MODE
  static constexpr int kConvDilation = 102;       // CUDNN_ATTR_CONVOLUTION_DILATIONS
  static constexpr int kConvStride = 103;         // CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES
  static constexpr int kConvPostPadding = 104;    // CUDNN_ATTR_CONVOLUTION_POST_PADDINGS
  static constexpr int kConvPrePadding = 105;     // CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS
  static constexpr int kConvSpatialDims = 106;    // CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS
  static constexpr int kForwardAlpha = 700;       // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA
  static constexpr int kForwardBeta = 701;        // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA
  static constexpr int kForwardConv = 702;        // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC
  static constexpr int kForwardW = 703;           // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W
  static constexpr int kForwardX = 704;           // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X
  static constexpr int kForwardY = 705;           // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y
  static constexpr int kBwdFilterAlpha = 712;     // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA
  static constexpr int kBwdFilterBeta = 713;      // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA
  static constexpr int kBwdFilterConv = 714;      // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC
  static constexpr int kBwdFilterDw = 715;        // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW
  static constexpr int kBwdFilterX = 716;         // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X
  static constexpr int kBwdFilterDy = 717;        // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY
  static constexpr int kPointwiseMode = 0;        // CUDNN_ATTR_POINTWISE_MODE
  static constexpr int kPointwiseType = 1;        // CUDNN_ATTR_POINTWISE_MATH_PREC
  static constexpr int kPointwiseAxis = 9;        // CUDNN_ATTR_POINTWISE_AXIS
  static constexpr int kPointwiseDesc = 750;      // CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR
  static constexpr int kPointwiseX = 751;         // CUDNN_ATTR_OPERATION_POINTWISE_XDESC
  static constexpr int kPointwiseB = 752;         // CUDNN_ATTR_OPERATION_POINTWISE_BDESC
  static constexpr int kPointwiseT = 758;         // CUDNN_ATTR_OPERATION_POINTWISE_TDESC
  static constexpr int kPointwiseY = 753;         // CUDNN_ATTR_OPERATION_POINTWISE_YDESC
  static constexpr int kPointwiseAlpha1 = 754;    // CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1
  static constexpr int kPointwiseAlpha2 = 755;    // CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2
  static constexpr int kMatmulType = 1500;        // CUDNN_ATTR_MATMUL_COMP_TYPE
  static constexpr int kMatmulA = 1520;           // CUDNN_ATTR_OPERATION_MATMUL_ADESC
  static constexpr int kMatmulB = 1521;           // CUDNN_ATTR_OPERATION_MATMUL_BDESC
  static constexpr int kMatmulC = 1522;           // CUDNN_ATTR_OPERATION_MATMUL_CDESC
  static constexpr int kMatmulDesc = 1523;        // CUDNN_ATTR_OPERATION_MATMUL_DESC
  static constexpr int kReductionMode = 1600;     // CUDNN_ATTR_REDUCTION_OPERATOR
  static constexpr int kReductionType = 1601;     // CUDNN_ATTR_REDUCTION_COMP_TYPE
  static constexpr int kReductionX = 1610;        // CUDNN_ATTR_OPERATION_REDUCTION_XDESC
  static constexpr int kReductionY = 1611;        // CUDNN_ATTR_OPERATION_REDUCTION_YDESC
  static constexpr int kReductionDesc = 1612;     // CUDNN_ATTR_OPERATION_REDUCTION_DESC
  static constexpr int kGraphHandle = 800;        // CUDNN_ATTR_OPERATIONGRAPH_HANDLE
  static constexpr int kGraphOperations = 801;    // CUDNN_ATTR_OPERATIONGRAPH_OPS
  static constexpr int kHeuristicsMode = 200;     // CUDNN_ATTR_ENGINEHEUR_MODE
  static constexpr int kHeuristicsGraph = 201;    // CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH
  static constexpr int kHeuristicsResults = 202;  // CUDNN_ATTR_ENGINEHEUR_RESULTS
  static constexpr int kConfigEngine = 300;       // CUDNN_ATTR_ENGINECFG_ENGINE
  static constexpr int kEngineNotes = 1303;       // CUDNN_ATTR_ENGINE_NUMERICAL_NOTE
  static constexpr int kPlanHandle = 400;         // CUDNN_ATTR_EXECUTION_PLAN_HANDLE
  static constexpr int kPlanConfig = 401;         // CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG
  static constexpr int kPlanWorkspace = 402;      // CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE
  static constexpr int kPackIds = 1000;           // CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS
  static constexpr int kPackAddresses = 1001;     // CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS
  static constexpr int kPackWorkspace = 1003;     // CUDNN_ATTR_VARIANT_PACK_WORKSPACE

  // The attributes' types.
  static constexpr int kAsHandle = 0;          // CUDNN_TYPE_HANDLE
  static constexpr int kAsDataType = 1;        // CUDNN_TYPE_DATA_TYPE
  static constexpr int kAsBool = 2;            // CUDNN_TYPE_BOOLEAN
  static constexpr int kAsInt64 = 3;           // CUDNN_TYPE_INT64
  static constexpr int kAsFloat = 4;           // CUDNN_TYPE_FLOAT
  static constexpr int kAsDouble = 5;          // CUDNN_TYPE_DOUBLE
  static constexpr int kAsAddress = 6;         // CUDNN_TYPE_VOID_PTR
  static constexpr int kAsConvMode = 7;        // CUDNN_TYPE_CONVOLUTION_MODE
  static constexpr int kAsHeuristicsMode = 8;  // CUDNN_TYPE_HEUR_MODE
  static constexpr int kAsNote = 11;           // CUDNN_TYPE_NUMERICAL_NOTE
  static constexpr int kAsPointwiseMode = 14;  // CUDNN_TYPE_POINTWISE_MODE
  static constexpr int kAsDescriptor = 15;     // CUDNN_TYPE_BACKEND_DESCRIPTOR
  static constexpr int kAsReductionMode = 18;  // CUDNN_TYPE_REDUCTION_OPERATOR_TYPE

  // Values of the attributes that are enumerations.
  static constexpr int kFloat32 = 0;           // CUDNN_DATA_FLOAT
  static constexpr int kFloat64 = 1;           // CUDNN_DATA_DOUBLE
  static constexpr int kFloat16 = 2;           // CUDNN_DATA_HALF
  static constexpr int kBFloat16 = 9;          // CUDNN_DATA_BFLOAT16
  static constexpr int kInt32 = 4;             // CUDNN_DATA_INT32
  static constexpr int kBool = 11;             // CUDNN_DATA_BOOLEAN
  static constexpr int kCrossCorrelation = 1;  // CUDNN_CROSS_CORRELATION
  static constexpr int kModeA = 3;             // CUDNN_HEUR_MODE_A
  static constexpr int kModeFallback = 2;      // CUDNN_HEUR_MODE_FALLBACK
  static constexpr int kUsesTensorCores = 0;   // CUDNN_NUMERICAL_NOTE_TENSOR_CORE
  static constexpr int kDowncastsInputs = 1;   // CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS
  static constexpr int kUsesFft = 3;           // CUDNN_NUMERICAL_NOTE_FFT
  static constexpr int kUsesWinograd = 5;      // CUDNN_NUMERICAL_NOTE_WINOGRAD
  static constexpr int kSum = 0;               // CUDNN_REDUCE_TENSOR_ADD
  static constexpr int kMaximum = 3;           // CUDNN_REDUCE_TENSOR_MAX
  static constexpr int kAdd = 0;               // CUDNN_POINTWISE_ADD
  static constexpr int kSub = 9;               // CUDNN_POINTWISE_SUB
  static constexpr int kMul = 1;               // CUDNN_POINTWISE_MUL
  static constexpr int kDiv = 6;               // CUDNN_POINTWISE_DIV
  static constexpr int kExp = 13;              // CUDNN_POINTWISE_EXP
  static constexpr int kLog = 15;              // CUDNN_POINTWISE_LOG
  static constexpr int kGreaterEqual = 303;    // CUDNN_POINTWISE_CMP_GE
  static constexpr int kIndex = 501;           // CUDNN_POINTWISE_GEN_INDEX
  static constexpr int kSelect = 601;          // CUDNN_POINTWISE_BINARY_SELECT

  Library library;
  Function<size_t()> version{library, "cudnnGetVersion"};
  Function<int(Handle*)> create{library, "cudnnCreate"};
  Function<int(Handle, Handle)> set_stream{library, "cudnnSetStream"};
  Function<int(int, Handle*)> create_descriptor{library, "cudnnBackendCreateDescriptor"};
  Function<int(Handle, int, int, int64_t, const void*)> set_attribute{library, "cudnnBackendSetAttribute"};
  Function<int(Handle)> finalize{library, "cudnnBackendFinalize"};
  Function<int(Handle, int, int, int64_t, int64_t*, void*)> get_attribute{library,
                                                                          "cudnnBackendGetAttribute"};
  Function<int(Handle)> destroy_descriptor{library, "cudnnBackendDestroyDescriptor"};
  Function<int(Handle, Handle, Handle)> execute{library, "cudnnBackendExecute"};
};

}  // namespace taper::detail::gpu
