// The names of the dtypes, as PyTorch spells them.
#include <taper/dtype.h>

namespace taper {

std::string to_string(DType dtype) {
  constexpr const char* kNames[] = {"bool",     "uint8",   "int8",    "int16",     "int32",
                                    "int64",    "uint16",  "uint32",  "uint64",    "float16",
                                    "bfloat16", "float32", "float64", "complex64", "complex128"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace taper
