// The names of the dtypes, as PyTorch spells them.
#include <taper/dtype.h>

#include "base/dtype_names.h"

namespace taper {

std::string to_string(DType dtype) { return std::string(detail::names_of(dtype).torch); }

}  // namespace taper
