// Depthwise convolution. Each task takes a band of output rows and a panel of channels, and filters their
// input while it is in cache. The input may be the result of a 1 x 1 convolution, computed on the spot, so
// that the widest tensor of an inverted residual block never reaches memory.
#include <algorithm>
#include <array>
#include <limits>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "backends/cpu/kernels/matmul/gemm_worker.h"
#include "base/machine.h"

namespace taper::detail::cpu {
namespace {

// One spatial dimension of the window. The defaults stand for a dimension that the image does not have.
struct Dimension {
  // Returns how many inputs that many neighbouring outputs read.
  int64_t inputs_for(int64_t outputs) const { return (outputs - 1) * stride + (kernel - 1) * dilation + 1; }

  int64_t input = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t output = 1;
  int64_t image_stride = 0;
};

// How the work is cut into bands, and how a band's input lies in its buffer. The buffer has a plane for each
// tap along z, and each plane is [input rows, pixels, panel width].
struct BandLayout {
  BandLayout(const Convolution& c, const Image& image, int64_t width, const Expansion* expansion,
             int64_t threads)
      : panel_width(width), panels(ceil_div(c.out_channels, width)), group_size(c.out_channels / c.groups) {
    const Window& w = c.window;
    const std::array dimensions{&z, &y, &x};
    const int64_t rank = w.input.size();
    for (int64_t d = 0; d < rank; ++d) {
      *dimensions[3 - rank + d] = {w.input[d],    w.kernel[d], w.stride[d],         w.padding[d],
                                   w.dilation[d], w.output[d], image.strides[d + 1]};
    }
    // A small kernel reads each input too seldom to repay a copy, but it reads whole vectors.
    has_buffer = expansion || x.kernel * y.kernel * group_size > 9 || c.out_channels % kernels().lanes != 0;
    row_size = checked_mul(std::max<int64_t>(x.input, 1), panel_width);
    choose_bands(c.batch * z.output, expansion ? expansion->weight.depth : 0, threads);
    max_input_rows = std::min(y.inputs_for(band_rows), y.input);
    plane_size = checked_mul(max_input_rows, row_size);
  }

  // Returns the rough cost of one panel of a band of that many rows.
  int64_t band_cost(int64_t rows, int64_t expansion_depth) const {
    const int64_t inputs = std::min(y.inputs_for(rows), y.input) * x.input * z.kernel;
    const int64_t filtering = rows * x.output * (z.kernel * y.kernel * x.kernel * group_size + 8);
    return panel_width * (inputs * (expansion_depth + 8) + filtering) / 8;
  }

  // The buffer should take a quarter of L2. But each band repeats some input rows of the one before, so it
  // should also be several kernels tall. More bands than that can even out the threads' shares.
  void choose_bands(int64_t slices, int64_t expansion_depth, int64_t threads) {
    const int64_t fitting_inputs = l2_cache_bytes() / 4 / int64_t{sizeof(float)} / row_size / z.kernel;
    const int64_t fitting_rows = (fitting_inputs - y.inputs_for(1)) / y.stride + 1;
    const int64_t fewest = ceil_div(y.output, std::max(fitting_rows, 3 * y.kernel / y.stride + 1));
    int64_t least_cost = std::numeric_limits<int64_t>::max();
    for (int64_t count = fewest; count <= std::min(y.output, fewest + 2 * threads - 2); ++count) {
      const int64_t tasks = ceil_div(slices * count * panels, threads);
      const int64_t cost = tasks * band_cost(ceil_div(y.output, count), expansion_depth);
      // Threads that take whole bands read only their own rows of the input.
      const int64_t weighed = slices * count % threads == 0 ? cost : cost + cost / 8;
      if (weighed >= least_cost) continue;
      least_cost = weighed;
      bands = count;
    }
    band_rows = ceil_div(y.output, bands);
  }

  Dimension z;
  Dimension y;
  Dimension x;
  int64_t panel_width;
  int64_t panels;
  int64_t group_size;
  bool has_buffer;  // Otherwise the kernel reads the image where it lies.
  int64_t bands = 1;
  int64_t band_rows = 0;  // The most output rows in a band.
  int64_t max_input_rows;
  int64_t row_size;  // The floats in a row of the buffer.
  int64_t plane_size;
};

// Some output rows, at one z, for the channels of one panel.
struct Band {
  int64_t index;  // It is the same for all panels of these rows.
  int64_t z;
  int64_t first_row;
  int64_t rows;
  int64_t first_channel;
  int64_t channels;
};

// One thread's buffers.
class BandWorker {
 public:
  // `expansion_plan` is null if `expansion` is.
  BandWorker(const BandLayout& layout, const Expansion* expansion, const GemmPlan* expansion_plan,
             bool has_program)
      : l_(layout),
        expansion_(expansion),
        input_(l_.has_buffer ? checked_mul(l_.plane_size, l_.z.kernel) : 0),
        sums_(has_program ? l_.panel_width * l_.band_rows * l_.x.output : 0),
        tap_rows_(l_.band_rows * l_.z.kernel * l_.y.kernel) {
    if (!expansion) return;
    matmul_.emplace(*expansion_plan, l_.max_input_rows * l_.x.input);
    // The kernel reads the spare lanes of the last vector, which must not be slow to compute with.
    if (expansion_plan->shape.n % simd_.lanes != 0)
      std::fill_n(input_.data(), l_.plane_size * l_.z.kernel, 0.0F);
  }

  // Makes the band's input ready, from one image of the batch.
  void load_input(const float* image, const Band& band) {
    const int64_t top = band.first_row * l_.y.stride - l_.y.padding;
    // These rows lie inside the image, and the others are padding.
    const ItemRange rows{std::max<int64_t>(top, 0), std::min(top + l_.y.inputs_for(band.rows), l_.y.input)};
    for (int64_t tap_z = 0; tap_z < l_.z.kernel; ++tap_z) {
      const int64_t z = band.z * l_.z.stride - l_.z.padding + tap_z * l_.z.dilation;
      const bool is_inside = z >= 0 && z < l_.z.input && rows.size() > 0 && l_.x.input > 0;
      const float* first =
          is_inside ? image + z * l_.z.image_stride + rows.begin * l_.y.image_stride : nullptr;
      if (is_inside)
        first = l_.has_buffer ? fill_plane(tap_z, first, rows.size(), band) : first + band.first_channel;
      const int64_t row_stride = l_.has_buffer ? l_.row_size : l_.y.image_stride;
      for (int64_t row = 0; row < band.rows; ++row) {
        for (int64_t tap_y = 0; tap_y < l_.y.kernel; ++tap_y) {
          const int64_t y = top + row * l_.y.stride + tap_y * l_.y.dilation;
          tap_rows_[(row * l_.z.kernel + tap_z) * l_.y.kernel + tap_y] =
              is_inside && y >= rows.begin && y < rows.end ? first + (y - rows.begin) * row_stride : nullptr;
        }
      }
    }
  }

  // `out` and `epilogue` start at the band's first pixel and channel.
  void filter(float* out, int64_t ldo, const Epilogue& epilogue, const Word* weight, const Band& band) {
    simd_.depthwise({.rows = band.rows,
                     .width = l_.x.output,
                     .channels = band.channels,
                     .tap_rows = tap_rows_.data(),
                     .kernel_rows = l_.z.kernel * l_.y.kernel,
                     .input_width = l_.x.input,
                     .pixel_stride = l_.has_buffer ? l_.panel_width : l_.x.image_stride,
                     .taps = l_.x.kernel,
                     .stride = l_.x.stride,
                     .dilation = l_.x.dilation,
                     .padding = l_.x.padding,
                     .weight = reinterpret_cast<const float*>(weight),
                     .weight_stride = l_.panel_width,
                     .group_size = l_.group_size,
                     .out = epilogue.program ? sums_.data() : out,
                     .ldo = epilogue.program ? l_.panel_width : ldo,
                     .epilogue = epilogue.tile,
                     .final_out = {out, ldo}});
    if (epilogue.program)
      epilogue.run_program(out, ldo, sums_.data(), l_.panel_width, band.rows * l_.x.output, band.channels);
  }

 private:
  // Writes a plane of the buffer from rows of the image, and returns it.
  const float* fill_plane(int64_t index, const float* from, int64_t rows, const Band& band) {
    float* const plane = input_.data() + index * l_.plane_size;
    const bool are_rows_adjacent = rows == 1 || l_.y.image_stride == l_.x.input * l_.x.image_stride;
    const int64_t rows_at_once = are_rows_adjacent ? rows : 1;
    for (int64_t row = 0; row < rows; row += rows_at_once) {
      float* const to = plane + row * l_.row_size;
      const float* const pixels = from + row * l_.y.image_stride;
      if (expansion_) {
        const int64_t id = (band.index * l_.z.kernel + index) * l_.max_input_rows + row;
        expand(to, pixels, rows_at_once * l_.x.input, band, id);
      } else {
        simd_.copy_rows(to, l_.panel_width, pixels + band.first_channel, l_.x.image_stride,
                        rows_at_once * l_.x.input, band.channels);
      }
    }
    return plane;
  }

  // Computes one panel of the 1 x 1 convolution. `id` is the same for all panels of those pixels.
  void expand(float* to, const float* pixels, int64_t count, const Band& band, int64_t id) {
    PackedWeight weight = expansion_->weight;
    weight.data = weight.panel(band.first_channel / l_.panel_width);
    const GemmOperands operands{{as_words(pixels), l_.x.image_stride, weight.layout.format},
                                weight,
                                to,
                                l_.panel_width,
                                &expansion_->epilogue,
                                band.first_channel};
    matmul_->run(operands, {.item = id,
                            .block = {0, count},
                            .row = 0,
                            .rows = count,
                            .panel = 0,
                            .columns = band.channels,
                            .next_panel = 1});
  }

  const Kernels& simd_ = kernels();
  const BandLayout& l_;
  const Expansion* expansion_;
  std::optional<GemmWorker> matmul_;
  Scratch<float> input_;
  Scratch<float> sums_;  // The results, where an epilogue's program is still to run.
  Scratch<const float*> tap_rows_;
};

}  // namespace

void convolve_depthwise(const Context& context, const Convolution& c, const ResultMatrix& out,
                        const Operand& in, const PackedWeight& weight, const Expansion* expansion) {
  if (c.batch == 0) return;
  Convolution source = c;
  std::optional<GemmPlan> expansion_plan;
  if (expansion) {
    source.in_channels = expansion->weight.depth;
    const GemmShape shape{std::max(product(c.window.input), kMinRowsOfWorker), c.out_channels,
                          source.in_channels};
    const RightMatrix right = expansion->weight;
    expansion_plan =
        plan_gemm(shape, choose_micro_kernel(shape, expansion->weight.layout.format, right), right);
  }
  const Image image(context, source, in, Shape::filled(c.window.input.size(), 0));
  const BandLayout l(c, image, weight.layout.width, expansion, context.threads());
  const int64_t cost = l.band_cost(l.band_rows, expansion ? source.in_channels : 0);
  // The tasks are ordered by image, z, band and panel.
  context.share(c.batch * l.z.output * l.bands * l.panels, cost, [&](NextRange next_range) {
    BandWorker worker(l, expansion, expansion_plan ? &*expansion_plan : nullptr,
                      out.epilogue.program != nullptr);
    for_each_item(next_range, [&](int64_t task) {
      const int64_t panel = task % l.panels;
      const int64_t first_channel = panel * l.panel_width;
      const int64_t in_slice = task / l.panels % l.bands;
      const int64_t first_row = l.y.output * in_slice / l.bands;
      const int64_t slice = task / l.panels / l.bands;  // It counts the z of all images.
      const Band band{.index = task / l.panels,
                      .z = slice % l.z.output,
                      .first_row = first_row,
                      .rows = l.y.output * (in_slice + 1) / l.bands - first_row,
                      .first_channel = first_channel,
                      .channels = std::min(l.panel_width, c.out_channels - first_channel)};
      const int64_t pixel = (slice * l.y.output + first_row) * l.x.output;
      worker.load_input(image.data + slice / l.z.output * image.strides[0], band);
      worker.filter(out.data + pixel * out.stride + first_channel, out.stride,
                    out.epilogue.at(pixel, first_channel), weight.panel(panel), band);
    });
  });
}

}  // namespace taper::detail::cpu
