// Reading a .taper file. The FlatBuffers verifier checks that the tables lie inside the file, and this reader
// checks that what they say makes sense.
#include <taper/ops.h>

#include "base/dtype_names.h"
#include "core/dispatch/bind.h"
#include "formats/containers/zip.h"
#include "formats/packed/migration.h"
#include "formats/packed/packed_file.h"
#include "formats/pt2/amendments.h"
#include "op_args.h"
#include "program_generated.h"

namespace taper::detail {
namespace {

constexpr const char* kDamaged = "the file is damaged: {}";

void expect(bool holds, const char* what) { check(holds, kDamaged, what); }

const stored::Program* verified(const Bytes& bytes, int64_t size) {
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(bytes.data), size, 1024,
                                 static_cast<uint32_t>(size / 4));
  return stored::VerifyProgramBuffer(verifier) ? stored::GetProgram(bytes.data) : nullptr;
}

// Converts an enumerator of the schema to Taper's enumerator of the same number.
template <class Enum, class Stored>
Enum known(Stored value) {
  expect(value <= Stored::MAX, "it has a kind that this version does not know");
  return static_cast<Enum>(value);
}

DType dtype_of_code(int64_t code) {
  const std::optional<DType> dtype = find_dtype(&DTypeNames::pt2, code);
  expect(dtype.has_value(), "a dtype is not known");
  return *dtype;
}

std::optional<DType> autocast_of_code(uint8_t code) {
  if (code == 0) return std::nullopt;
  const DType dtype = dtype_of_code(code);
  expect(is_half(dtype), "autocast has a type that is not a 16-bit float");
  return dtype;
}

Bytes zero_bytes(int64_t size) {
  Bytes bytes = Bytes::allocate(size);
  std::fill_n(bytes.data, size, std::byte{});
  return bytes;
}

// Whether an exported graph may hold this operator. Taper's other operators may change between releases, so
// only an optimized graph, which is a cache, may hold them.
bool is_lasting(const Op& op) {
  return !op.name.starts_with("taper::") || &op == &op_arithmetic::op || &op == &op_dequantize_int4::op ||
         &op == &op_fake_quantize_rows::op || &op == &op_fake_quantize_weight::op ||
         &op == &op_print_value::op;
}

// A tensor has an entry in `sizes` for each dimension, a symbolic number has one, and a constant has none.
bool has_fitting_sizes(const Signature::Input& input) {
  const bool is_tensor = input.example.is<Tensor>();
  if (input.is_constant) return input.sizes.empty() && !is_tensor;
  const int64_t expected = is_tensor ? input.example.get<Tensor>().dim() : 1;
  return symbol_of(input.example) != kNoSymbol && std::ssize(input.sizes) == expected;
}

class PackedReader {
 public:
  PackedReader(const Bytes& bytes, int64_t header_size)
      : bytes_(bytes), start_(round_up(header_size + 4, kPackedDataAlignment)), budget_(2 * header_size) {}

  Exported read(const stored::Program& p, const std::string& fingerprint) {
    read_storages(p);
    out_.sample_inputs = blob(*p.sample_inputs()).unverified();
    out_.archive = blob(*p.archive()).unverified();
    out_.deflated_archive_size = p.archive_size();
    expect(p.extra_files()->size() == p.extra_names()->size(), "the extra files do not match their names");
    for (uint32_t i = 0; i < p.extra_files()->size(); ++i) {
      const Bytes content = blob(*p.extra_files()->Get(i), true);
      out_.extra_files[text(p.extra_names()->Get(i))] = content.text();
    }
    bytes_.slice(start_, end_);  // It throws if even the last blob's padding is missing.
    read_weights(p);
    for (const stored::Payload* payload : *p.payloads())
      out_.payloads[storage(payload->storage()).get()] = {text(payload->entry()), text(payload->inner())};

    read_places(p);
    out_.graph = source_graph(*p.graph());
    out_.signature = signature(*p.signature(), out_.graph);
    out_.warnings = texts(*p.warnings());
    out_.torch_version = text(p.torch_version());
    out_.precision = autocast_of_code(p.precision());
    read_modes(p);
    if (p.version() == 1) {
      migrate_version_1(
          {.is_decomposed = p.is_decomposed(), .has_stochastic_depth = p.has_stochastic_depth()}, out_);
      return std::move(out_);
    }
    if (!p.optimized() || !out_.missing_operators.empty()) return std::move(out_);
    for (const stored::Node* n : *p.optimized()->nodes()) {
      if (n->op()) out_.optimized_operators.insert(text(n->op()));
    }
    // A selective build may lack some of those operators, and then optimizes the graph again.
    if (text(p.fingerprint()) == fingerprint && std::ranges::all_of(out_.optimized_operators, find_op)) {
      out_.optimized = graph(*p.optimized(), false, 0);
      clear_empty_tensors(*out_.optimized);
    }
    return std::move(out_);
  }

 private:
  // Tables may share their lists and strings, so a small file could stand for a huge graph. Everything that
  // is read is therefore charged to a budget in proportion to the file's size.
  void spend(int64_t count) {
    budget_ -= count;
    expect(budget_ >= 0, "it repeats its parts more than a writer would");
  }

  std::string text(const flatbuffers::String* s) {
    if (!s) return "";
    spend(s->size());
    return s->str();
  }

  std::vector<std::string> texts(const flatbuffers::Vector<flatbuffers::Offset<flatbuffers::String>>& all) {
    spend(all.size());
    std::vector<std::string> found;
    for (const flatbuffers::String* s : all) found.push_back(text(s));
    return found;
  }

  // FlatBuffers does not check that a list's elements are aligned.
  template <class T>
  std::vector<T> numbers(const flatbuffers::Vector<T>* list) {
    std::vector<T> found(list ? list->size() : 0);
    spend(std::ssize(found));
    if (!found.empty()) std::memcpy(found.data(), list->Data(), found.size() * sizeof(T));
    return found;
  }

  // Returns the next part of the data. It is compared with its checksum if the caller will read all of it
  // anyway.
  Bytes blob(const stored::Blob& b, bool is_read_anyway = false) {
    expect(b.offset() == end_ && b.content() == stored::Content::data, "its data is out of order");
    Bytes found = bytes_.slice(start_ + end_, b.size());
    end_ += round_up(b.size(), kPackedBlobAlignment);
    expect(!(bytes_.verify || is_read_anyway) || found.checksum() == b.checksum(),
           "some data does not match its checksum");
    return found;
  }

  void read_storages(const stored::Program& p) {
    for (const stored::Blob* b : *p.storages()) {
      expect(b->size() >= 0, "a size is negative");
      const auto content = known<stored::Content>(b->content());
      is_absent_.push_back(content == stored::Content::tiled);
      if (content == stored::Content::tiled) {
        storages_.push_back(std::make_shared<Storage>(b->size()));
      } else {
        // The alignment of float64 is enough for a tensor of any dtype.
        const Bytes data = content == stored::Content::zeros ? zero_bytes(b->size()) : blob(*b);
        storages_.push_back(storage_over(data, DType::float64));
      }
    }
  }

  // Throws if there is no such storage, so it also serves as a check of an index.
  const std::shared_ptr<Storage>& storage(int index) const {
    expect(index >= 0 && index < std::ssize(storages_), "a tensor has no storage");
    return storages_[index];
  }

  // Only a weight `may_be_absent`, which means that its storage is rebuilt from tilings.
  Tensor tensor(const stored::Tensor& t, bool may_be_absent = false) {
    const Spec spec{numbers(t.sizes()), dtype_of_code(t.dtype()), numbers(t.strides())};
    expect(spec.shape.size() == spec.strides.size(), "a tensor's sizes do not match its strides");
    Tensor made = make_tensor(t.storage() == -1 ? nullptr : storage(t.storage()), spec, t.offset());
    expect(t.storage() == -1 || may_be_absent || !is_absent_[t.storage()], "a constant has no data");
    return made;
  }

  void read_weights(const stored::Program& p) {
    for (const stored::Weight* w : *p.weights()) {
      storage(w->tensor()->storage());
      out_.weights.push_back({text(w->name()), known<Weight::Kind>(w->kind()), tensor(*w->tensor(), true)});
    }
    std::vector<Tiling> tilings;
    std::vector<bool> is_tiled(storages_.size());
    for (const stored::Tiling* t : *p.tilings()) {
      storage(t->weight()->storage());
      storage(t->packed()->storage());
      is_tiled[t->weight()->storage()] = true;
      const Tiling& tiling = tilings.emplace_back(
          Tiling{tensor(*t->weight(), true), tensor(*t->packed()), t->first(), t->outputs()});
      expect(tiling.weight.dim() >= 2 && tiling.packed.dtype() == DType::float32 &&
                 tiling.packed.is_contiguous(),
             "a packed weight is not words");
    }
    expect(is_tiled == is_absent_, "a weight has no data, or has it twice");
    out_.tilings = std::move(tilings);
  }

  Scalar number(const stored::Value& v) {
    if (v.kind() != stored::Kind::real)
      return v.kind() == stored::Kind::boolean ? Scalar(v.integer() != 0) : Scalar(v.integer());
    const Floats parts = numbers(v.reals());
    expect(parts.size() == 1 || parts.size() == 2, "a number has no value");
    return parts.size() == 1 ? Scalar(parts[0]) : Scalar(Complex(parts[0], parts[1]));
  }

  // Reads a value. If the value is an input of a graph or the result of a node, `defining` is that graph.
  Value value(const stored::Value& v, Graph* defining = nullptr) {
    using enum stored::Kind;
    spend(1);
    // An input or a result is a new value or a constant number. Anywhere else, no value is new.
    const bool suits_definition =
        v.kind() != symbol && (v.is_new() || v.kind() != stored::Kind::tensor) && !v.is_wrapped();
    expect(defining ? suits_definition : !v.is_new(), "a value is defined in the wrong place");
    for (uint32_t i = 0; v.items() && i < v.items()->size(); ++i)
      expect(!v.items()->Get(i)->items(), "a list holds a list");
    spend(v.items() ? v.items()->size() : 0);
    Value found;
    switch (known<stored::Kind>(v.kind())) {
      case none:
        break;
      case symbol:
        expect(v.integer() >= 0 && v.integer() < std::ssize(defined_),
               "a value is used before it is defined");
        found = defined_[v.integer()];
        break;
      case stored::Kind::tensor:
        expect(v.tensor() != nullptr, "a tensor is not described");
        found = this->tensor(*v.tensor());
        if (!v.is_new()) break;
        found = defined_.emplace_back(defining->add_tensor(found.get<Tensor>(), v.tensor()->dynamic_dims()));
        defining->pinned.back() = v.tensor()->is_pinned();
        break;
      case tensors:
        found = TensorList();
        for (const Value& item : values(v.items(), defining))
          found.get<TensorList>().push_back(item.as<Tensor>());
        break;
      case boolean:
      case integer:
      case real:
        found = v.is_new() ? defined_.emplace_back(defining->add_number(number(v))) : number(v);
        break;
      case sizes:
        expect(!defining, "a list of sizes is a result");
        found = Shape(numbers(v.integers()));
        for (const Value& item : values(v.items())) found.get<SizeList>().push_back(item.as<Size>());
        break;
      case floats:
        return numbers(v.reals());
      case stored::Kind::text:
        return std::string_view(this->text(v.text()));
      case dtype:
        return dtype_of_code(v.integer());
      case device:
        return Device(v.integer() == 1 ? "meta" : "cpu");
      case layout:
        return Layout::strided;
      case memory_format:
        expect(v.integer() >= 0 && v.integer() <= 3, "a memory format is not known");
        return static_cast<MemoryFormat>(v.integer());
    }
    return v.is_wrapped() && found.is<Scalar>() ? Value(wrap(found.get<Scalar>())) : found;
  }

  Values values(const flatbuffers::Vector<flatbuffers::Offset<stored::Value>>* list,
                Graph* defining = nullptr) {
    Values found;
    for (uint32_t i = 0; list && i < list->size(); ++i) found.push_back(value(*list->Get(i), defining));
    return found;
  }

  void read_places(const stored::Program& p) {
    if (!p.places() || !p.stacks()) return;
    std::vector<std::shared_ptr<const std::string>> stacks;
    for (std::string& stack : texts(*p.stacks()))
      stacks.push_back(std::make_shared<std::string>(std::move(stack)));
    for (const stored::Place* place : *p.places()) {
      expect(place->stack() < std::ssize(stacks) && place->elements() >= 0, "a node's place is not known");
      places_.push_back(std::make_shared<SourceInfo>(SourceInfo{
        text(place->module_path()), text(place->op()), place->stack() < 0 ? nullptr : stacks[place->stack()],
        place->elements(), place->is_product()}));
    }
  }

  SourceInfos places(const stored::Node& n) {
    std::vector<std::shared_ptr<const SourceInfo>> found;
    for (const uint32_t index : numbers(n.places())) {
      expect(index < places_.size() && found.size() < kMaxSources, "a node's place is not known");
      found.push_back(places_[index]);
    }
    return found.empty() ? nullptr : std::make_shared<SourceInfos::element_type>(std::move(found));
  }

  // Returns nothing if the node's operator is missing. `is_source` tells an exported graph from an optimized
  // one.
  std::optional<Node> node(const stored::Node& n, Graph& g, bool is_source, int depth) {
    Node made{.inputs = values(n.inputs()),
              .autocast = autocast_of_code(n.autocast()),
              .module = text(n.module_path()),
              .is_exact = n.is_exact(),
              .control = known<Control>(n.control()),
              .carried = n.carried(),
              .scanned = n.scanned(),
              .reversed = n.reversed()};
    made.outputs = values(n.outputs(), &g);
    for (uint32_t i = 0; n.blocks() && i < n.blocks()->size(); ++i)
      made.blocks.push_back(graph(*n.blocks()->Get(i), is_source, depth + 1));
    if (n.op()) {
      expect(n.op()->size() <= 1024, "an operator's name is too long");
      const std::string name = n.op()->str();
      made.op = find_op(name);
      if (is_source && !name.starts_with("taper::")) out_.operators.insert(name);
      if (!made.op || (is_source && !is_lasting(*made.op))) {
        out_.missing_operators.insert(name);
        return std::nullopt;
      }
      expect(made.inputs.size() <= made.op->parameters.size(), "an operator has too many arguments");
      std::vector<Argument> arguments;
      for (size_t i = 0; i < made.inputs.size(); ++i)
        arguments.push_back({made.op->parameters[i].name, made.inputs[i]});
      made.inputs = bind_arguments(*made.op, arguments);
      if (n.origin() && !is_source) made.origin = find_op(n.origin()->string_view().substr(0, 1024));
    }
    check_node(made);
    made.places = places_.empty() ? place_of(made, nullptr) : places(n);
    return made;
  }

  Graph graph(const stored::Graph& stored, bool is_source, int depth) {
    check_limit(Limit::nesting, depth, "graphs are nested more than {} deep");
    const Scoped own_values(defined_, Values());
    Graph g;
    g.inputs = values(stored.inputs(), &g);
    for (const stored::Node* n : *stored.nodes()) {
      if (std::optional<Node> made = node(*n, g, is_source, depth)) g.nodes.push_back(std::move(*made));
    }
    g.outputs = values(stored.outputs());
    return g;
  }

  // Reads an exported graph, whose first inputs must match the weights.
  Graph source_graph(const stored::Graph& stored) {
    Graph g = graph(stored, true, 0);
    expect(g.inputs.size() >= out_.weights.size(), "the graph has fewer inputs than there are weights");
    for (size_t i = 0; i < out_.weights.size(); ++i) {
      const Tensor& declared = g.inputs[i].get<Tensor>();
      const Tensor& weight = out_.weights[i].tensor;
      expect(declared.shape() == weight.shape() && declared.dtype() == weight.dtype(),
             "a weight does not match the graph");
    }
    if (clear_empty_tensors(g)) out_.operators.emplace(op_zero_::op.name);
    return g;
  }

  LostGradients lost_gradients(const stored::LostGradients* stored) {
    if (!stored) return {};
    const std::vector<std::string> names = texts(*stored->names());
    return {std::set<std::string>(names.begin(), names.end()), text(stored->reason())};
  }

  void read_modes(const stored::Program& p) {
    out_.is_training = p.is_training();
    out_.starts_training = p.starts_training();
    out_.training_refusal = text(p.training_refusal());
    out_.lost_gradients = lost_gradients(p.lost_gradients());
    if (!p.training()) return;
    TrainingGraph& training = out_.training.emplace();
    training.graph = source_graph(*p.training()->graph());
    training.signature = signature(*p.training()->signature(), training.graph);
    training.lost_gradients = lost_gradients(p.training()->lost_gradients());
    expect(p.version() > 1 && !out_.is_training && training.signature.takes_the_inputs_of(out_.signature),
           "its two modes do not match");
  }

  Tree tree(const stored::Tree& stored, int depth) {
    check_limit(Limit::nesting, depth, "the arguments or results are nested more than {} deep");
    Tree t{known<Tree::Kind>(stored.kind()), {}, values(stored.keys())};
    for (const stored::Tree* child : *stored.children()) t.children.push_back(tree(*child, depth + 1));
    const bool has_keys = t.kind == Tree::Kind::dict || t.kind == Tree::Kind::named_tuple;
    expect((t.keys.size() == t.children.size() || (!has_keys && t.keys.empty())) &&
               (t.kind != Tree::Kind::leaf || t.children.empty()) &&
               std::ranges::all_of(
                   t.keys, [](const Value& key) { return key.is<Scalar>() || key.is<std::string>(); }),
           "the nesting of the arguments or results does not match its keys");
    return t;
  }

  Signature signature(const stored::Signature& stored, const Graph& g) {
    Signature s;
    s.arguments = tree(*stored.arguments(), 0);
    s.results = tree(*stored.results(), 0);
    s.argument_names = texts(*stored.argument_names());
    s.output_names = texts(*stored.output_names());
    for (uint32_t i = 0; stored.output_sizes() && i < stored.output_sizes()->size(); ++i) {
      spend(1);
      s.output_sizes.push_back(texts(*stored.output_sizes()->Get(i)->formulas()));
    }
    size_t next =
        out_.weights.size();  // The graph's input that the next input which is not a constant stands for.
    for (const stored::Input* given : *stored.inputs()) {
      Signature::Input input{text(given->name()), Value(), given->constant() != nullptr};
      if (input.is_constant) {
        input.example = value(*given->constant());
      } else {
        expect(next < g.inputs.size(), "the signature has more inputs than the graph");
        input.example = g.inputs[next];
        ++next;
      }
      for (const Value& size : values(given->sizes()))
        input.sizes.push_back(size.is_none() ? std::nullopt
                                             : std::optional(s.parse_size(size.get<std::string>())));
      expect(has_fitting_sizes(input), "an input of the signature is not the graph's");
      s.inputs.push_back(std::move(input));
    }
    const std::vector<Tree>& parts = s.arguments.children;
    expect(next == g.inputs.size() && parts.size() == 2 && parts[0].kind == Tree::Kind::tuple &&
               parts[1].kind == Tree::Kind::dict &&
               s.argument_names.size() == parts[0].children.size() + parts[1].children.size() &&
               s.arguments.leaves() == std::ssize(s.inputs) && s.results.leaves() == std::ssize(g.outputs) &&
               s.output_names.size() == g.outputs.size(),
           "the signature does not match the graph's inputs and outputs");
    for (const stored::Range* range : *stored.ranges())
      s.add_range(text(range->key()), range->low(), range->high());
    for (const std::string& guard : texts(*stored.guards())) s.add_guard(guard);
    for (uint32_t i = 0; stored.defaults() && i < stored.defaults()->size(); ++i) {
      const stored::Default& fill = *stored.defaults()->Get(i);
      s.add_default(fill.input(), {fill.like(), fill.value()});
    }
    for (uint32_t i = 0; stored.twins() && i < stored.twins()->size(); ++i)
      s.add_twins(stored.twins()->Get(i)->unread(), stored.twins()->Get(i)->read());
    return s;
  }

  Bytes bytes_;
  int64_t start_;    // Where the data begins in the file.
  int64_t end_ = 0;  // Where the next blob must begin in the data.
  int64_t budget_;   // What spend() has left.
  std::vector<std::shared_ptr<const SourceInfo>> places_;
  Exported out_;
  std::vector<std::shared_ptr<Storage>> storages_;
  std::vector<bool> is_absent_;  // For each storage, whether tilings must rebuild it.
  Values defined_;  // The values of the graph that is being read, in the order of their definitions.
};

}  // namespace

std::optional<int64_t> packed_header_size(const Bytes& bytes) {
  const stored::Program* program =
      verified(bytes, std::min<int64_t>(bytes.size, FLATBUFFERS_MAX_BUFFER_SIZE - 1));
  const auto is_aligned = [](const void* p) { return reinterpret_cast<uintptr_t>(p) % 8 == 0; };
  if (!program || !is_aligned(program->sizes()) || !is_aligned(program->sample_inputs()) ||
      !is_aligned(program->archive()))
    return std::nullopt;
  for (const auto* blobs : {program->storages(), program->extra_files()}) {
    if (blobs->size() > 0 && !is_aligned(blobs->Data())) return std::nullopt;
  }
  const int64_t size = program->sizes()->header();
  if (size < 8 || size > std::min<int64_t>(bytes.size - 4, FLATBUFFERS_MAX_BUFFER_SIZE - 1))
    return std::nullopt;
  return size;
}

Exported read_packed_file(const Bytes& bytes, const std::string& fingerprint) {
  const std::optional<int64_t> size = packed_header_size(bytes);
  check(size.has_value(), "the file is damaged or was cut short: its tables cannot be read");
  expect(checksum_of(bytes.text().substr(0, *size)) == bytes.number<uint32_t>(*size),
         "its graph does not match its checksum");
  const stored::Program& program = *stored::GetProgram(bytes.data);
  check(program.version() >= 1 && program.version() <= kPackedFileVersion,
        "the file has format version {}, and this Taper reads up to version {}. A newer one may read it",
        program.version(), kPackedFileVersion);
  try {
    return PackedReader(bytes, *size).read(program, fingerprint);
  } catch (const Undecided&) {
    fail(kDamaged, "a flag that must be a constant depends on the inputs");
  }
}

}  // namespace taper::detail
