// The graph is serialized in memory. The weights are not: only the protobuf bytes in front of each are made,
// and the weights then go straight to the file, one at a time.
#include "formats/onnx/writer.h"

#include <taper/ops.h>
#include <taper/settings.h>

#include <protozero/pbf_writer.hpp>

#include "base/cancel.h"
#include "base/numbers.h"
#include "formats/onnx/schema.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail::onnx {
namespace {

using Message = protozero::pbf_writer;

constexpr int64_t kMaxMessageBytes = std::numeric_limits<int32_t>::max();
// Smaller tensors may be shapes and axes, which a reader must find in the model itself.
constexpr int64_t kMinExternalBytes = 1024;
constexpr int64_t kExternalAlignment = 4096;  // So that a runtime can map the weights.

// protozero's own nested writer would drop a message that is empty, as a scalar's shape is.
void add_message(Message& parent, uint32_t field, FunctionRef<void(Message&)> fill) {
  std::string bytes;
  Message message(bytes);
  fill(message);
  parent.add_message(field, bytes);
}

// Returns the tag and the length that stand before `size` bytes of a field.
std::string field_prefix(uint32_t field, int64_t size) {
  constexpr uint32_t kLengthDelimited = 2;
  std::string bytes;
  protozero::add_varint_to_buffer(&bytes, field << 3U | kLengthDelimited);
  protozero::add_varint_to_buffer(&bytes, size);
  return bytes;
}

void serialize_graph(Message& message, const GraphProto& graph, const std::string& name);

void serialize_attribute(Message& message, const Attribute& attribute) {
  namespace field = schema::attribute;
  message.add_string(field::name, attribute.name);
  if (const auto* integer = std::get_if<int64_t>(&attribute.value)) {
    message.add_enum(field::type, field::kInt);
    message.add_int64(field::i, *integer);
  } else if (const auto* real = std::get_if<float>(&attribute.value)) {
    message.add_enum(field::type, field::kFloat);
    message.add_float(field::f, *real);
  } else if (const auto* text = std::get_if<std::string>(&attribute.value)) {
    message.add_enum(field::type, field::kString);
    message.add_bytes(field::s, *text);
  } else if (const auto* integers = std::get_if<Shape>(&attribute.value)) {
    message.add_enum(field::type, field::kInts);
    for (const int64_t item : *integers) message.add_int64(field::ints, item);
  } else if (const auto* texts = std::get_if<Strings>(&attribute.value)) {
    message.add_enum(field::type, field::kStrings);
    for (const std::string& item : *texts) message.add_bytes(field::strings, item);
  } else {
    const GraphProto& graph = *std::get<std::shared_ptr<GraphProto>>(attribute.value);
    message.add_enum(field::type, field::kGraph);
    add_message(message, field::g, [&](Message& inner) { serialize_graph(inner, graph, attribute.name); });
  }
}

void serialize_dimension(Message& message, const std::variant<int64_t, std::string>& dimension) {
  if (const auto* size = std::get_if<int64_t>(&dimension))
    message.add_int64(schema::dimension::dim_value, *size);
  else if (const auto& name = std::get<std::string>(dimension); !name.empty())
    message.add_string(schema::dimension::dim_param, name);
}

void serialize_tensor_type(Message& message, const ValueInfo& info) {
  message.add_int32(schema::tensor_type::elem_type, code_of(info.dtype));
  if (!info.sizes) return;
  add_message(message, schema::tensor_type::shape, [&](Message& shape) {
    for (const auto& size : *info.sizes)
      add_message(shape, schema::shape::dim, [&size](Message& dim) { serialize_dimension(dim, size); });
  });
}

void serialize_value_info(Message& message, const ValueInfo& info) {
  message.add_string(schema::value_info::name, info.name);
  add_message(message, schema::value_info::type, [&](Message& type) {
    add_message(type, schema::type::tensor_type,
                [&](Message& tensor) { serialize_tensor_type(tensor, info); });
  });
}

void serialize_node(Message& message, const NodeProto& node) {
  for (const std::string& input : node.inputs) message.add_string(schema::node::input, input);
  for (const std::string& output : node.outputs) message.add_string(schema::node::output, output);
  message.add_string(schema::node::name, node.name);
  message.add_string(schema::node::op_type, node.type);
  for (const Attribute& attribute : node.attributes)
    add_message(message, schema::node::attribute,
                [&](Message& inner) { serialize_attribute(inner, attribute); });
}

void serialize_graph(Message& message, const GraphProto& graph, const std::string& name) {
  for (const NodeProto& node : graph.nodes)
    add_message(message, schema::graph::node, [&](Message& inner) { serialize_node(inner, node); });
  message.add_string(schema::graph::name, name);
  for (const ValueInfo& info : graph.inputs)
    add_message(message, schema::graph::input, [&](Message& inner) { serialize_value_info(inner, info); });
  for (const ValueInfo& info : graph.outputs)
    add_message(message, schema::graph::output, [&](Message& inner) { serialize_value_info(inner, info); });
}

// Returns an initializer's message, all but its data. With an `offset`, the data is in the file `location`.
std::string initializer_head(const Initializer& initializer, const std::string& location,
                             std::optional<int64_t> offset) {
  const Tensor& tensor = initializer.tensor;
  std::string head;
  Message message(head);
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    const bool holds_pairs = initializer.is_int4 && d + 1 == tensor.dim();
    message.add_int64(schema::tensor::dims, holds_pairs ? 2 * tensor.size(d) : tensor.size(d));
  }
  message.add_int32(schema::tensor::data_type,
                    initializer.is_int4 ? schema::tensor::kInt4 : code_of(tensor.dtype()));
  message.add_string(schema::tensor::name, initializer.name);
  if (!offset) return head + field_prefix(schema::tensor::raw_data, nbytes(tensor));

  const auto add_entry = [&](const char* key, const std::string& value) {
    add_message(message, schema::tensor::external_data, [&](Message& entry) {
      entry.add_string(schema::string_entry::key, key);
      entry.add_string(schema::string_entry::value, value);
    });
  };
  add_entry("location", location);
  add_entry("offset", std::to_string(*offset));
  add_entry("length", std::to_string(nbytes(tensor)));
  message.add_enum(schema::tensor::data_location, schema::tensor::kExternal);
  return head;
}

// Where each initializer's data goes, and what stands before it in the model.
struct InitializerLayout {
  struct Entry {
    std::string head;
    std::optional<int64_t> external_offset;
  };

  // `location` names the file for external data. If it is empty, all data stays in the model.
  InitializerLayout(const Model& model, const std::string& location) {
    int64_t external_size = 0;
    for (const Initializer& initializer : model.initializers) {
      const int64_t bytes = nbytes(initializer.tensor);
      std::optional<int64_t> offset;
      if (!location.empty() && bytes >= kMinExternalBytes) {
        offset = external_size;
        external_size = checked_add(external_size, round_up(bytes, kExternalAlignment));
      }
      const std::string head = initializer_head(initializer, location, offset);
      const int64_t inline_bytes = offset ? 0 : bytes;
      entries.push_back(
          {field_prefix(schema::graph::initializer, std::ssize(head) + inline_bytes) + head, offset});
      size = checked_add(size, std::ssize(entries.back().head) + inline_bytes);
    }
  }

  std::vector<Entry> entries;
  int64_t size = 0;  // Of all that goes into the model's own file.
};

// Returns the model's message, all but its graph.
std::string model_head(const Model& model) {
  std::string head;
  Message message(head);
  message.add_int64(schema::model::ir_version, kIrVersion);
  message.add_string(schema::model::producer_name, "taper");
  message.add_string(schema::model::producer_version, version());
  message.add_string(schema::model::doc_string, model.description);
  add_message(message, schema::model::opset_import, [](Message& opset) {
    opset.add_string(schema::opset::domain, "");
    opset.add_int64(schema::opset::version, kOpset);
  });
  return head;
}

}  // namespace

void write_model(const Model& model, const std::string& path) {
  std::string graph;
  Message graph_message(graph);
  serialize_graph(graph_message, model.main, "main");
  const std::string head = model_head(model);

  constexpr int64_t kMaxPrefixBytes = 16;
  const int64_t room = kMaxMessageBytes - std::ssize(head) - std::ssize(graph) - kMaxPrefixBytes;
  InitializerLayout layout(model, "");
  std::optional<AtomicFile> external;
  if (layout.size > room) {
    layout = InitializerLayout(model, path.substr(path.rfind('/') + 1) + ".data");
    check(layout.size <= room, "the graph alone is over ONNX's limit of 2 GB");
    external.emplace(path + ".data");
  }

  AtomicFile file(path);
  file.write(head + field_prefix(schema::model::graph, std::ssize(graph) + layout.size));
  file.write(graph);
  int64_t external_end = 0;
  for (size_t i = 0; i < layout.entries.size(); ++i) {
    stop_if_cancelled();
    const auto& [entry_head, offset] = layout.entries[i];
    const Tensor tensor = model.initializers[i].tensor.contiguous();
    file.write(entry_head);
    if (offset) {
      external->write(std::string(*offset - external_end, '\0'));
      external->write(raw_bytes(tensor));
      external_end = *offset + nbytes(tensor);
    } else {
      file.write(raw_bytes(tensor));
    }
  }
  if (external) external->commit();
  file.commit();
}

}  // namespace taper::detail::onnx
