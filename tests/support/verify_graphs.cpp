// Linked into every C++ test, so that each graph is verified after each pass. See src/graph/pass.h.
#include <cstdlib>

namespace {

// A value that the environment already has is kept, so TAPER_VERIFY_GRAPHS=0 turns verification off.
[[maybe_unused]] const int set_before_main = setenv("TAPER_VERIFY_GRAPHS", "1", /*replace=*/0);

}  // namespace
