// Writing a .taper file. FlatBuffers builds a table's children before the table, and C++ does not order the
// evaluation of arguments. So all children but one are named variables, which keeps the output the same on
// every compiler.
#include "base/dtype_names.h"
#include "formats/containers/zip.h"
#include "formats/packed/in_memory.h"
#include "formats/packed/packed_file.h"
#include "formats/pt2/metadata.h"
#include "formats/pt2/pt2.h"
#include "program_generated.h"

namespace taper::detail {
namespace {

using flatbuffers::Offset;

uint8_t code_of(const std::optional<DType>& dtype) {
  return dtype ? static_cast<uint8_t>(names_of(*dtype).pt2) : 0;
}

// Gives each item an index, in the order in which the items are first met.
template <class T>
struct Numbering {
  uint32_t index_of(const T* item) {
    const auto [entry, is_new] = indices.try_emplace(item, items.size());
    if (is_new) items.push_back(item);
    return entry->second;
  }

  std::map<const T*, uint32_t> indices;
  std::vector<const T*> items;
};

// Fills `bytes`, which must have room for all that is written.
struct MemoryFile {
  void write(std::string_view part) {
    std::ranges::copy(part, reinterpret_cast<char*>(bytes.data) + size);
    size += std::ssize(part);
  }

  Bytes bytes;
  int64_t size = 0;
};

class PackedWriter {
 public:
  explicit PackedWriter(const std::vector<Tiling>& tilings) {
    for (const Tiling& tiling : tilings) tiled_storages_.insert(storage_of(tiling.weight));
  }

  // `File` is an AtomicFile or a MemoryFile.
  template <class File>
  void write(const Exported& model, const OptimizedForFile& optimized, File& file) {
    const auto weights = list(model.weights, [&](const Weight& weight) {
      return stored::CreateWeight(builder_, text(weight.name), static_cast<stored::WeightKind>(weight.kind),
                                  constant(weight.tensor), weight.is_frozen);
    });
    const auto tilings = list(optimized.tilings, [&](const Tiling& tiling) {
      const auto weight = constant(tiling.weight);
      return stored::CreateTiling(builder_, weight, constant(tiling.packed), tiling.first, tiling.outputs);
    });
    const auto source = graph(model.graph);
    const auto training = model.training ? training_graph(*model.training) : Offset<stored::TrainingGraph>();
    const auto cached = optimized.graph ? graph(*optimized.graph) : Offset<stored::Graph>();
    const auto payloads = list(model.payloads, [&](const auto& payload) {
      const auto entry = text(payload.second.first);
      return stored::CreatePayload(builder_, index_of(payload.first), entry, text(payload.second.second));
    });

    std::vector<stored::Blob> storages;
    storages.reserve(storages_.size());
    for (const Storage* storage : storages_) storages.push_back(storage_blob(*storage));
    const Bytes example = own_elements_only(model.sample_inputs);
    const stored::Blob samples = blob(example.text());
    const auto [deflated, archive_size] = deflate_without_weights(model);
    const stored::Blob archive = blob(deflated.text());
    std::vector<stored::Blob> extras;
    std::vector<std::string> extra_names;
    for (const auto& [name, content] : model.extra_files) {
      extras.push_back(blob(content));
      extra_names.push_back(name);
    }

    const stored::Sizes sizes(0);
    const auto storage_list = builder_.CreateVectorOfStructs(storages);
    const auto extra_list = builder_.CreateVectorOfStructs(extras);
    const auto names = texts(extra_names);
    const auto stored_signature = signature(model.signature);
    const auto warnings = texts(model.warnings);
    const auto torch_version = text(model.torch_version);
    Numbering<std::string> stacks;
    const auto places = list(sources_.items, [&](const SourceInfo* info) {
      const auto module = text(info->module);
      return stored::CreatePlace(builder_, module, text(info->op),
                                 info->stack ? stacks.index_of(info->stack.get()) : -1, info->elements,
                                 info->is_product);
    });
    const auto stack_list =
        list(stacks.items, [&](const std::string* stack) { return text(portable_stack(*stack)); });
    const auto refusal = text(model.training_refusal);
    const auto lost = lost_gradients(model.lost_gradients);
    const auto modules = list(model.modules, [&](const ModuleRecord& module) {
      const auto path = text(module.path);
      return stored::CreateModule(builder_, path, text(module.type),
                                  model.in_other_mode.contains(module.path));
    });
    const auto calls = list(model.calls, [&](const ModuleCall& call) {
      return stored::CreateCall(builder_, text(call.path), call.caller);
    });
    stored::FinishProgramBuffer(
        builder_, stored::CreateProgram(builder_, kPackedFileVersion, &sizes, storage_list, &samples,
                                        &archive, extra_list, names, archive_size, payloads, weights, tilings,
                                        source, stored_signature, warnings, torch_version, model.is_training,
                                        model.starts_training.value_or(model.is_training), false, false,
                                        code_of(model.precision), cached, text(optimized.fingerprint), places,
                                        stack_list, training, refusal, lost, modules, calls));
    const std::string header = finished_header();
    if constexpr (std::same_as<File, MemoryFile>)
      file.bytes = Bytes::allocate(std::ssize(header) + data_size_);
    file.write(header);
    for (const std::string_view part : data_) {
      file.write(part);
      file.write(std::string(round_up(std::ssize(part), kPackedBlobAlignment) - std::ssize(part), 0));
    }
  }

 private:
  using Symbols = std::map<Symbol, int64_t>;

  std::string finished_header() {
    // The buffer records its own size, which is known only now.
    auto* sizes = const_cast<stored::Sizes*>(stored::GetProgram(builder_.GetBufferPointer())->sizes());
    *sizes = stored::Sizes(builder_.GetSize());

    std::string header(reinterpret_cast<const char*>(builder_.GetBufferPointer()), builder_.GetSize());
    const uint32_t checksum = checksum_of(header);
    header.append(reinterpret_cast<const char*>(&checksum), sizeof checksum);
    header.resize(round_up(std::ssize(header), kPackedDataAlignment));
    return header;
  }

  // Writes a vector of what `write_one` makes of each item.
  template <class Items, class Write>
  auto list(const Items& items, Write write_one)
      -> Offset<flatbuffers::Vector<decltype(write_one(*items.begin()))>> {
    std::vector<decltype(write_one(*items.begin()))> written;
    written.reserve(items.size());
    for (const auto& item : items) written.push_back(write_one(item));
    check(builder_.GetSize() < (1U << 30),
          "the graph is too large for a .taper file, which has 1 GiB for it");
    return builder_.CreateVector(written);
  }
  Offset<flatbuffers::String> text(std::string_view string) {
    return builder_.CreateString(string.data(), string.size());
  }
  Offset<flatbuffers::Vector<Offset<flatbuffers::String>>> texts(const std::vector<std::string>& strings) {
    return list(strings, [&](const std::string& string) { return text(string); });
  }
  Offset<flatbuffers::Vector<int64_t>> numbers(const Shape& shape) {
    return builder_.CreateVector(shape.data(), shape.size());
  }

  // Appends bytes to the data, which is written after the tables. They must live until then.
  stored::Blob blob(std::string_view bytes) {
    data_.push_back(bytes);
    const int64_t offset = data_size_;
    data_size_ += round_up(std::ssize(bytes), kPackedBlobAlignment);
    return {offset, std::ssize(bytes), checksum_of(bytes), stored::Content::data};
  }

  stored::Blob storage_blob(const Storage& storage) {
    if (tiled_storages_.contains(&storage)) return {0, storage.size, 0, stored::Content::tiled};
    const std::string_view bytes(reinterpret_cast<const char*>(storage.data), storage.size);
    if (bytes.find_first_not_of('\0') == std::string_view::npos)
      return {0, storage.size, 0, stored::Content::zeros};
    return blob(bytes);
  }

  int index_of(const Storage* storage) {
    const auto [entry, is_new] = storage_indices_.try_emplace(storage, static_cast<int>(storages_.size()));
    if (is_new) storages_.push_back(storage);
    return entry->second;
  }

  Offset<stored::Tensor> tensor(const Tensor& t, int storage, bool is_pinned) {
    const auto sizes = numbers(t.shape());
    return stored::CreateTensor(builder_, code_of(t.dtype()), sizes, numbers(t.strides()), storage,
                                t.storage_offset(), t.impl_().dynamic_dims, is_pinned);
  }
  Offset<stored::Tensor> constant(const Tensor& t) {
    return tensor(t, is_meta(t) ? -1 : index_of(storage_of(t)), false);
  }

  // Writes a value. If the value is an input of a graph or the result of a node, `defining` is that graph.
  Offset<stored::Value> value(const Value& item, const Graph* defining = nullptr) {
    using enum stored::Kind;
    stored::Kind kind = none;
    int64_t integer_field = 0;
    Offset<flatbuffers::Vector<int64_t>> integers;
    Offset<flatbuffers::Vector<double>> reals;
    Offset<flatbuffers::String> string;
    Offset<stored::Tensor> tensor_field;
    Offset<flatbuffers::Vector<Offset<stored::Value>>> items;
    const Symbol id = symbol_of(item);
    const bool is_new = defining && id != kNoSymbol;
    const bool wrapped = item.is<Tensor>() && is_wrapped(item.get<Tensor>()) && !is_new;
    if (is_new) symbols_[id] = defined_count_++;
    if (id != kNoSymbol && !is_new) {
      kind = symbol;
      integer_field = symbols_.at(id);
    } else if (item.is<Scalar>() || wrapped) {
      const Scalar number = wrapped ? item.get<Tensor>().item() : item.get<Scalar>().example_();
      if (number.is_bool() || number.is_integer()) {
        kind = number.is_bool() ? boolean : integer;
        integer_field = number.to<int64_t>();
      } else {
        kind = real;
        const auto parts = std::bit_cast<std::array<double, 2>>(number.to<Complex>());
        reals = builder_.CreateVector(parts.data(), number.is_complex() ? 2 : 1);
      }
    } else if (item.is<Tensor>()) {
      kind = stored::Kind::tensor;
      tensor_field =
          is_new ? this->tensor(item.get<Tensor>(), -1, defining->pinned[id]) : constant(item.get<Tensor>());
    } else if (item.is<TensorList>()) {
      kind = tensors;
      items = list(item.get<TensorList>(), [&](const Tensor& t) { return value(t, defining); });
    } else if (item.is<SizeList>()) {
      kind = sizes;
      if (is_constant(item))
        integers = numbers(item.as<Shape>());
      else
        items = list(item.get<SizeList>(), [&](Size size) { return value(size); });
    } else if (item.is<Floats>()) {
      kind = floats;
      reals = builder_.CreateVector(item.get<Floats>());
    } else if (item.is<std::string>()) {
      kind = stored::Kind::text;
      string = this->text(item.get<std::string>());
    } else if (const std::optional<std::string> text_form = text_form_of(item)) {
      kind = stored::Kind::text;  // The reader parses and checks it when it binds the node's arguments.
      string = this->text(*text_form);
    } else if (item.is<DType>()) {
      kind = dtype;
      integer_field = code_of(item.get<DType>());
    } else if (item.is<MemoryFormat>()) {
      kind = memory_format;
      integer_field = static_cast<int64_t>(item.get<MemoryFormat>());
    } else if (item.is<Device>()) {
      kind = device;
      integer_field = item.get<Device>().is_meta() ? 1 : 0;
    } else if (item.is<Layout>()) {
      kind = layout;
    } else {
      check(item.is_none(), "{} cannot be saved", item.kind());
    }
    return stored::CreateValue(builder_, kind, is_new, wrapped, integer_field, integers, reals, string,
                               tensor_field, items);
  }

  Offset<flatbuffers::Vector<Offset<stored::Value>>> values(const Values& items,
                                                            const Graph* defining = nullptr) {
    return list(items, [&](const Value& item) { return value(item, defining); });
  }

  Offset<stored::Graph> graph(const Graph& source) {
    const Scoped own_symbols(symbols_, Symbols());
    const Scoped own_count(defined_count_, int64_t{0});
    const auto inputs = values(source.inputs, &source);
    const auto nodes = list(source.nodes, [&](const Node& node) {
      const auto name = [&](const Op* op) {
        return op ? builder_.CreateSharedString(op->name.data(), op->name.size()) : 0;
      };
      const auto op = name(node.op);
      const auto origin = name(node.origin);
      const auto arguments = values(node.inputs);
      const auto results = values(node.outputs, &source);
      const auto blocks = node.op ? 0 : list(node.blocks, [&](const Graph& block) { return graph(block); });
      const auto places =
          node.sources ? list(*node.sources, [&](const auto& info) { return sources_.index_of(info.get()); })
                       : 0;
      return stored::CreateNode(builder_, op, arguments, results, text(node.module), origin,
                                code_of(node.autocast), node.is_exact,
                                static_cast<stored::Control>(node.control), node.carried, node.scanned,
                                node.reversed, blocks, places, node.call);
    });
    return stored::CreateGraph(builder_, inputs, nodes, values(source.outputs));
  }

  Offset<stored::Tree> tree(const Tree& source) {
    const auto children = list(source.children, [&](const Tree& child) { return tree(child); });
    return stored::CreateTree(builder_, static_cast<stored::TreeKind>(source.kind), children,
                              values(source.keys), text(source.python_type), text(source.python_context));
  }

  Offset<stored::Signature> signature(const Signature& source) {
    const auto inputs = list(source.inputs, [&](const Signature::Input& input) {
      const auto name = text(input.name);
      const auto sizes = list(input.sizes, [&](const auto& size) {
        return value(size ? Value(std::string_view(size->text())) : Value());
      });
      return stored::CreateInput(builder_, name, input.is_constant ? value(input.example) : 0, sizes);
    });
    const auto ranges = list(source.ranges(), [&](const Signature::Range& range) {
      return stored::CreateRange(builder_, text(range.key.text()), range.low, range.high);
    });
    const auto guards = list(source.guards(), [&](const Expression& guard) { return text(guard.text()); });
    const auto arguments = tree(source.arguments);
    const auto names = texts(source.argument_names);
    const auto results = tree(source.results);
    const auto sizes = list(source.output_sizes, [&](const auto& formulas) {
      return stored::CreateOutputSizes(builder_, texts(formulas));
    });
    const auto defaults = list(source.defaults(), [&](const auto& entry) {
      return stored::CreateDefault(builder_, entry.first, entry.second.like, entry.second.value);
    });
    const auto twins = list(source.twins(), [&](const auto& entry) {
      return stored::CreateTwins(builder_, entry.first, entry.second);
    });
    return stored::CreateSignature(builder_, arguments, names, inputs, results, texts(source.output_names),
                                   ranges, guards, sizes, defaults, twins);
  }

  Offset<stored::LostGradients> lost_gradients(const LostGradients& lost) {
    const auto names = texts({lost.names.begin(), lost.names.end()});
    return stored::CreateLostGradients(builder_, names, text(lost.reason));
  }

  Offset<stored::TrainingGraph> training_graph(const TrainingGraph& training) {
    const auto nodes = graph(training.graph);
    const auto stored_signature = signature(training.signature);
    return stored::CreateTrainingGraph(builder_, nodes, stored_signature,
                                       lost_gradients(training.lost_gradients));
  }

  flatbuffers::FlatBufferBuilder builder_;
  std::set<const Storage*> tiled_storages_;  // The storages that tilings rebuild.
  std::map<const Storage*, int> storage_indices_;
  std::vector<const Storage*> storages_;
  std::vector<std::string_view> data_;
  int64_t data_size_ = 0;  // The size of the data so far.
  // How many values the present graph has defined, and the index of each.
  int64_t defined_count_ = 0;
  Symbols symbols_;
  Numbering<SourceInfo> sources_;
};

}  // namespace

void write_packed_file(const Exported& model, const OptimizedForFile& optimized, AtomicFile& file) {
  PackedWriter(optimized.tilings).write(model, optimized, file);
}

Bytes packed_file_in_memory(const Exported& model) {
  MemoryFile file;
  PackedWriter({}).write(model, {}, file);
  return file.bytes;
}

}  // namespace taper::detail
