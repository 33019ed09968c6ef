// NumPy's formats. A .npy file is six magic bytes, two of version, the header's length, a header that is a
// Python dict as text, and then the data. A .npz file is a zip archive of .npy files.
#include <charconv>

#include "base/dtype_names.h"
#include "core/promotion.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail {
namespace {

// Returns the rest of the header, from the value of `key` on.
std::string_view field(std::string_view header, const std::string& key) {
  const size_t start =
      header.find_first_not_of("'\": ", std::min(header.find(key), header.size()) + key.size());
  check(start != std::string_view::npos, "the .npy header has no '{}'", key);
  return header.substr(start);
}

Shape parse_shape(std::string_view text) {
  check(text.starts_with('(') && text.find(')') != std::string_view::npos,
        "the .npy header has a broken shape");
  Shape shape;
  constexpr std::string_view kSeparators = " ,L";  // Python 2 wrote an L after a long integer.
  size_t i = text.find_first_not_of(kSeparators, 1);
  while (text[i] != ')') {
    int64_t size = 0;
    const auto [end, error] = std::from_chars(text.data() + i, text.data() + text.size(), size);
    check(error == std::errc(), "the .npy header has a broken shape");
    shape.push_back(size);
    i = text.find_first_not_of(kSeparators, end - text.data());
  }
  return shape;
}

std::string header_of(const Tensor& t) {
  const std::string_view code = names_of(t.dtype()).numpy;
  check(!code.empty(), "NumPy has no {}. Use .safetensors, or convert to float32", t.dtype());
  std::string text =
      format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
             itemsize(t.dtype()) == 1 ? "|" : "<", code, join(t.shape()), t.dim() == 1 ? "," : "");
  // The data starts at a multiple of 64 bytes, counting the ten bytes before the header and its newline.
  constexpr int64_t kOverhead = 11;
  text.resize(round_up(std::ssize(text) + kOverhead, 64) - kOverhead, ' ');
  text += '\n';
  return std::string("\x93NUMPY\x01") + '\0' + static_cast<char>(text.size() & 0xFF) +
         static_cast<char>(text.size() >> 8) + text;
}

}  // namespace

Tensor read_npy(const Bytes& bytes) {
  check(is_npy(bytes), "this is not a .npy file");
  const bool short_length = bytes.number<uint8_t>(6) == 1;  // Only version 1 has a 16-bit length.
  const Bytes header =
      short_length ? bytes.slice(10, bytes.number<uint16_t>(8)) : bytes.slice(12, bytes.number<uint32_t>(8));
  std::string_view code = field(header.text(), "descr");
  code = code.substr(0, code.find_first_of("'\""));
  const int64_t start = header.data + header.size - bytes.data;
  return numpy_array(code, parse_shape(field(header.text(), "shape")),
                     field(header.text(), "fortran_order").starts_with("True"),
                     bytes.slice(start, bytes.size - start));
}

Tensor numpy_array(std::string_view code, const Shape& shape, bool fortran_order, const Bytes& data) {
  const std::optional<DType> dtype = find_dtype(&DTypeNames::numpy, code.substr(code.empty() ? 0 : 1));
  if (!dtype)
    fail("NumPy's dtype '{}' is not supported: the array must hold plain numbers", code.substr(0, 20));
  Spec spec{shape, *dtype};
  Bytes elements = data.slice(0, nbytes(allocate(spec, true)));
  if (fortran_order) {
    Shape order = row_major_order(shape.size());
    std::ranges::reverse(order);
    spec.strides = dense_strides(shape, order);
  }
  if (code[0] == '>') {  // The data is big-endian.
    elements = Bytes::allocate(elements.size);
    const int64_t width = itemsize(real_type(spec.dtype));
    for (int64_t i = 0; i < elements.size; i += width)
      std::reverse_copy(data.data + i, data.data + i + width, elements.data + i);
  }
  return make_tensor(storage_over(elements, spec.dtype), spec);
}

TensorDict read_npz(ZipReader& zip) {
  TensorDict tensors;
  for (const std::string& name : zip.names()) {
    if (!name.ends_with(".npy"))
      fail("this zip archive is neither a PyTorch file nor .npz{}", describe_foreign_zip(zip));
    tensors[name.substr(0, name.size() - 4)] =
        with_error_context(name, [&] { return read_npy(zip.read_payload(name)); });
  }
  return tensors;
}

void write_npy(const Tensor& tensor, AtomicFile& file) {
  file.write(header_of(tensor));
  file.write(raw_bytes(tensor.cpu().contiguous()));
}

void write_npz(const TensorDict& tensors, AtomicFile& file) {
  ZipWriter zip(file);
  for (const auto& [name, tensor] : tensors)
    zip.add(name + ".npy", {header_of(tensor), raw_bytes(tensor.cpu().contiguous())});
  zip.finish();
}

}  // namespace taper::detail
