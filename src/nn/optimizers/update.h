// Builds the fused program that updates a parameter and its state, from formulas written as C++ expressions.
#pragma once

#include <taper/ops.h>

#include "core/fused/fused_program.h"

namespace taper::detail {

// A value of a program. Each operation appends to that program.
class FusedValue {
 public:
  FusedValue(FusedProgram& program, FusedProgram::ValueId id) : program_(&program), id_(id) {}

  FusedProgram::ValueId id() const { return id_; }
  FusedValue constant(double value) const { return apply(PointwiseOp::constant, {}, value); }

  // this + factor * x.
  FusedValue plus(double factor, FusedValue x) const { return apply(PointwiseOp::add, {id_, x.id_}, factor); }
  // this + factor * x * y.
  FusedValue plus(double factor, FusedValue x, FusedValue y) const {
    return apply(PointwiseOp::mul_add, {id_, x.id_, y.id_}, factor);
  }
  // Moves by the fraction `weight` of the way to `target`.
  FusedValue toward(FusedValue target, double weight) const { return plus(weight, target.plus(-1, *this)); }
  // The next value of a moving average of the square of x.
  FusedValue with_square(FusedValue x, double decay) const { return (*this * decay).plus(1 - decay, x, x); }

  FusedValue abs() const { return apply(PointwiseOp::abs, {id_}); }
  FusedValue sign() const { return apply(PointwiseOp::sign, {id_}); }
  FusedValue sqrt() const { return apply(PointwiseOp::sqrt, {id_}); }
  FusedValue clamp(double low, double high) const { return apply(PointwiseOp::clamp, {id_}, low, high); }
  FusedValue maximum(FusedValue x) const { return apply(PointwiseOp::maximum, {id_, x.id_}); }
  // 0 where `size` is at most `limit`.
  FusedValue zero_unless_above(FusedValue size, double limit) const {
    return apply(PointwiseOp::threshold_backward, {id_, size.id_}, limit);
  }
  FusedValue equals(FusedValue x) const { return apply(PointwiseOp::eq, {id_, x.id_}); }
  // This is the condition.
  FusedValue choose(FusedValue if_true, FusedValue if_false) const {
    return apply(PointwiseOp::where, {id_, if_true.id_, if_false.id_});
  }

  FusedValue operator-() const { return apply(PointwiseOp::neg, {id_}); }
  FusedValue operator+(double x) const { return plus(1, constant(x)); }
  FusedValue operator*(FusedValue x) const { return apply(PointwiseOp::mul, {id_, x.id_}); }
  FusedValue operator*(double x) const { return *this * constant(x); }
  FusedValue operator/(FusedValue x) const { return apply(PointwiseOp::div, {id_, x.id_}); }
  FusedValue operator<(FusedValue x) const { return apply(PointwiseOp::lt, {id_, x.id_}); }

 private:
  FusedValue apply(PointwiseOp op, std::initializer_list<FusedProgram::ValueId> operands, double p = 1,
                   double q = 0) const {
    return {*program_, program_->append(op, operands, p, q)};
  }

  FusedProgram* program_;
  FusedProgram::ValueId id_;
};

// The arguments of fused_update_(). The first `written` inputs each get a new value, and the others are only
// read.
class FusedUpdate {
 public:
  FusedUpdate(int64_t written, int64_t read) : program_(written + read), results_(written) {}
  FusedUpdate(const FusedUpdate&) = delete;
  FusedUpdate& operator=(const FusedUpdate&) = delete;

  FusedValue input(int64_t index) { return {program_, static_cast<FusedProgram::ValueId>(index)}; }
  FusedValue last_input() { return input(program_.input_count() - 1); }
  // Gives an input its new value, and returns that value.
  FusedValue set(int64_t index, FusedValue value) {
    results_[index] = value.id();
    return value;
  }

  // The average of a weight that gets no more gradient decays until it is subnormal, and rounding then keeps
  // it there. That slows every later step. So these make a value zero if it is as small as `negligible`.
  FusedValue set_average(int64_t index, FusedValue value) {
    return set(index, negligible == 0 ? value : value.zero_unless_above(value.abs(), negligible));
  }
  FusedValue set_squares(int64_t index, FusedValue value) {
    return set(index, negligible == 0 ? value : value.zero_unless_above(value, negligible));
  }

  void run(const TensorList& written, const TensorList& read) const {
    fused_update_(written, read, program_, results_);
  }

  double negligible = 0;

 private:
  FusedProgram program_;
  std::vector<int64_t> results_;
};

}  // namespace taper::detail
