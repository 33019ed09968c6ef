// The default dtype and the default device of Python's calls.
//
// The library itself always defaults to float32 and the CPU. A call from Python is rewritten to say what it
// means before the library sees it, so no program, gradient rule or compiled graph depends on the defaults.
#pragma once

#include "bindings.h"

namespace taper::python {

// Whether either default may differ from the library's. The GIL guards it.
extern bool has_own_defaults;

// Rewrites a call for the defaults, and returns the operator to call.
const Op& apply_defaults(const Op& op, Values& arguments);
// The same for the operands of an arithmetic operator or a comparison.
void apply_default_dtype(Tensor& a, Tensor& b, bool is_true_division);
// The dtype in which two operands are added.
DType result_type_by_default(const Tensor& a, const Tensor& b);

void bind_defaults(nb::module_& module);

}  // namespace taper::python
