// The field numbers are those of onnx.proto. Weights go straight to the file, one at a time.
#include "formats/onnx/model.h"

#include <taper/ops.h>
#include <taper/settings.h>

#include <protozero/pbf_writer.hpp>

#include "base/cancel.h"
#include "base/numbers.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail::onnx {
namespace {

using Message = protozero::pbf_writer;

constexpr int64_t kLargestMessage = std::numeric_limits<int32_t>::max();
// Smaller tensors may be shapes and axes, which a reader must find in the model itself.
constexpr int64_t kLeastExternalBytes = 1024;
constexpr int64_t kExternalAlignment = 4096;  // So that a runtime can map them.

// A nested writer would drop a message that is empty, as a scalar's shape is.
void add_message(Message& parent, uint32_t field, FunctionRef<void(Message&)> fill) {
  std::string bytes;
  Message message(bytes);
  fill(message);
  parent.add_message(field, bytes);
}

// What stands before `size` bytes of that field.
std::string prefix(uint32_t field, int64_t size) {
  std::string bytes;
  protozero::add_varint_to_buffer(&bytes, field << 3U | 2U);
  protozero::add_varint_to_buffer(&bytes, size);
  return bytes;
}

void add_block(Message& graph, const Block& block, const std::string& name);

void add_attribute(Message& m, const Attribute& attribute) {
  m.add_string(1, attribute.name);
  m.add_enum(20, std::array{2, 1, 3, 7, 8, 5}[attribute.value.index()]);
  if (const auto* number = std::get_if<int64_t>(&attribute.value)) m.add_int64(3, *number);
  if (const auto* number = std::get_if<float>(&attribute.value)) m.add_float(2, *number);
  if (const auto* text = std::get_if<std::string>(&attribute.value)) m.add_bytes(4, *text);
  if (const auto* numbers = std::get_if<Shape>(&attribute.value)) {
    for (const int64_t number : *numbers) m.add_int64(8, number);
  }
  if (const auto* texts = std::get_if<Texts>(&attribute.value)) {
    for (const std::string& text : *texts) m.add_bytes(9, text);
  }
  if (const auto* block = std::get_if<std::shared_ptr<Block>>(&attribute.value))
    add_message(m, 6, [&](Message& graph) { add_block(graph, **block, attribute.name); });
}

void add_tensor_type(Message& tensor, const Port& port) {
  tensor.add_int32(1, code_of(port.dtype));
  if (!port.sizes) return;
  add_message(tensor, 2, [&](Message& shape) {
    for (const auto& size : *port.sizes) {
      add_message(shape, 1, [&size](Message& dim) {
        if (size.index() == 0) dim.add_int64(1, std::get<0>(size));
        if (size.index() == 1 && !std::get<1>(size).empty()) dim.add_string(2, std::get<1>(size));
      });
    }
  });
}

void add_port(Message& graph, uint32_t field, const Port& port) {
  add_message(graph, field, [&](Message& m) {
    m.add_string(1, port.name);
    add_message(m, 2,
                [&](Message& type) { add_message(type, 1, [&](Message& t) { add_tensor_type(t, port); }); });
  });
}

void add_block(Message& graph, const Block& block, const std::string& name) {
  for (const Statement& statement : block.statements) {
    add_message(graph, 1, [&](Message& node) {
      for (const std::string& input : statement.inputs) node.add_string(1, input);
      for (const std::string& output : statement.outputs) node.add_string(2, output);
      node.add_string(3, statement.origin);
      node.add_string(4, statement.type);
      for (const Attribute& attribute : statement.attributes)
        add_message(node, 5, [&](Message& m) { add_attribute(m, attribute); });
    });
  }
  graph.add_string(2, name);
  for (const Port& port : block.inputs) add_port(graph, 11, port);
  for (const Port& port : block.outputs) add_port(graph, 12, port);
}

// Where each initializer's bytes go, and what stands before them in the model.
struct FileLayout {
  struct Entry {
    std::string head;
    std::optional<int64_t> external_offset;
  };

  // With no `location`, they all stay in the model.
  FileLayout(const Model& model, const std::string& location) {
    for (int64_t offset = 0; const auto& [name, tensor, holds_nibbles] : model.initializers) {
      const int64_t bytes = nbytes(tensor);
      const bool is_external = !location.empty() && bytes >= kLeastExternalBytes;
      std::string head;
      Message m(head);
      for (int64_t d = 0; d < tensor.dim(); ++d)
        m.add_int64(1, tensor.size(d) * (holds_nibbles && d + 1 == tensor.dim() ? 2 : 1));
      m.add_int32(2, holds_nibbles ? 22 : code_of(tensor.dtype()));
      m.add_string(8, name);
      const auto add_entry = [&](const char* key, const std::string& value) {
        add_message(m, 13, [&](Message& entry) {
          entry.add_string(1, key);
          entry.add_string(2, value);
        });
      };
      if (is_external) {
        add_entry("location", location);
        add_entry("offset", std::to_string(offset));
        add_entry("length", std::to_string(bytes));
        m.add_enum(14, 1);
      } else {
        head += prefix(9, bytes);
      }
      const int64_t inside = is_external ? 0 : bytes;
      entries.push_back(
          {prefix(5, std::ssize(head) + inside) + head, is_external ? std::optional(offset) : std::nullopt});
      size = checked_add(size, std::ssize(entries.back().head) + inside);
      if (is_external) offset = checked_add(offset, round_up(bytes, kExternalAlignment));
    }
  }

  std::vector<Entry> entries;
  int64_t size = 0;
};

}  // namespace

int code_of(DType dtype) {
  return std::array{9, 2, 3, 5, 6, 7, 4, 12, 13, 10, 16, 1, 11, 14, 15}[static_cast<size_t>(dtype)];
}

void write_model(const Model& model, const std::string& path) {
  std::string graph;
  Message graph_message(graph);
  add_block(graph_message, model.main, "main");
  std::string head;
  Message m(head);
  m.add_int64(1, kIrVersion);
  m.add_string(2, "taper");
  m.add_string(3, version());
  m.add_string(6, model.description);
  add_message(m, 8, [](Message& opset) {
    opset.add_string(1, "");
    opset.add_int64(2, kOpset);
  });

  const int64_t room = kLargestMessage - std::ssize(head) - std::ssize(graph) - 16;
  FileLayout layout(model, "");
  std::optional<AtomicFile> data;
  if (layout.size > room) {
    layout = FileLayout(model, path.substr(path.rfind('/') + 1) + ".data");
    check(layout.size <= room, "the graph alone is over ONNX's limit of 2 GB");
    data.emplace(path + ".data");
  }
  AtomicFile file(path);
  file.write(head + prefix(7, std::ssize(graph) + layout.size));
  file.write(graph);
  for (int64_t i = 0, written = 0; const auto& [before, offset] : layout.entries) {
    stop_if_cancelled();
    const Tensor tensor = model.initializers[i++].tensor.contiguous();
    file.write(before);
    if (offset) {
      data->write(std::string(*offset - written, '\0'));
      written = *offset + nbytes(tensor);
    }
    (offset ? *data : file).write(raw_bytes(tensor));
  }
  if (data) data->commit();
  file.commit();
}

}  // namespace taper::detail::onnx
