// Reads one dump. A pickle and a JSON file hold the same tree, so one reader serves both.
#include <charconv>
#include <set>
#include <unordered_map>

#include "base/dtype_names.h"
#include "base/text.h"
#include "distributed/flight/common.h"
#include "distributed/flight/dumps.h"
#include "formats/containers/json.h"
#include "formats/containers/unpickler.h"

namespace taper::detail::flight {
namespace {

// A node of a pickle, with the same interface as Json.
class PickleNode {
 public:
  PickleNode(const Pickled& object, std::string_view name) : object_(&object), name_(name) {}

  std::string_view name() const { return name_; }
  bool is_string() const { return object_->kind == Pickled::Kind::plain && object_->value.is<std::string>(); }
  bool is_object() const { return object_->kind == Pickled::Kind::dict; }
  std::string_view string() const {
    expect(is_string(), "a string");
    return object_->value.get<std::string>();
  }
  bool boolean() const { return integer() != 0; }
  int64_t integer() const {
    expect(object_->kind == Pickled::Kind::plain && object_->value.is<Scalar>() &&
               (object_->value.get<Scalar>().is_integer() || object_->value.get<Scalar>().is_bool()),
           "a 64-bit integer");
    return object_->value.get<Scalar>().to<int64_t>();
  }
  std::vector<PickleNode> items() const {
    expect(object_->kind == Pickled::Kind::sequence, "a list");
    std::vector<PickleNode> nodes;
    nodes.reserve(object_->items.size());
    for (const Pickled* item : object_->items) nodes.emplace_back(*item, name_);
    return nodes;
  }
  std::vector<PickleNode> members() const {
    expect(is_object(), "a dict");
    std::vector<PickleNode> nodes;
    for (size_t i = 0; i + 1 < object_->items.size(); i += 2)
      nodes.emplace_back(*object_->items[i + 1], PickleNode(*object_->items[i], "a key").string());
    return nodes;
  }
  std::optional<PickleNode> find(std::string_view key) const {
    expect(is_object(), "a dict");
    for (size_t i = 0; i + 1 < object_->items.size(); i += 2) {
      const PickleNode own_key(*object_->items[i], "");
      if (!own_key.is_string() || own_key.object_->value.get<std::string>() != key) continue;
      const Pickled& value = *object_->items[i + 1];
      if (value.kind == Pickled::Kind::plain && value.value.is_none()) return std::nullopt;
      return PickleNode(value, key);
    }
    return std::nullopt;
  }
  PickleNode operator[](std::string_view key) const {
    const std::optional<PickleNode> found = find(key);
    check(found.has_value(), "'{}' has no '{}'", name_, key);
    return *found;
  }

 private:
  void expect(bool ok, const char* expected) const { check(ok, "'{}' must be {}", name_, expected); }

  const Pickled* object_;
  std::string_view name_;
};

// Normalizes a collective's name, which back ends spell in many ways, such as _all_gather_base,
// ALLGATHER_coalesced or all_reduce_barrier.
std::string family_of(const std::string& name) {
  std::string letters;
  for (const char c : name) {
    if (c != '_') letters += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  if (letters.ends_with("barrier")) return "barrier";
  for (std::string family : {"all_reduce", "all_gather", "all_to_all", "reduce_scatter", "reduce",
                             "broadcast", "gather", "scatter", "send", "recv"}) {
    std::string prefix = family;
    std::erase(prefix, '_');
    if (letters.starts_with(prefix)) return family;
  }
  return name;
}

// Turns c10's name, such as "Float", into PyTorch's. A dtype that Taper lacks keeps its name, in lower case.
std::string dtype_name(std::string_view name) {
  if (const std::optional<DType> dtype = find_dtype(&DTypeNames::scalar_type, name)) return to_string(*dtype);
  std::string result(name);
  for (char& c : result) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return result;
}

// Returns the ranks in a text such as "[0, 1]" or "0<--1". The second text is a receive from any rank, and
// gives 0 and -1.
std::vector<int> numbers_in(std::string_view text) {
  std::vector<int> numbers;
  size_t at = text.find_first_of("0123456789");
  while (at != std::string_view::npos) {
    int number = 0;
    const auto [end, error] = std::from_chars(text.data() + at, text.data() + text.size(), number);
    check(error == std::errc() && number < kMaxRanks, "a rank is past the limit of {}", kMaxRanks);
    numbers.push_back(text.substr(0, at).ends_with("--") ? -1 : number);
    at = text.find_first_of("0123456789", end - text.data());
  }
  return numbers;
}

// Returns the last number in a file's name, such as 12 for "trace_rank_12" or "12.json".
std::optional<int> rank_in_name(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  const size_t last = path.find_last_of("0123456789");
  if (last == std::string_view::npos) return std::nullopt;
  const size_t first = path.find_last_not_of("0123456789", last) + 1;
  return numbers_in(path.substr(first, last + 1 - first))[0];
}

// Returns the purpose of a collective that was called inside this frame of PyTorch's own code, or an empty
// string.
std::string_view purpose_in_pytorch(std::string_view file, std::string_view function, bool is_innermost) {
  // The reducer is written in C++, so no frame lies between the backward pass and its calls.
  if (file.ends_with("/autograd/graph.py") || file.ends_with("/autograd/__init__.py"))
    return is_innermost ? kGradientReduction : "";
  if (file.ends_with("/zero_redundancy_optimizer.py")) return function == "step" ? kShardedStep : "";
  if (!file.ends_with("/nn/parallel/distributed.py")) return "";
  if (function == "__init__") return kReplicaSetup;
  if (function == "_sync_buffers") return kBufferBroadcast;
  return function == "_pre_forward" && is_innermost ? kBucketOrder : "";
}

// Moves the purpose out of the brackets at the end of Taper's `detail`. Some dumps name only a bucket "of
// model N", which implies a gradient reduction.
void split_detail(CallSignature& signature) {
  if (const size_t open = signature.detail.rfind('(');
      open != std::string::npos && signature.detail.ends_with(')')) {
    signature.purpose = signature.detail.substr(open + 1, signature.detail.size() - open - 2);
    signature.detail.resize(open > 0 ? open - 1 : 0);
  } else if (signature.detail.find(" of model ") != std::string::npos) {
    signature.purpose = kGradientReduction;
  }
}

// Fills a Dump from a tree. Node is Json or PickleNode.
template <class Node>
class DumpReader {
 public:
  explicit DumpReader(Dump& dump) : dump_(dump) {}

  void read(const Node& root) {
    check(root.is_object() && (root.find("entries") || root.find("pg_config")),
          "this is not the dump of a flight recorder");
    const std::optional<Node> kind = root.find("format");
    dump_.is_taper = kind && kind->string() == kFormat;
    if (dump_.is_taper) {
      read_taper_header(root);
    } else {
      const std::optional<int> rank = rank_in_name(dump_.path);
      check(rank.has_value(), "the name of PyTorch's dump must end in its rank, as trace_3 does");
      dump_.rank = *rank;
    }
    if (const std::optional<Node> config = root.find("pg_config"))
      std::ranges::for_each(config->members(), [&](const Node& group) { read_group(group); });
    for (const Node& entry : list(root, "entries")) read_entry(entry);
    for (auto& [name, log] : dump_.groups) std::ranges::stable_sort(log.collectives, {}, &Call::sequence);
  }

 private:
  // These three read a member that may be absent.
  static std::vector<Node> list(const Node& node, std::string_view key) {
    const std::optional<Node> found = node.find(key);
    return found ? found->items() : std::vector<Node>();
  }
  static int64_t number(const Node& node, std::string_view key, int64_t otherwise) {
    const std::optional<Node> found = node.find(key);
    return found ? found->integer() : otherwise;
  }
  static std::string_view text(const Node& node, std::string_view key) {
    const std::optional<Node> found = node.find(key);
    return found ? found->string() : "";
  }
  static int rank_of(const Node& node) {
    check(node.integer() >= 0 && node.integer() < kMaxRanks, "'{}' must be a rank below {}, not {}",
          node.name(), kMaxRanks, node.integer());
    return static_cast<int>(node.integer());
  }
  static void add_ranks(std::vector<int>& ranks, const std::vector<Node>& nodes) {
    for (const Node& node : nodes) ranks.push_back(rank_of(node));
  }

  // Reads the members that only Taper's dumps have.
  void read_taper_header(const Node& root) {
    const int64_t version = root["version"].integer();
    check(version == kVersion, "the dump has version {}, and this release of Taper reads version {}", version,
          kVersion);
    dump_.rank = rank_of(root["rank"]);
    dump_.job = root["job"].string();
    dump_.reason = root["reason"].string();
    dump_.time = root["time_ns"].integer();
    if (const std::optional<Node> reporter = root.find("reporter")) dump_.reporter = rank_of(*reporter);
    add_ranks(dump_.lost, list(root, "dead"));
    add_ranks(dump_.lost, list(root, "silent"));
    add_ranks(dump_.left, list(root, "left"));
  }

  // PyTorch's Gloo lists all groups under one empty name, which gives only a lower bound on the world size.
  void read_group(const Node& group) {
    std::vector<int> ranks;
    if (const std::optional<Node> given = group.find("ranks")) {
      if (given->is_string()) {
        ranks = numbers_in(given->string());
      } else {
        add_ranks(ranks, given->items());
      }
    }
    std::ranges::sort(ranks);
    ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
    check(ranks.empty() || ranks[0] >= 0, "a group has a negative rank");
    if (!ranks.empty()) dump_.world_size = std::max(dump_.world_size, ranks.back() + 1);
    if (group.name().empty()) return;
    GroupLog& log = dump_.groups[std::string(group.name())];
    log.ranks = std::move(ranks);
    log.is_default = text(group, "desc") == "default_pg";
    if (dump_.is_taper) log.count = group["collectives"].integer();
  }

  // Taper's state "failed" counts as started.
  static Call::State parse_state(std::string_view state) {
    if (state == "completed") return Call::State::completed;
    return state == "scheduled" ? Call::State::scheduled : Call::State::started;
  }

  void read_entry(const Node& entry) {
    const std::vector<Node> group = entry["process_group"].items();
    check(!group.empty(), "an entry names no process group");
    GroupLog& log = dump_.groups[std::string(group[0].string())];
    log.is_default = log.is_default || (group.size() > 1 && group[1].string() == "default_pg");
    const Call::State progress = parse_state(text(entry, "state"));
    const std::optional<Node> retired = entry.find("retired");
    const std::optional<Node> sequence = entry.find("collective_seq_id");
    Call call{&signature_of(entry),
              (sequence ? *sequence : entry["seq_id"]).integer(),
              number(entry, "time_created_ns", 0),
              dump_.is_taper ? number(entry, "message", -1) : -1,
              progress,
              progress == Call::State::started ||
                  (progress == Call::State::scheduled && !(retired && retired->boolean()))};
    if (std::exchange(is_first_, false)) {
      dump_.is_wrapped = number(entry, "record_id", 0) > 0 || call.sequence > 1;
      dump_.oldest_time = call.time;
    }

    // The calls of a batch share a sequence number, and only the batch's last entry has their state.
    const std::optional<Node> is_p2p = entry.find("is_p2p");
    if (call.signature->family == "send" || call.signature->family == "recv" ||
        (is_p2p && is_p2p->boolean())) {
      call.sequence = number(entry, "p2p_seq_id", 0);
      if (call.signature->own >= 0) return log.messages.push_back(call);
      for (auto earlier = log.messages.rbegin();
           earlier != log.messages.rend() && earlier->sequence == call.sequence; ++earlier) {
        earlier->state = call.state;
        earlier->is_pending = call.is_pending;
      }
      return;
    }
    if (!log.collectives.empty() && log.collectives.back().sequence == call.sequence)
      log.collectives.pop_back();
    log.collectives.push_back(call);
  }

  struct Caller {
    std::optional<Node> frame;  // The innermost frame of the user's own code.
    std::string_view purpose;   // What PyTorch's frames inside that frame say of the call's purpose.
  };

  static Caller caller_of(const Node& entry) {
    Caller caller;
    bool is_innermost = true;
    for (const Node& frame : list(entry, "frames")) {
      const std::string_view file = text(frame, "filename");
      if (file.empty() || file.starts_with("??")) continue;
      if (file.find("/torch/") == std::string_view::npos) {
        caller.frame = frame;
        break;
      }
      if (caller.purpose.empty())
        caller.purpose = purpose_in_pytorch(file, text(frame, "name"), is_innermost);
      if (file.ends_with(".py")) is_innermost = false;
    }
    return caller;
  }

  // A job repeats a few distinct calls, so signatures are cached under a key that is cheap to build.
  const CallSignature& signature_of(const Node& entry) {
    key_.clear();
    const auto add_text = [&](std::string_view part) { key_.append(part).push_back('\0'); };
    const auto add_number = [&](int64_t part) {
      key_.append(reinterpret_cast<const char*>(&part), sizeof part);
    };
    const auto add_numbers = [&](const std::vector<Node>& numbers) {
      add_number(std::ssize(numbers));
      for (const Node& each : numbers) add_number(each.integer());
    };
    add_text(entry["profiling_name"].string());
    for (const char* name : {"input_sizes", "output_sizes"}) {
      for (const Node& shape : list(entry, name)) add_numbers(shape.items());
      add_number(-1);
    }
    for (const char* name : {"input_dtypes", "output_dtypes"}) {
      for (const Node& dtype : list(entry, name)) add_text(dtype.string());
      add_number(-1);
    }
    if (dump_.is_taper) {
      add_text(text(entry, "detail"));
      add_number(number(entry, "tag", 0));
      add_numbers(list(entry, "sends"));
      add_numbers(list(entry, "receives"));
    }
    const auto [frame, purpose] = caller_of(entry);
    add_text(purpose);
    if (frame) {
      add_text(text(*frame, "filename"));
      add_number(number(*frame, "line", 0));
    }
    // A small pickle can refer to one large list many times, so the total work needs a limit.
    total_key_bytes_ += key_.size();
    check(total_key_bytes_ < (size_t{1} << 30), "its entries are too large");
    const CallSignature*& known = signatures_[key_];
    if (!known) known = &dump_.signatures.emplace_back(read_signature(entry, frame, purpose));
    return *known;
  }

  CallSignature read_signature(const Node& entry, const std::optional<Node>& frame,
                               std::string_view purpose) const {
    CallSignature signature;
    const std::string_view whole = entry["profiling_name"].string();
    const std::string_view name = whole.substr(whole.find(':') + 1);
    signature.name = name.substr(0, name.find(' '));
    signature.family = family_of(signature.name);
    if (signature.family == "send" || signature.family == "recv") {
      const std::vector<int> group_ranks = numbers_in(name.substr(signature.name.size()));
      if (group_ranks.size() == 2) {
        signature.own = group_ranks[0];
        signature.peer = group_ranks[1];
      }
    }
    if (frame)
      signature.site = format_site(text(*frame, "filename"), number(*frame, "line", 0), text(*frame, "name"));
    // Other collectives in a backward pass are those of operators, such as a sharded tensor's.
    if (purpose != kGradientReduction || signature.family == "all_reduce") signature.purpose = purpose;
    if (dump_.is_taper) {
      signature.detail = text(entry, "detail");
      signature.tag = static_cast<int>(number(entry, "tag", 0));
      split_detail(signature);
      for (const Node& count : list(entry, "sends")) signature.sends.push_back(count.integer());
      for (const Node& count : list(entry, "receives")) signature.receives.push_back(count.integer());
    }
    if (signature.family != "barrier") read_operands(entry, signature);
    return signature;
  }

  void read_operands(const Node& entry, CallSignature& signature) const {
    // Whether the outputs, and not the inputs, must be the same on all ranks. The other side exists only on
    // the root, or follows from this side.
    const bool compares_outputs = signature.family == "scatter" || signature.family == "recv" ||
                                  (signature.family == "reduce_scatter" && dump_.is_taper);
    // In these collectives, the ranks may use different sizes.
    const bool is_uneven = signature.family == "all_to_all" || signature.name.ends_with("_v") ||
                           signature.name.find("_v_") != std::string::npos;
    std::set<std::string> dtypes;
    for (const Node& dtype : list(entry, compares_outputs ? "output_dtypes" : "input_dtypes"))
      dtypes.insert(dtype_name(dtype.string()));
    signature.dtypes = join(dtypes, " and ");
    for (const bool of_output : {false, true}) {
      const bool is_compared = of_output == compares_outputs && !is_uneven;
      std::vector<std::string> shapes;
      for (const Node& shape : list(entry, of_output ? "output_sizes" : "input_sizes")) {
        std::vector<int64_t> sizes;
        int64_t count = 1;
        for (const Node& size : shape.items()) {
          sizes.push_back(size.integer());
          count *= sizes.back();
        }
        (of_output ? signature.output_elements : signature.input_elements) += count;
        shapes.push_back("[" + join(sizes) + "]");
        if (is_compared) signature.counts.push_back(count);
      }
      if (is_compared) signature.shapes = join(shapes);
    }
  }

  Dump& dump_;
  std::unordered_map<std::string, const CallSignature*> signatures_;
  std::string key_;
  size_t total_key_bytes_ = 0;
  bool is_first_ = true;
};

}  // namespace

std::unique_ptr<Dump> read_dump(const std::string& path) {
  return with_error_context(path, [&] {
    auto dump = std::make_unique<Dump>();
    dump->path = path;
    const Bytes bytes = read_file(path);
    std::string_view text = bytes.text();
    check(!text.starts_with("\x1F\x8B"), "a compressed dump cannot be read. Unpack it with gunzip");
    if (text.starts_with('\x80')) {
      Unpickler unpickler(bytes);
      DumpReader<PickleNode>(*dump).read({unpickler.load(), "the dump"});
      return dump;
    }
    text = without_byte_order_mark(text);
    check(starts_like_json_object(text),
          "this is not the dump of a flight recorder, which is JSON or a pickle");
    const JsonDocument document(text);
    DumpReader<Json>(*dump).read(document.root());
    return dump;
  });
}

}  // namespace taper::detail::flight
