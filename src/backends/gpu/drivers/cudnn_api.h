// The part of cuDNN 9 that Taper calls: its graph interface, in which everything is a descriptor with
// attributes.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

struct CudnnApi {
  static constexpr int kSuccess = 0;  // CUDNN_STATUS_SUCCESS

  // Kinds of descriptors.
  static constexpr int kTensor = 17;        // CUDNN_BACKEND_TENSOR_DESCRIPTOR
  static constexpr int kWindow = 1;         // CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR
  static constexpr int kConvolve = 10;      // CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR
  static constexpr int kCorrelate = 11;     // CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR
  static constexpr int kMapping = 0;        // CUDNN_BACKEND_POINTWISE_DESCRIPTOR
  static constexpr int kMap = 13;           // CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR
  static constexpr int kProduct = 18;       // CUDNN_BACKEND_MATMUL_DESCRIPTOR
  static constexpr int kMultiply = 19;      // CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR
  static constexpr int kReduction = 21;     // CUDNN_BACKEND_REDUCTION_DESCRIPTOR
  static constexpr int kReduce = 22;        // CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR
  static constexpr int kGraph = 15;         // CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR
  static constexpr int kAdvice = 4;         // CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR
  static constexpr int kConfiguration = 3;  // CUDNN_BACKEND_ENGINECFG_DESCRIPTOR
  static constexpr int kEngine = 2;         // CUDNN_BACKEND_ENGINE_DESCRIPTOR
  static constexpr int kPlan = 5;           // CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR
  static constexpr int kPack = 16;          // CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR

  // Their attributes.
  static constexpr int kTensorAlignment = 900;      // CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT
  static constexpr int kTensorType = 901;           // CUDNN_ATTR_TENSOR_DATA_TYPE
  static constexpr int kTensorShape = 902;          // CUDNN_ATTR_TENSOR_DIMENSIONS
  static constexpr int kTensorStrides = 903;        // CUDNN_ATTR_TENSOR_STRIDES
  static constexpr int kTensorId = 906;             // CUDNN_ATTR_TENSOR_UNIQUE_ID
  static constexpr int kTensorIsVirtual = 907;      // CUDNN_ATTR_TENSOR_IS_VIRTUAL
  static constexpr int kTensorIsNumber = 908;       // CUDNN_ATTR_TENSOR_IS_BY_VALUE
  static constexpr int kWindowType = 100;           // CUDNN_ATTR_CONVOLUTION_COMP_TYPE
  static constexpr int kWindowMode = 101;           // CUDNN_ATTR_CONVOLUTION_CONV_MODE
  static constexpr int kWindowDilation = 102;       // CUDNN_ATTR_CONVOLUTION_DILATIONS
  static constexpr int kWindowStride = 103;         // CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES
  static constexpr int kWindowAfter = 104;          // CUDNN_ATTR_CONVOLUTION_POST_PADDINGS
  static constexpr int kWindowBefore = 105;         // CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS
  static constexpr int kWindowRank = 106;           // CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS
  static constexpr int kConvolveAlpha = 700;        // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA
  static constexpr int kConvolveBeta = 701;         // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA
  static constexpr int kConvolveWindow = 702;       // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC
  static constexpr int kConvolveWeight = 703;       // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W
  static constexpr int kConvolveLarge = 704;        // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X
  static constexpr int kConvolveSmall = 705;        // CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y
  static constexpr int kCorrelateAlpha = 712;       // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA
  static constexpr int kCorrelateBeta = 713;        // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA
  static constexpr int kCorrelateWindow = 714;      // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC
  static constexpr int kCorrelateWeight = 715;      // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW
  static constexpr int kCorrelateLarge = 716;       // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X
  static constexpr int kCorrelateSmall = 717;       // CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY
  static constexpr int kMappingMode = 0;            // CUDNN_ATTR_POINTWISE_MODE
  static constexpr int kMappingType = 1;            // CUDNN_ATTR_POINTWISE_MATH_PREC
  static constexpr int kMappingAxis = 9;            // CUDNN_ATTR_POINTWISE_AXIS
  static constexpr int kMapMapping = 750;           // CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR
  static constexpr int kMapFirst = 751;             // CUDNN_ATTR_OPERATION_POINTWISE_XDESC
  static constexpr int kMapSecond = 752;            // CUDNN_ATTR_OPERATION_POINTWISE_BDESC
  static constexpr int kMapThird = 758;             // CUDNN_ATTR_OPERATION_POINTWISE_TDESC
  static constexpr int kMapResult = 753;            // CUDNN_ATTR_OPERATION_POINTWISE_YDESC
  static constexpr int kMapFirstFactor = 754;       // CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1
  static constexpr int kMapSecondFactor = 755;      // CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2
  static constexpr int kProductType = 1500;         // CUDNN_ATTR_MATMUL_COMP_TYPE
  static constexpr int kMultiplyLeft = 1520;        // CUDNN_ATTR_OPERATION_MATMUL_ADESC
  static constexpr int kMultiplyRight = 1521;       // CUDNN_ATTR_OPERATION_MATMUL_BDESC
  static constexpr int kMultiplyResult = 1522;      // CUDNN_ATTR_OPERATION_MATMUL_CDESC
  static constexpr int kMultiplyProduct = 1523;     // CUDNN_ATTR_OPERATION_MATMUL_DESC
  static constexpr int kReductionMode = 1600;       // CUDNN_ATTR_REDUCTION_OPERATOR
  static constexpr int kReductionType = 1601;       // CUDNN_ATTR_REDUCTION_COMP_TYPE
  static constexpr int kReduceInput = 1610;         // CUDNN_ATTR_OPERATION_REDUCTION_XDESC
  static constexpr int kReduceResult = 1611;        // CUDNN_ATTR_OPERATION_REDUCTION_YDESC
  static constexpr int kReduceReduction = 1612;     // CUDNN_ATTR_OPERATION_REDUCTION_DESC
  static constexpr int kGraphHandle = 800;          // CUDNN_ATTR_OPERATIONGRAPH_HANDLE
  static constexpr int kGraphOperations = 801;      // CUDNN_ATTR_OPERATIONGRAPH_OPS
  static constexpr int kAdviceMode = 200;           // CUDNN_ATTR_ENGINEHEUR_MODE
  static constexpr int kAdviceGraph = 201;          // CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH
  static constexpr int kAdviceResults = 202;        // CUDNN_ATTR_ENGINEHEUR_RESULTS
  static constexpr int kConfigurationEngine = 300;  // CUDNN_ATTR_ENGINECFG_ENGINE
  static constexpr int kEngineNotes = 1303;         // CUDNN_ATTR_ENGINE_NUMERICAL_NOTE
  static constexpr int kPlanHandle = 400;           // CUDNN_ATTR_EXECUTION_PLAN_HANDLE
  static constexpr int kPlanConfiguration = 401;    // CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG
  static constexpr int kPlanWorkspace = 402;        // CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE
  static constexpr int kPackIds = 1000;             // CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS
  static constexpr int kPackAddresses = 1001;       // CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS
  static constexpr int kPackWorkspace = 1003;       // CUDNN_ATTR_VARIANT_PACK_WORKSPACE

  // The attributes' types.
  static constexpr int kAsHandle = 0;          // CUDNN_TYPE_HANDLE
  static constexpr int kAsDataType = 1;        // CUDNN_TYPE_DATA_TYPE
  static constexpr int kAsBool = 2;            // CUDNN_TYPE_BOOLEAN
  static constexpr int kAsInt64 = 3;           // CUDNN_TYPE_INT64
  static constexpr int kAsFloat = 4;           // CUDNN_TYPE_FLOAT
  static constexpr int kAsDouble = 5;          // CUDNN_TYPE_DOUBLE
  static constexpr int kAsAddress = 6;         // CUDNN_TYPE_VOID_PTR
  static constexpr int kAsWindowMode = 7;      // CUDNN_TYPE_CONVOLUTION_MODE
  static constexpr int kAsAdviceMode = 8;      // CUDNN_TYPE_HEUR_MODE
  static constexpr int kAsNote = 11;           // CUDNN_TYPE_NUMERICAL_NOTE
  static constexpr int kAsMappingMode = 14;    // CUDNN_TYPE_POINTWISE_MODE
  static constexpr int kAsDescriptor = 15;     // CUDNN_TYPE_BACKEND_DESCRIPTOR
  static constexpr int kAsReductionMode = 18;  // CUDNN_TYPE_REDUCTION_OPERATOR_TYPE

  // Their values.
  static constexpr int kFloat32 = 0;          // CUDNN_DATA_FLOAT
  static constexpr int kFloat64 = 1;          // CUDNN_DATA_DOUBLE
  static constexpr int kFloat16 = 2;          // CUDNN_DATA_HALF
  static constexpr int kBFloat16 = 9;         // CUDNN_DATA_BFLOAT16
  static constexpr int kInt32 = 4;            // CUDNN_DATA_INT32
  static constexpr int kBool = 11;            // CUDNN_DATA_BOOLEAN
  static constexpr int kUnflipped = 1;        // CUDNN_CROSS_CORRELATION
  static constexpr int kLikelyBest = 3;       // CUDNN_HEUR_MODE_A
  static constexpr int kSureToWork = 2;       // CUDNN_HEUR_MODE_FALLBACK
  static constexpr int kUsesTensorCores = 0;  // CUDNN_NUMERICAL_NOTE_TENSOR_CORE
  static constexpr int kNarrowsInputs = 1;    // CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS
  static constexpr int kUsesFft = 3;          // CUDNN_NUMERICAL_NOTE_FFT
  static constexpr int kUsesWinograd = 5;     // CUDNN_NUMERICAL_NOTE_WINOGRAD
  static constexpr int kSum = 0;              // CUDNN_REDUCE_TENSOR_ADD
  static constexpr int kMaximum = 3;          // CUDNN_REDUCE_TENSOR_MAX
  static constexpr int kAdd = 0;              // CUDNN_POINTWISE_ADD
  static constexpr int kSub = 9;              // CUDNN_POINTWISE_SUB
  static constexpr int kMul = 1;              // CUDNN_POINTWISE_MUL
  static constexpr int kDiv = 6;              // CUDNN_POINTWISE_DIV
  static constexpr int kExp = 13;             // CUDNN_POINTWISE_EXP
  static constexpr int kLog = 15;             // CUDNN_POINTWISE_LOG
  static constexpr int kAtLeast = 303;        // CUDNN_POINTWISE_CMP_GE
  static constexpr int kIndex = 501;          // CUDNN_POINTWISE_GEN_INDEX
  static constexpr int kSelect = 601;         // CUDNN_POINTWISE_BINARY_SELECT

  Library library;
  Function<size_t()> version{library, "cudnnGetVersion"};
  Function<int(Handle*)> create{library, "cudnnCreate"};
  Function<int(Handle, Handle)> set_stream{library, "cudnnSetStream"};
  Function<int(int, Handle*)> make{library, "cudnnBackendCreateDescriptor"};
  Function<int(Handle, int, int, int64_t, const void*)> set{library, "cudnnBackendSetAttribute"};
  Function<int(Handle)> finalize{library, "cudnnBackendFinalize"};
  Function<int(Handle, int, int, int64_t, int64_t*, void*)> get{library, "cudnnBackendGetAttribute"};
  Function<int(Handle)> destroy{library, "cudnnBackendDestroyDescriptor"};
  Function<int(Handle, Handle, Handle)> execute{library, "cudnnBackendExecute"};
};

}  // namespace taper::detail::gpu
