// The pickle machine, up to protocol 5. It builds a graph of inert objects and interprets none of them.
#pragma once

#include <deque>
#include <unordered_map>

#include "core/value.h"

namespace taper::detail {

struct Pickled {
  enum class Kind : uint8_t {
    plain,         // `value`: None, a number or a string.
    bytes,         // `value` is a string of them.
    long_integer,  // `value` is a string of its bytes, least significant first. It needs over 64 bits.
    sequence,      // `items`
    dict,          // `items` are keys and values in turn.
    global,        // `value` is its dotted name.
    call,          // `callee` on the sequence `arguments`. `items` are those that were set on the result.
    persistent,    // `arguments` is the id.
  };

  Kind kind = Kind::plain;
  Value value = {};
  std::vector<const Pickled*> items = {};
  const Pickled* callee = nullptr;
  const Pickled* arguments = nullptr;
  const Pickled* state = nullptr;  // What was then given to its __setstate__.
  bool is_tuple = false, is_set = false;
};

// Owns the objects, which may refer to each other in cycles.
class Unpickler {
 public:
  explicit Unpickler(Bytes bytes) : bytes_(std::move(bytes)) {}

  // The next pickle in the bytes.
  const Pickled& load();
  int64_t position() const { return position_; }

 private:
  bool read_literal(uint8_t opcode);
  void read_structure(uint8_t opcode);

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, text(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view text(int64_t length) {
    if (length > bytes_.size - position_) bytes_.slice(position_, length);  // For its Error.
    return bytes_.text().substr(std::exchange(position_, position_ + length), length);
  }
  std::string_view line();
  void push_integer(std::string_view digits);

  void push(Pickled object);
  void push_global(std::string_view module, std::string_view name);
  Pickled& top();
  const Pickled* pop();
  std::vector<const Pickled*> pop_many(size_t count);
  std::vector<const Pickled*> pop_to_mark();

  Bytes bytes_;
  int64_t position_ = 0;
  std::deque<Pickled> objects_;
  std::vector<Pickled*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint32_t, Pickled*> memo_;
};

}  // namespace taper::detail
