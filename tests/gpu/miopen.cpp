// A mock of MIOpen, for which Debian has no header.
#include "mock.h"

struct Window {
  Sizes padding, stride, dilation;
  long groups = 1;
};

struct Solution {
  float time;
  size_t workspace_size;
  uint64_t solution_id;
  int algorithm;
};

namespace {

// Ways 7 and 8 come first, and are Winograd's and an FFT.
const std::vector<Solution> kSolutions{{1, 0, 107, 3}, {1, 0, 108, 2}, {1, 0, 100, 0}, {1, 0, 101, 0},
                                       {1, 0, 102, 1}, {1, 0, 103, 5}, {1, 0, 104, 0}};

// 1 if it is packed with its channels first, 2 with them last, and 3 if both are so.
int layouts_of(const Array& t) {
  const auto is_packed = [&](bool is_last) {
    long next = is_last ? t.shape[1] : 1;
    bool fits = !is_last || t.strides[1] == 1;
    for (long d = t.shape.size() - 1; d >= 0; --d) {
      if (!is_last || d != 1) {
        fits = fits && t.strides[d] == next;
        next *= t.shape[d];
      }
    }
    return fits;
  };
  return is_packed(false) + 2 * is_packed(true);
}

int run_solution(bool is_forward, Session* session, Array small, Array large, Array weight, Window w,
                 void* workspace, size_t size, uint64_t id) {
  ENTER;
  session->check();
  REQUIRE(layouts_of(small) & layouts_of(large) & layouts_of(weight));
  REQUIRE(weight.shape[1] * w.groups == large.shape[1] && size >= workspace_of(id - 100));
  if (!begin_way(session->stream, id - 100, workspace)) return 7;
  mock.put(session->stream,
           [=] { convolve(is_forward, small, large, weight, w.stride, w.padding, w.dilation); });
  return 0;
}

Array over(const Array* t, const void* data) { return {t->type, t->shape, t->strides, data}; }

}  // namespace

extern "C" {

int miopenCreate(Session** session) {
  *session = new Session;
  return 0;
}
int miopenSetStream(Session* session, Stream* stream) {
  session->stream = stream;
  return 0;
}
int miopenCreateTensorDescriptor(Array** t) {
  *t = new Array;
  return 0;
}
int miopenDestroyTensorDescriptor(Array* t) {
  delete t;
  return 0;
}
int miopenSetTensorDescriptor(Array* t, int type, int rank, const int* shape, const int* strides) {
  const std::map<int, Type> types{{0, Type::f16}, {1, Type::f32}, {5, Type::bf16}};
  *t = {types.at(type), {shape, shape + rank}, {strides, strides + rank}};
  return 0;
}
int miopenCreateConvolutionDescriptor(Window** w) {
  *w = new Window;
  return 0;
}
int miopenDestroyConvolutionDescriptor(Window* w) {
  delete w;
  return 0;
}
int miopenInitConvolutionNdDescriptor(Window* w, int rank, const int* padding, const int* stride,
                                      const int* dilation, int mode) {
  REQUIRE(mode == 0);
  *w = {{padding, padding + rank}, {stride, stride + rank}, {dilation, dilation + rank}};
  return 0;
}
int miopenSetConvolutionGroupCount(Window* w, int groups) {
  w->groups = groups;
  return 0;
}
int miopenSetConvolutionAttribute(Window*, int name, int value) {
  ENTER;
  REQUIRE(name == 3 && value == 0 && setting("MOCK_VERSION", 0) >= 7);
  ++mock.counts["tf32"];
  return 0;
}

#define SOLUTIONS(Direction)                                                                                 \
  int miopenConvolution##Direction##GetSolutionCount(Session*, Array*, Array*, Window*, Array*,              \
                                                     size_t* count) {                                        \
    return *count = 8, 0;                                                                                    \
  }                                                                                                          \
  int miopenConvolution##Direction##GetSolution(Session*, Array*, Array*, Window*, Array*, size_t room,      \
                                                size_t* count, Solution* all) {                              \
    for (*count = 0; *count < std::min(room, kSolutions.size()); ++*count) all[*count] = kSolutions[*count]; \
    return 0;                                                                                                \
  }                                                                                                          \
  int miopenConvolution##Direction##GetSolutionWorkspaceSize(Session*, Array*, Array*, Window*, Array*,      \
                                                             uint64_t id, size_t* size) {                    \
    return *size = workspace_of(id - 100), 0;                                                                \
  }
SOLUTIONS(Forward)
SOLUTIONS(BackwardWeights)

int miopenConvolutionForwardImmediate(Session* session, Array* w, const void* w_data, Array* x,
                                      const void* x_data, Window* window, Array* y, void* y_data,
                                      void* workspace, size_t size, uint64_t id) {
  return run_solution(true, session, over(y, y_data), over(x, x_data), over(w, w_data), *window, workspace,
                      size, id);
}
int miopenConvolutionBackwardWeightsImmediate(Session* session, Array* dy, const void* dy_data, Array* x,
                                              const void* x_data, Window* window, Array* dw, void* dw_data,
                                              void* workspace, size_t size, uint64_t id) {
  return run_solution(false, session, over(dy, dy_data), over(x, x_data), over(dw, dw_data), *window,
                      workspace, size, id);
}
}
