// C++'s arithmetic and comparison operators for tensors.
#include <taper/ops.h>

#include "core/tensor.h"

namespace taper {

using detail::Term;

Term::Term(const Scalar& value) : tensor(wrap(value)) {}

Tensor operator-(const Tensor& a) { return neg(a); }
Tensor operator~(const Tensor& a) { return bitwise_not(a); }
Tensor operator+(const Term& a, const Term& b) { return add(a.tensor, b.tensor); }
Tensor operator-(const Term& a, const Term& b) { return sub(a.tensor, b.tensor); }
Tensor operator*(const Term& a, const Term& b) { return mul(a.tensor, b.tensor); }
Tensor operator/(const Term& a, const Term& b) { return div(a.tensor, b.tensor); }
Tensor operator&(const Term& a, const Term& b) { return bitwise_and(a.tensor, b.tensor); }
Tensor operator|(const Term& a, const Term& b) { return bitwise_or(a.tensor, b.tensor); }
Tensor operator<(const Term& a, const Term& b) { return lt(a.tensor, b.tensor); }
Tensor operator<=(const Term& a, const Term& b) { return le(a.tensor, b.tensor); }
Tensor operator>(const Term& a, const Term& b) { return gt(a.tensor, b.tensor); }
Tensor operator>=(const Term& a, const Term& b) { return ge(a.tensor, b.tensor); }
Tensor operator==(const Term& a, const Term& b) { return eq(a.tensor, b.tensor); }
Tensor operator!=(const Term& a, const Term& b) { return ne(a.tensor, b.tensor); }

}  // namespace taper
