// Reading one dump. A pickle and JSON hold the same tree.
#include <charconv>
#include <set>
#include <unordered_map>

#include "base/dtype_names.h"
#include "base/text.h"
#include "distributed/flight/dumps.h"
#include "distributed/flight/words.h"
#include "formats/containers/json.h"
#include "formats/containers/unpickler.h"

namespace taper::detail::flight {
namespace {

// With the interface of Json.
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
      const PickleNode own(*object_->items[i], "");
      const Pickled& value = *object_->items[i + 1];
      if (own.is_string() && own.object_->value.get<std::string>() == key)
        return value.kind == Pickled::Kind::plain && value.value.is_none()
                   ? std::nullopt
                   : std::optional(PickleNode(value, key));
    }
    return std::nullopt;
  }
  PickleNode operator[](std::string_view key) const {
    const std::optional<PickleNode> found = find(key);
    check(found.has_value(), "'{}' has no '{}'", name_, key);
    return *found;
  }

 private:
  void expect(bool ok, const char* what) const { check(ok, "'{}' must be {}", name_, what); }

  const Pickled* object_;
  std::string_view name_;
};

// Back ends spell one collective in many ways: _all_gather_base, ALLGATHER_coalesced, all_reduce_barrier.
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

// The whole numbers in a text such as "[0, 1]" or "0<--1".
std::vector<int> numbers_in(std::string_view text) {
  std::vector<int> numbers;
  for (size_t at = 0; (at = text.find_first_of("0123456789", at)) != std::string_view::npos;) {
    int number = 0;
    const auto [end, error] = std::from_chars(text.data() + at, text.data() + text.size(), number);
    check(error == std::errc() && number < kMostRanks, "a rank is past the limit of {}", kMostRanks);
    numbers.push_back(text.substr(0, at).ends_with("--") ? -1 : number);
    at = end - text.data();
  }
  return numbers;
}

// That of "trace_rank_12" or "12.json".
std::optional<int> rank_in_name(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  const size_t last = path.find_last_of("0123456789");
  if (last == std::string_view::npos) return std::nullopt;
  const size_t first = path.find_last_not_of("0123456789", last) + 1;
  return numbers_in(path.substr(first, last + 1 - first))[0];
}

// What a collective is for, if it was made inside that frame of PyTorch's.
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

// Moves the purpose out of a detail of Taper's. Some dumps name a bucket, and no purpose.
void split_detail(Form& what) {
  if (const size_t open = what.detail.rfind('('); open != std::string::npos && what.detail.ends_with(')')) {
    what.purpose = what.detail.substr(open + 1, what.detail.size() - open - 2);
    what.detail.resize(open > 0 ? open - 1 : 0);
  } else if (what.detail.find(" of model ") != std::string::npos) {
    what.purpose = kGradientReduction;
  }
}

template <class Node>
class Reader {
 public:
  explicit Reader(Dump& dump) : dump_(dump) {}

  void read(const Node& root) {
    check(root.is_object() && (root.find("entries") || root.find("pg_config")),
          "this is not the dump of a flight recorder");
    const std::optional<Node> kind = root.find("format");
    dump_.is_taper = kind && kind->string() == kFormat;
    if (dump_.is_taper) {
      read_facts(root);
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
    check(node.integer() >= 0 && node.integer() < kMostRanks, "'{}' must be a rank below {}, not {}",
          node.name(), kMostRanks, node.integer());
    return static_cast<int>(node.integer());
  }
  static void add_ranks(std::vector<int>& ranks, const std::vector<Node>& nodes) {
    for (const Node& node : nodes) ranks.push_back(rank_of(node));
  }

  void read_facts(const Node& root) {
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

  // PyTorch's Gloo files all groups under one empty name, which tells only how many ranks there are at least.
  void read_group(const Node& group) {
    std::vector<int> ranks;
    if (const std::optional<Node> given = group.find("ranks"))
      given->is_string() ? void(ranks = numbers_in(given->string())) : add_ranks(ranks, given->items());
    std::ranges::sort(ranks);
    ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
    check(ranks.empty() || ranks[0] >= 0, "a group has a negative rank");
    if (!ranks.empty()) dump_.world_size = std::max(dump_.world_size, ranks.back() + 1);
    if (group.name().empty()) return;
    Log& log = dump_.groups[std::string(group.name())];
    log.ranks = std::move(ranks);
    log.is_default = text(group, "desc") == "default_pg";
    if (dump_.is_taper) log.count = group["collectives"].integer();
  }

  void read_entry(const Node& entry) {
    const std::vector<Node> group = entry["process_group"].items();
    check(!group.empty(), "an entry names no process group");
    Log& log = dump_.groups[std::string(group[0].string())];
    log.is_default = log.is_default || (group.size() > 1 && group[1].string() == "default_pg");
    const std::string_view state = text(entry, "state");
    const Call::State progress = state == "completed"   ? Call::State::completed
                                 : state == "scheduled" ? Call::State::scheduled
                                                        : Call::State::started;
    const std::optional<Node> retired = entry.find("retired");
    const std::optional<Node> sequence = entry.find("collective_seq_id");
    Call call{&form_of(entry),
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

    // The calls of a batch share a number, and only the last has their state.
    const std::optional<Node> is_p2p = entry.find("is_p2p");
    if (call.what->family == "send" || call.what->family == "recv" || (is_p2p && is_p2p->boolean())) {
      call.sequence = number(entry, "p2p_seq_id", 0);
      if (call.what->own >= 0) return log.messages.push_back(call);
      for (auto earlier = log.messages.rbegin();
           earlier != log.messages.rend() && earlier->sequence == call.sequence; ++earlier) {
        earlier->state = call.state;
        earlier->is_open = call.is_open;
      }
      return;
    }
    if (!log.collectives.empty() && log.collectives.back().sequence == call.sequence)
      log.collectives.pop_back();
    log.collectives.push_back(call);
  }

  struct Caller {
    std::optional<Node> frame;  // The innermost of the user's own.
    std::string_view purpose;   // As far as PyTorch's frames inside that one tell it.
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

  // A job repeats a few calls, so each is read in full only once.
  const Form& form_of(const Node& entry) {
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
    // A pickle can name one large list many times.
    check((work_ += key_.size()) < (size_t{1} << 30), "its entries are too large");
    const Form*& known = forms_[key_];
    if (!known) known = &dump_.forms.emplace_back(describe(entry, frame, purpose));
    return *known;
  }

  Form describe(const Node& entry, const std::optional<Node>& frame, std::string_view purpose) const {
    Form what;
    const std::string_view whole = entry["profiling_name"].string();
    const std::string_view name = whole.substr(whole.find(':') + 1);
    what.name = name.substr(0, name.find(' '));
    what.family = family_of(what.name);
    if (what.family == "send" || what.family == "recv") {
      const std::vector<int> places = numbers_in(name.substr(what.name.size()));
      if (places.size() == 2) {
        what.own = places[0];
        what.peer = places[1];
      }
    }
    if (frame)
      what.site = name_site(text(*frame, "filename"), number(*frame, "line", 0), text(*frame, "name"));
    // Other collectives in a backward pass are those of operators, such as a sharded tensor's.
    if (purpose != kGradientReduction || what.family == "all_reduce") what.purpose = purpose;
    if (dump_.is_taper) {
      what.detail = text(entry, "detail");
      what.tag = static_cast<int>(number(entry, "tag", 0));
      split_detail(what);
      for (const Node& count : list(entry, "sends")) what.sends.push_back(count.integer());
      for (const Node& count : list(entry, "receives")) what.receives.push_back(count.integer());
    }
    // The side that all ranks have alike. The other is the root's alone, or follows from it.
    const bool is_output = what.family == "scatter" || what.family == "recv" ||
                           (what.family == "reduce_scatter" && dump_.is_taper);
    const bool is_uneven = what.family == "all_to_all" || what.name.ends_with("_v") ||
                           what.name.find("_v_") != std::string::npos;
    if (what.family == "barrier") return what;
    std::set<std::string> dtypes;
    for (const Node& dtype : list(entry, is_output ? "output_dtypes" : "input_dtypes"))
      dtypes.insert(dtype_name(dtype.string()));
    what.dtypes = join(dtypes, " and ");
    for (const bool of_output : {false, true}) {
      std::vector<std::string> shapes;
      for (const Node& shape : list(entry, of_output ? "output_sizes" : "input_sizes")) {
        std::vector<int64_t> sizes;
        int64_t count = 1;
        for (const Node& size : shape.items()) count *= sizes.emplace_back(size.integer());
        (of_output ? what.output_elements : what.input_elements) += count;
        shapes.push_back("[" + join(sizes) + "]");
        if (of_output == is_output && !is_uneven) what.counts.push_back(count);
      }
      if (of_output == is_output && !is_uneven) what.shapes = join(shapes);
    }
    return what;
  }

  Dump& dump_;
  std::unordered_map<std::string, const Form*> forms_;
  std::string key_;
  size_t work_ = 0;
  bool is_first_ = true;
};

}  // namespace

std::unique_ptr<Dump> read_dump(const std::string& path) {
  return about(path, [&] {
    auto dump = std::make_unique<Dump>();
    dump->path = path;
    const Bytes bytes = read_file(path);
    std::string_view text = bytes.text();
    check(!text.starts_with("\x1F\x8B"), "a compressed dump cannot be read. Unpack it with gunzip");
    if (text.starts_with('\x80')) {
      Unpickler unpickler(bytes);
      Reader<PickleNode>(*dump).read({unpickler.load(), "the dump"});
      return dump;
    }
    text = without_byte_order_mark(text);
    check(starts_like_json_object(text),
          "this is not the dump of a flight recorder, which is JSON or a pickle");
    const JsonDocument document(text);
    Reader<Json>(*dump).read(document.root());
    return dump;
  });
}

}  // namespace taper::detail::flight
