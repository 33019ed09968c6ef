// Linked into every C++ test, so that each graph is compiled, and is verified after each pass. See
// src/graph/pass.h.
#include <cstdlib>

namespace {

// A value that the environment already has is kept, so TAPER_VERIFY_GRAPHS=0 turns verification off.
[[maybe_unused]] const int set_before_main = setenv("TAPER_VERIFY_GRAPHS", "1", /*replace=*/0);
// The tests' tensors are small, and taper::compile() would otherwise leave them to eager mode.
[[maybe_unused]] const int compiles_all = setenv("TAPER_COMPILE_ALL", "1", /*replace=*/0);

}  // namespace
