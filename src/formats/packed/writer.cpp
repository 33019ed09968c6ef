// Writing a .taper file. FlatBuffers builds a table's children before the table, and C++ does not order the
// evaluation of arguments. So all children but one are named variables, which keeps the output the same on
// every compiler.
#include "base/dtype_names.h"
#include "formats/containers/zip.h"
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

class PackedWriter {
 public:
  explicit PackedWriter(const std::vector<Tiling>& tilings) {
    for (const Tiling& tiling : tilings) absent_.insert(storage_of(tiling.weight));
  }

  void write(const Exported& model, const OptimizedForFile& optimized, AtomicFile& file) {
    const auto weights = list(model.weights, [&](const Weight& w) {
      return stored::CreateWeight(b_, text(w.name), static_cast<stored::WeightKind>(w.kind),
                                  constant(w.tensor));
    });
    const auto tilings = list(optimized.tilings, [&](const Tiling& t) {
      const auto weight = constant(t.weight);
      return stored::CreateTiling(b_, weight, constant(t.packed), t.first, t.outputs);
    });
    const auto source = graph(model.graph);
    const auto training = model.training ? training_graph(*model.training) : Offset<stored::TrainingGraph>();
    const auto cached = optimized.graph ? graph(*optimized.graph) : Offset<stored::Graph>();
    const auto payloads = list(model.payloads, [&](const auto& payload) {
      const auto entry = text(payload.second.first);
      return stored::CreatePayload(b_, index_of(payload.first), entry, text(payload.second.second));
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
    const auto storage_list = b_.CreateVectorOfStructs(storages);
    const auto extra_list = b_.CreateVectorOfStructs(extras);
    const auto names = texts(extra_names);
    const auto calling = signature(model.signature);
    const auto warnings = texts(model.warnings);
    const auto torch_version = text(model.torch_version);
    Numbering<std::string> stacks;
    const auto places = list(places_.items, [&](const SourceInfo* p) {
      const auto module = text(p->module);
      return stored::CreatePlace(b_, module, text(p->op), p->stack ? stacks.index_of(p->stack.get()) : -1,
                                 p->elements, p->is_product);
    });
    const auto stack_list =
        list(stacks.items, [&](const std::string* stack) { return text(portable_stack(*stack)); });
    const auto refusal = text(model.training_refusal);
    const auto lost = lost_gradients(model.lost_gradients);
    stored::FinishProgramBuffer(
        b_, stored::CreateProgram(b_, kPackedFileVersion, &sizes, storage_list, &samples, &archive,
                                  extra_list, names, archive_size, payloads, weights, tilings, source,
                                  calling, warnings, torch_version, model.is_training,
                                  model.starts_training.value_or(model.is_training), false, false,
                                  code_of(model.precision), cached, text(optimized.fingerprint), places,
                                  stack_list, training, refusal, lost));
    write_finished_buffer(file);
  }

 private:
  using Symbols = std::map<Symbol, int64_t>;

  void write_finished_buffer(AtomicFile& file) {
    // The buffer records its own size, which is known only now.
    auto* sizes = const_cast<stored::Sizes*>(stored::GetProgram(b_.GetBufferPointer())->sizes());
    *sizes = stored::Sizes(b_.GetSize());

    std::string header(reinterpret_cast<const char*>(b_.GetBufferPointer()), b_.GetSize());
    const uint32_t checksum = checksum_of(header);
    header.append(reinterpret_cast<const char*>(&checksum), sizeof checksum);
    header.resize(round_up(std::ssize(header), kPackedDataAlignment));
    file.write(header);
    for (const std::string_view part : data_) {
      file.write(part);
      file.write(std::string(round_up(std::ssize(part), kPackedBlobAlignment) - std::ssize(part), 0));
    }
  }

  // Writes a vector of what `write_one` makes of each item.
  template <class Items, class Write>
  auto list(const Items& items, Write write_one)
      -> Offset<flatbuffers::Vector<decltype(write_one(*items.begin()))>> {
    std::vector<decltype(write_one(*items.begin()))> written;
    written.reserve(items.size());
    for (const auto& item : items) written.push_back(write_one(item));
    check(b_.GetSize() < (1U << 30), "the graph is too large for a .taper file, which has 1 GiB for it");
    return b_.CreateVector(written);
  }
  Offset<flatbuffers::String> text(std::string_view s) { return b_.CreateString(s.data(), s.size()); }
  Offset<flatbuffers::Vector<Offset<flatbuffers::String>>> texts(const std::vector<std::string>& all) {
    return list(all, [&](const std::string& s) { return text(s); });
  }
  Offset<flatbuffers::Vector<int64_t>> numbers(const Shape& shape) {
    return b_.CreateVector(shape.data(), shape.size());
  }

  // Appends bytes to the data, which is written after the tables. They must live until then.
  stored::Blob blob(std::string_view bytes) {
    data_.push_back(bytes);
    const int64_t offset = end_;
    end_ += round_up(std::ssize(bytes), kPackedBlobAlignment);
    return {offset, std::ssize(bytes), checksum_of(bytes), stored::Content::data};
  }

  stored::Blob storage_blob(const Storage& storage) {
    if (absent_.contains(&storage)) return {0, storage.size, 0, stored::Content::tiled};
    const std::string_view bytes(reinterpret_cast<const char*>(storage.data), storage.size);
    if (bytes.find_first_not_of('\0') == std::string_view::npos)
      return {0, storage.size, 0, stored::Content::zeros};
    return blob(bytes);
  }

  int index_of(const Storage* storage) {
    const auto [entry, is_new] = indices_.try_emplace(storage, static_cast<int>(storages_.size()));
    if (is_new) storages_.push_back(storage);
    return entry->second;
  }

  Offset<stored::Tensor> tensor(const Tensor& t, int storage, bool is_pinned) {
    const auto sizes = numbers(t.shape());
    return stored::CreateTensor(b_, code_of(t.dtype()), sizes, numbers(t.strides()), storage,
                                t.storage_offset(), t.impl_().dynamic_dims, is_pinned);
  }
  Offset<stored::Tensor> constant(const Tensor& t) {
    return tensor(t, is_meta(t) ? -1 : index_of(storage_of(t)), false);
  }

  // Writes a value. If the value is an input of a graph or the result of a node, `defining` is that graph.
  Offset<stored::Value> value(const Value& v, const Graph* defining = nullptr) {
    using enum stored::Kind;
    stored::Kind kind = none;
    int64_t whole = 0;
    Offset<flatbuffers::Vector<int64_t>> integers;
    Offset<flatbuffers::Vector<double>> reals;
    Offset<flatbuffers::String> string;
    Offset<stored::Tensor> described;
    Offset<flatbuffers::Vector<Offset<stored::Value>>> items;
    const Symbol id = symbol_of(v);
    const bool is_new = defining && id != kNoSymbol;
    const bool wrapped = v.is<Tensor>() && is_wrapped(v.get<Tensor>()) && !is_new;
    if (is_new) symbols_[id] = defined_++;
    if (id != kNoSymbol && !is_new) {
      kind = symbol;
      whole = symbols_.at(id);
    } else if (v.is<Scalar>() || wrapped) {
      const Scalar n = wrapped ? v.get<Tensor>().item() : v.get<Scalar>().example_();
      if (n.is_bool() || n.is_integer()) {
        kind = n.is_bool() ? boolean : integer;
        whole = n.to<int64_t>();
      } else {
        kind = real;
        const auto parts = std::bit_cast<std::array<double, 2>>(n.to<Complex>());
        reals = b_.CreateVector(parts.data(), n.is_complex() ? 2 : 1);
      }
    } else if (v.is<Tensor>()) {
      kind = stored::Kind::tensor;
      described =
          is_new ? this->tensor(v.get<Tensor>(), -1, defining->pinned[id]) : constant(v.get<Tensor>());
    } else if (v.is<TensorList>()) {
      kind = tensors;
      items = list(v.get<TensorList>(), [&](const Tensor& t) { return value(t, defining); });
    } else if (v.is<SizeList>()) {
      kind = sizes;
      if (is_constant(v))
        integers = numbers(v.as<Shape>());
      else
        items = list(v.get<SizeList>(), [&](Size size) { return value(size); });
    } else if (v.is<Floats>()) {
      kind = floats;
      reals = b_.CreateVector(v.get<Floats>());
    } else if (v.is<std::string>()) {
      kind = stored::Kind::text;
      string = this->text(v.get<std::string>());
    } else if (const std::optional<std::string> text_form = text_form_of(v)) {
      kind = stored::Kind::text;  // The reader parses and checks it when it binds the node's arguments.
      string = this->text(*text_form);
    } else if (v.is<DType>()) {
      kind = dtype;
      whole = code_of(v.get<DType>());
    } else if (v.is<MemoryFormat>()) {
      kind = memory_format;
      whole = static_cast<int64_t>(v.get<MemoryFormat>());
    } else if (v.is<Device>()) {
      kind = device;
      whole = v.get<Device>().is_meta() ? 1 : 0;
    } else if (v.is<Layout>()) {
      kind = layout;
    } else {
      check(v.is_none(), "{} cannot be saved", v.kind());
    }
    return stored::CreateValue(b_, kind, is_new, wrapped, whole, integers, reals, string, described, items);
  }

  Offset<flatbuffers::Vector<Offset<stored::Value>>> values(const Values& all,
                                                            const Graph* defining = nullptr) {
    return list(all, [&](const Value& v) { return value(v, defining); });
  }

  Offset<stored::Graph> graph(const Graph& g) {
    const Scoped own_symbols(symbols_, Symbols());
    const Scoped own_count(defined_, int64_t{0});
    const auto inputs = values(g.inputs, &g);
    const auto nodes = list(g.nodes, [&](const Node& n) {
      const auto name = [&](const Op* op) {
        return op ? b_.CreateSharedString(op->name.data(), op->name.size()) : 0;
      };
      const auto op = name(n.op);
      const auto origin = name(n.origin);
      const auto arguments = values(n.inputs);
      const auto results = values(n.outputs, &g);
      const auto blocks = n.op ? 0 : list(n.blocks, [&](const Graph& block) { return graph(block); });
      const auto places =
          n.places ? list(*n.places, [&](const auto& p) { return places_.index_of(p.get()); }) : 0;
      return stored::CreateNode(b_, op, arguments, results, text(n.module), origin, code_of(n.autocast),
                                n.is_exact, static_cast<stored::Control>(n.control), n.carried, n.scanned,
                                n.reversed, blocks, places);
    });
    return stored::CreateGraph(b_, inputs, nodes, values(g.outputs));
  }

  Offset<stored::Tree> tree(const Tree& t) {
    const auto children = list(t.children, [&](const Tree& child) { return tree(child); });
    return stored::CreateTree(b_, static_cast<stored::TreeKind>(t.kind), children, values(t.keys));
  }

  Offset<stored::Signature> signature(const Signature& s) {
    const auto inputs = list(s.inputs, [&](const Signature::Input& input) {
      const auto name = text(input.name);
      const auto sizes = list(input.sizes, [&](const auto& size) {
        return value(size ? Value(std::string_view(size->text())) : Value());
      });
      return stored::CreateInput(b_, name, input.is_constant ? value(input.example) : 0, sizes);
    });
    const auto ranges = list(s.ranges(), [&](const Signature::Range& r) {
      return stored::CreateRange(b_, text(r.key.text()), r.low, r.high);
    });
    const auto guards = list(s.guards(), [&](const Expression& guard) { return text(guard.text()); });
    const auto arguments = tree(s.arguments);
    const auto names = texts(s.argument_names);
    const auto results = tree(s.results);
    const auto sizes = list(
        s.output_sizes, [&](const auto& formulas) { return stored::CreateOutputSizes(b_, texts(formulas)); });
    const auto defaults = list(s.defaults(), [&](const auto& entry) {
      return stored::CreateDefault(b_, entry.first, entry.second.like, entry.second.value);
    });
    const auto twins = list(
        s.twins(), [&](const auto& entry) { return stored::CreateTwins(b_, entry.first, entry.second); });
    return stored::CreateSignature(b_, arguments, names, inputs, results, texts(s.output_names), ranges,
                                   guards, sizes, defaults, twins);
  }

  Offset<stored::LostGradients> lost_gradients(const LostGradients& lost) {
    const auto names = texts({lost.names.begin(), lost.names.end()});
    return stored::CreateLostGradients(b_, names, text(lost.reason));
  }

  Offset<stored::TrainingGraph> training_graph(const TrainingGraph& training) {
    const auto nodes = graph(training.graph);
    const auto calling = signature(training.signature);
    return stored::CreateTrainingGraph(b_, nodes, calling, lost_gradients(training.lost_gradients));
  }

  flatbuffers::FlatBufferBuilder b_;
  std::set<const Storage*> absent_;  // The storages that tilings rebuild.
  std::map<const Storage*, int> indices_;
  std::vector<const Storage*> storages_;
  std::vector<std::string_view> data_;
  int64_t end_ = 0;  // The size of the data so far.
  // How many values the present graph has defined, and the index of each.
  int64_t defined_ = 0;
  Symbols symbols_;
  Numbering<SourceInfo> places_;
};

}  // namespace

void write_packed_file(const Exported& model, const OptimizedForFile& optimized, AtomicFile& file) {
  PackedWriter(optimized.tilings).write(model, optimized, file);
}

}  // namespace taper::detail
