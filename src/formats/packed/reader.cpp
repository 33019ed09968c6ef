// Reading a .taper file. The FlatBuffers verifier checks that the tables lie inside the file, and this reader
// checks that what they say makes sense.
#include <taper/ops.h>

#include "base/dtype_names.h"
#include "base/optional_parts.h"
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

// Returns the root table if the first `size` bytes pass the FlatBuffers verifier, and otherwise null. Tables
// may nest 1024 deep, and each takes at least four bytes.
const stored::Program* verified_program(const Bytes& bytes, int64_t size) {
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(bytes.data), size, 1024,
                                 static_cast<uint32_t>(size / 4));
  return stored::VerifyProgramBuffer(verifier) ? stored::GetProgram(bytes.data) : nullptr;
}

// Converts an enumerator of the schema to Taper's enumerator of the same number.
template <class Enum, class Stored>
Enum checked_enum(Stored value) {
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
bool is_stable_op(const Op& op) {
  return !op.name.starts_with("taper::") || &op == &op_arithmetic::op || &op == &op_dequantize_int4::op ||
         &op == &op_fake_quantize_rows::op || &op == &op_fake_quantize_groups::op ||
         &op == &op_fake_quantize_weight::op || &op == &op_print_value::op ||
         op.name == "taper::linear_cross_entropy";  // By name, so that a small build need not link it.
}

// A tensor has an entry in `sizes` for each dimension, a symbolic number has one, and a constant has none.
bool has_matching_sizes(const Signature::Input& input) {
  const bool is_tensor = input.example.is<Tensor>();
  if (input.is_constant) return input.sizes.empty() && !is_tensor;
  const int64_t expected = is_tensor ? input.example.get<Tensor>().dim() : 1;
  return symbol_of(input.example) != kNoSymbol && std::ssize(input.sizes) == expected;
}

class PackedReader {
 public:
  PackedReader(const Bytes& bytes, int64_t header_size)
      : bytes_(bytes),
        data_start_(round_up(header_size + 4, kPackedDataAlignment)),
        budget_(2 * header_size) {}

  Exported read(const stored::Program& program, const std::string& fingerprint) {
    read_storages(program);
    model_.sample_inputs = blob(*program.sample_inputs()).unverified();
    model_.archive = blob(*program.archive()).unverified();
    model_.deflated_archive_size = program.archive_size();
    expect(program.extra_files()->size() == program.extra_names()->size(),
           "the extra files do not match their names");
    for (uint32_t i = 0; i < program.extra_files()->size(); ++i) {
      const Bytes content = blob(*program.extra_files()->Get(i), true);
      model_.extra_files[text(program.extra_names()->Get(i))] = content.text();
    }
    bytes_.slice(data_start_, next_offset_);  // It throws if even the last blob's padding is missing.
    read_weights(program);
    for (const stored::Payload* payload : *program.payloads())
      model_.payloads[storage(payload->storage()).get()] = {text(payload->entry()), text(payload->inner())};

    read_source_infos(program);
    read_modules(program);
    model_.graph = source_graph(*program.graph());
    model_.signature = signature(*program.signature(), model_.graph);
    model_.warnings = texts(*program.warnings());
    model_.torch_version = text(program.torch_version());
    model_.precision = autocast_of_code(program.precision());
    read_modes(program);
    if (program.version() == 1) {
      migrate_version_1(
          {.is_decomposed = program.is_decomposed(), .has_stochastic_depth = program.has_stochastic_depth()},
          model_);
      return std::move(model_);
    }
    if (!program.optimized() || !model_.missing_operators.empty()) return std::move(model_);
    for (const stored::Node* node_entry : *program.optimized()->nodes()) {
      if (node_entry->op()) model_.optimized_operators.insert(text(node_entry->op()));
    }
    // A selective build may lack some of those operators, and then optimizes the graph again.
    if (text(program.fingerprint()) == fingerprint &&
        std::ranges::all_of(model_.optimized_operators, find_op)) {
      model_.optimized = graph(*program.optimized(), false, 0);
      clear_empty_tensors(*model_.optimized);
    }
    return std::move(model_);
  }

 private:
  // Tables may share their lists and strings, so a small file could stand for a huge graph. Everything that
  // is read is therefore charged to a budget in proportion to the file's size.
  void spend(int64_t count) {
    budget_ -= count;
    expect(budget_ >= 0, "it repeats its parts more than a writer would");
  }

  std::string text(const flatbuffers::String* string) {
    if (!string) return "";
    spend(string->size());
    return string->str();
  }

  std::vector<std::string> texts(const flatbuffers::Vector<flatbuffers::Offset<flatbuffers::String>>& list) {
    spend(list.size());
    std::vector<std::string> result;
    for (const flatbuffers::String* string : list) result.push_back(text(string));
    return result;
  }

  // FlatBuffers does not check that a list's elements are aligned.
  template <class T>
  std::vector<T> numbers(const flatbuffers::Vector<T>* list) {
    std::vector<T> result(list ? list->size() : 0);
    spend(std::ssize(result));
    if (!result.empty()) std::memcpy(result.data(), list->Data(), result.size() * sizeof(T));
    return result;
  }

  // Returns the next part of the data. It is compared with its checksum if the caller will read all of it
  // anyway.
  Bytes blob(const stored::Blob& entry, bool is_read_anyway = false) {
    expect(entry.offset() == next_offset_ && entry.content() == stored::Content::data,
           "its data is out of order");
    Bytes result = bytes_.slice(data_start_ + next_offset_, entry.size());
    next_offset_ += round_up(entry.size(), kPackedBlobAlignment);
    expect(!(bytes_.verify || is_read_anyway) || result.checksum() == entry.checksum(),
           "some data does not match its checksum");
    return result;
  }

  void read_storages(const stored::Program& program) {
    for (const stored::Blob* entry : *program.storages()) {
      expect(entry->size() >= 0, "a size is negative");
      const auto content = checked_enum<stored::Content>(entry->content());
      is_absent_.push_back(content == stored::Content::tiled);
      if (content == stored::Content::tiled) {
        storages_.push_back(std::make_shared<Storage>(entry->size()));
      } else {
        // The alignment of float64 is enough for a tensor of any dtype.
        const Bytes data = content == stored::Content::zeros ? zero_bytes(entry->size()) : blob(*entry);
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
  Tensor tensor(const stored::Tensor& entry, bool may_be_absent = false) {
    const Spec spec{numbers(entry.sizes()), dtype_of_code(entry.dtype()), numbers(entry.strides())};
    expect(spec.shape.size() == spec.strides.size(), "a tensor's sizes do not match its strides");
    Tensor result =
        make_tensor(entry.storage() == -1 ? nullptr : storage(entry.storage()), spec, entry.offset());
    expect(entry.storage() == -1 || may_be_absent || !is_absent_[entry.storage()], "a constant has no data");
    return result;
  }

  void read_weights(const stored::Program& program) {
    for (const stored::Weight* weight : *program.weights()) {
      storage(weight->tensor()->storage());
      model_.weights.push_back({text(weight->name()), checked_enum<Weight::Kind>(weight->kind()),
                                tensor(*weight->tensor(), true), weight->is_frozen()});
    }
    std::vector<Tiling> tilings;
    std::vector<bool> is_tiled(storages_.size());
    for (const stored::Tiling* entry : *program.tilings()) {
      storage(entry->weight()->storage());
      storage(entry->packed()->storage());
      is_tiled[entry->weight()->storage()] = true;
      const Tiling& tiling = tilings.emplace_back(
          Tiling{tensor(*entry->weight(), true), tensor(*entry->packed()), entry->first(), entry->outputs()});
      expect(tiling.weight.dim() >= 2 && tiling.packed.dtype() == DType::float32 &&
                 tiling.packed.is_contiguous(),
             "a packed weight is not words");
    }
    expect(is_tiled == is_absent_, "a weight has no data, or has it twice");
    model_.tilings = std::move(tilings);
  }

  Scalar number(const stored::Value& entry) {
    if (entry.kind() != stored::Kind::real)
      return entry.kind() == stored::Kind::boolean ? Scalar(entry.integer() != 0) : Scalar(entry.integer());
    const Floats parts = numbers(entry.reals());
    expect(parts.size() == 1 || parts.size() == 2, "a number has no value");
    return parts.size() == 1 ? Scalar(parts[0]) : Scalar(Complex(parts[0], parts[1]));
  }

  // Reads a value. If the value is an input of a graph or the result of a node, `defining` is that graph.
  Value value(const stored::Value& entry, Graph* defining = nullptr) {
    using enum stored::Kind;
    spend(1);
    // An input or a result is a new value or a constant number. Anywhere else, no value is new.
    const bool suits_definition = entry.kind() != symbol &&
                                  (entry.is_new() || entry.kind() != stored::Kind::tensor) &&
                                  !entry.is_wrapped();
    expect(defining ? suits_definition : !entry.is_new(), "a value is defined in the wrong place");
    for (uint32_t i = 0; entry.items() && i < entry.items()->size(); ++i)
      expect(!entry.items()->Get(i)->items(), "a list holds a list");
    spend(entry.items() ? entry.items()->size() : 0);
    Value result;
    switch (checked_enum<stored::Kind>(entry.kind())) {
      case none:
        break;
      case symbol:
        expect(entry.integer() >= 0 && entry.integer() < std::ssize(defined_),
               "a value is used before it is defined");
        result = defined_[entry.integer()];
        break;
      case stored::Kind::tensor:
        expect(entry.tensor() != nullptr, "a tensor is not described");
        result = this->tensor(*entry.tensor());
        if (!entry.is_new()) break;
        result = defining->add_tensor(result.get<Tensor>(), entry.tensor()->dynamic_dims());
        defined_.push_back(result);
        defining->pinned.back() = entry.tensor()->is_pinned();
        break;
      case tensors:
        result = TensorList();
        for (const Value& item : values(entry.items(), defining))
          result.get<TensorList>().push_back(item.as<Tensor>());
        break;
      case boolean:
      case integer:
      case real:
        result = entry.is_new() ? defined_.emplace_back(defining->add_number(number(entry))) : number(entry);
        break;
      case sizes:
        expect(!defining, "a list of sizes is a result");
        result = Shape(numbers(entry.integers()));
        for (const Value& item : values(entry.items())) result.get<SizeList>().push_back(item.as<Size>());
        break;
      case floats:
        return numbers(entry.reals());
      case stored::Kind::text:
        return std::string_view(this->text(entry.text()));
      case dtype:
        return dtype_of_code(entry.integer());
      case device:
        return Device(entry.integer() == 1 ? "meta" : "cpu");
      case layout:
        return Layout::strided;
      case memory_format:
        expect(entry.integer() >= 0 && entry.integer() <= 3, "a memory format is not known");
        return static_cast<MemoryFormat>(entry.integer());
    }
    return entry.is_wrapped() && result.is<Scalar>() ? Value(wrap(result.get<Scalar>())) : result;
  }

  Values values(const flatbuffers::Vector<flatbuffers::Offset<stored::Value>>* list,
                Graph* defining = nullptr) {
    Values result;
    for (uint32_t i = 0; list && i < list->size(); ++i) result.push_back(value(*list->Get(i), defining));
    return result;
  }

  void read_source_infos(const stored::Program& program) {
    if (!program.places() || !program.stacks()) return;
    std::vector<std::shared_ptr<const std::string>> stacks;
    for (std::string& stack : texts(*program.stacks()))
      stacks.push_back(std::make_shared<std::string>(std::move(stack)));
    for (const stored::Place* place : *program.places()) {
      expect(place->stack() < std::ssize(stacks) && place->elements() >= 0, "a node's place is not known");
      sources_.push_back(std::make_shared<SourceInfo>(SourceInfo{
        text(place->module_path()), text(place->op()), place->stack() < 0 ? nullptr : stacks[place->stack()],
        place->elements(), place->is_product()}));
    }
  }

  void read_modules(const stored::Program& program) {
    if (!program.modules() || !program.calls()) return;
    // A build without training has no use for them, and cannot give a module a mode of its own.
    if constexpr (!kHasTraining) {
      for (const stored::Module* module : *program.modules()) {
        if (module->is_in_other_mode()) fail_not_built("training, and so modules in a mode of their own");
      }
      return;
    }
    spend(int64_t{program.modules()->size()} + program.calls()->size());
    for (const stored::Module* module : *program.modules()) {
      model_.modules.push_back({text(module->path()), text(module->type())});
      if (module->is_in_other_mode()) model_.in_other_mode.insert(model_.modules.back().path);
    }
    for (const stored::Call* call : *program.calls()) {
      expect(call->caller() >= -1 && call->caller() < std::ssize(model_.calls),
             "a module's caller is not known");
      model_.calls.push_back({text(call->path()), call->caller()});
    }
  }

  SourceInfos node_sources(const stored::Node& entry) {
    std::vector<std::shared_ptr<const SourceInfo>> result;
    for (const uint32_t index : numbers(entry.places())) {
      expect(index < sources_.size() && result.size() < kMaxSources, "a node's place is not known");
      result.push_back(sources_[index]);
    }
    return result.empty() ? nullptr : std::make_shared<SourceInfos::element_type>(std::move(result));
  }

  // Returns nothing if the node's operator is missing. `is_source` tells an exported graph from an optimized
  // one.
  std::optional<Node> node(const stored::Node& entry, Graph& owner, bool is_source, int depth) {
    Node result{.inputs = values(entry.inputs()),
                .autocast = autocast_of_code(entry.autocast()),
                .module = text(entry.module_path()),
                .is_exact = entry.is_exact(),
                .call = entry.call() >= 0 && entry.call() < std::ssize(model_.calls) ? entry.call() : -1,
                .control = checked_enum<Control>(entry.control()),
                .carried = entry.carried(),
                .scanned = entry.scanned(),
                .reversed = entry.reversed()};
    result.outputs = values(entry.outputs(), &owner);
    for (uint32_t i = 0; entry.blocks() && i < entry.blocks()->size(); ++i)
      result.blocks.push_back(graph(*entry.blocks()->Get(i), is_source, depth + 1));
    if (entry.op()) {
      expect(entry.op()->size() <= 1024, "an operator's name is too long");
      const std::string name = entry.op()->str();
      result.op = find_op(name);
      if (is_source && !name.starts_with("taper::")) model_.operators.insert(name);
      if (!result.op || (is_source && !is_stable_op(*result.op))) {
        model_.missing_operators.insert(name);
        return std::nullopt;
      }
      expect(result.inputs.size() <= result.op->parameters.size(), "an operator has too many arguments");
      std::vector<Argument> arguments;
      for (size_t i = 0; i < result.inputs.size(); ++i)
        arguments.push_back({result.op->parameters[i].name, result.inputs[i]});
      result.inputs = bind_arguments(*result.op, arguments);
      if (entry.origin() && !is_source)
        result.origin = find_op(entry.origin()->string_view().substr(0, 1024));
    }
    check_node(result);
    result.sources = sources_.empty() ? source_info_of(result, nullptr) : node_sources(entry);
    return result;
  }

  Graph graph(const stored::Graph& stored, bool is_source, int depth) {
    check_limit(Limit::nesting, depth, "graphs are nested more than {} deep");
    const Scoped own_values(defined_, Values());
    Graph result;
    result.inputs = values(stored.inputs(), &result);
    for (const stored::Node* node_entry : *stored.nodes()) {
      if (std::optional<Node> next = node(*node_entry, result, is_source, depth))
        result.nodes.push_back(std::move(*next));
    }
    result.outputs = values(stored.outputs());
    return result;
  }

  // Reads an exported graph, whose first inputs must match the weights.
  Graph source_graph(const stored::Graph& stored) {
    Graph result = graph(stored, true, 0);
    expect(result.inputs.size() >= model_.weights.size(),
           "the graph has fewer inputs than there are weights");
    for (size_t i = 0; i < model_.weights.size(); ++i) {
      const Tensor& declared = result.inputs[i].get<Tensor>();
      const Tensor& weight = model_.weights[i].tensor;
      expect(declared.shape() == weight.shape() && declared.dtype() == weight.dtype(),
             "a weight does not match the graph");
    }
    if (clear_empty_tensors(result)) model_.operators.emplace(op_zero_::op.name);
    return result;
  }

  LostGradients lost_gradients(const stored::LostGradients* stored) {
    if (!stored) return {};
    const std::vector<std::string> names = texts(*stored->names());
    return {std::set<std::string>(names.begin(), names.end()), text(stored->reason())};
  }

  void read_modes(const stored::Program& program) {
    model_.is_training = program.is_training();
    model_.starts_training = program.starts_training();
    model_.training_refusal = text(program.training_refusal());
    model_.lost_gradients = lost_gradients(program.lost_gradients());
    if (!program.training()) return;
    TrainingGraph& training = model_.training.emplace();
    training.graph = source_graph(*program.training()->graph());
    training.signature = signature(*program.training()->signature(), training.graph);
    training.lost_gradients = lost_gradients(program.training()->lost_gradients());
    expect(program.version() > 1 && !model_.is_training &&
               training.signature.takes_the_inputs_of(model_.signature),
           "its two modes do not match");
  }

  Tree tree(const stored::Tree& stored, int depth) {
    check_limit(Limit::nesting, depth, "the arguments or results are nested more than {} deep");
    Tree result{checked_enum<Tree::Kind>(stored.kind()), {}, values(stored.keys())};
    for (const stored::Tree* child : *stored.children()) result.children.push_back(tree(*child, depth + 1));
    if (kHasTraining && stored.python_type() && stored.python_context()) {
      result.python_type = text(stored.python_type());
      result.python_context = text(stored.python_context());
    }
    const bool has_keys = result.kind == Tree::Kind::dict || result.kind == Tree::Kind::named_tuple;
    expect((result.keys.size() == result.children.size() || (!has_keys && result.keys.empty())) &&
               (result.kind != Tree::Kind::leaf || result.children.empty()) &&
               std::ranges::all_of(
                   result.keys, [](const Value& key) { return key.is<Scalar>() || key.is<std::string>(); }),
           "the nesting of the arguments or results does not match its keys");
    return result;
  }

  Signature signature(const stored::Signature& stored, const Graph& owner) {
    Signature result;
    result.arguments = tree(*stored.arguments(), 0);
    result.results = tree(*stored.results(), 0);
    result.argument_names = texts(*stored.argument_names());
    result.output_names = texts(*stored.output_names());
    for (uint32_t i = 0; stored.output_sizes() && i < stored.output_sizes()->size(); ++i) {
      spend(1);
      result.output_sizes.push_back(texts(*stored.output_sizes()->Get(i)->formulas()));
    }
    // The index of the graph's input that matches the signature's next input that is not a constant.
    size_t next_input = model_.weights.size();
    for (const stored::Input* input_entry : *stored.inputs()) {
      Signature::Input input{text(input_entry->name()), Value(), input_entry->constant() != nullptr};
      if (input.is_constant) {
        input.example = value(*input_entry->constant());
      } else {
        expect(next_input < owner.inputs.size(), "the signature has more inputs than the graph");
        input.example = owner.inputs[next_input];
        ++next_input;
      }
      for (const Value& size : values(input_entry->sizes()))
        input.sizes.push_back(size.is_none() ? std::nullopt
                                             : std::optional(result.parse_size(size.get<std::string>())));
      expect(has_matching_sizes(input), "an input of the signature is not the graph's");
      result.inputs.push_back(std::move(input));
    }
    // The arguments are a pair of the positional ones and the keyword ones.
    const std::vector<Tree>& parts = result.arguments.children;
    expect(next_input == owner.inputs.size() && parts.size() == 2 && parts[0].kind == Tree::Kind::tuple &&
               parts[1].kind == Tree::Kind::dict &&
               result.argument_names.size() == parts[0].children.size() + parts[1].children.size() &&
               result.arguments.leaves() == std::ssize(result.inputs) &&
               result.results.leaves() == std::ssize(owner.outputs) &&
               result.output_names.size() == owner.outputs.size(),
           "the signature does not match the graph's inputs and outputs");
    for (const stored::Range* range : *stored.ranges())
      result.add_range(text(range->key()), range->low(), range->high());
    for (const std::string& guard : texts(*stored.guards())) result.add_guard(guard);
    for (uint32_t i = 0; stored.defaults() && i < stored.defaults()->size(); ++i) {
      const stored::Default& fill = *stored.defaults()->Get(i);
      result.add_default(fill.input(), {fill.like(), fill.value()});
    }
    for (uint32_t i = 0; stored.twins() && i < stored.twins()->size(); ++i)
      result.add_twins(stored.twins()->Get(i)->unread(), stored.twins()->Get(i)->read());
    return result;
  }

  Bytes bytes_;
  int64_t data_start_;       // Where the data begins in the file.
  int64_t next_offset_ = 0;  // Where the next blob must begin in the data.
  int64_t budget_;           // What spend() has left.
  std::vector<std::shared_ptr<const SourceInfo>> sources_;
  Exported model_;
  std::vector<std::shared_ptr<Storage>> storages_;
  std::vector<bool> is_absent_;  // For each storage, whether tilings must rebuild it.
  Values defined_;  // The values of the graph that is being read, in the order of their definitions.
};

}  // namespace

std::optional<int64_t> packed_header_size(const Bytes& bytes) {
  const stored::Program* program =
      verified_program(bytes, std::min<int64_t>(bytes.size, FLATBUFFERS_MAX_BUFFER_SIZE - 1));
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
