// A reader of Python's pickles, up to protocol 5. It only records which objects a pickle asks for, and never
// imports or calls anything.
#pragma once

#include <deque>
#include <unordered_map>

#include "core/value.h"

namespace taper::detail {

// One object of a pickle. Each kind's comment says which members it uses.
struct Pickled {
  enum class Kind : uint8_t {
    plain,         // `value`: None, a number or a string.
    bytes,         // `value` is a string that holds the bytes.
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
  const Pickled* state = nullptr;  // The argument of its __setstate__, if that was called.
  bool is_tuple = false;
  bool is_set = false;
};

// Runs the stack machine that a pickle is a program for. It owns the objects, which may form cycles.
class Unpickler {
 public:
  explicit Unpickler(Bytes bytes) : bytes_(std::move(bytes)) {}

  // Reads the next pickle in the bytes.
  const Pickled& load();
  int64_t position() const { return position_; }

 private:
  // Returns false if the opcode does not push a literal.
  bool read_literal(uint8_t opcode);
  void read_structure(uint8_t opcode);

  // These three consume bytes of the pickle.
  template <class T>
  T number() {
    T value;
    std::memcpy(&value, text(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view text(int64_t length) {
    if (length > bytes_.size - position_) bytes_.slice(position_, length);  // It throws the usual error.
    const std::string_view result = bytes_.text().substr(position_, length);
    position_ += length;
    return result;
  }
  std::string_view line();
  void push_integer(std::string_view digits);

  void push(Pickled object);
  void push_global(std::string_view module, std::string_view name);
  Pickled& top();
  const Pickled* pop();
  std::vector<const Pickled*> pop_many(size_t count);
  std::vector<const Pickled*> pop_to_mark();
  // Adds items to the list, dict or set at the top of the stack.
  void extend_top(std::vector<const Pickled*> items);

  Bytes bytes_;
  int64_t position_ = 0;
  std::deque<Pickled> objects_;
  std::vector<Pickled*> stack_;
  std::vector<size_t> marks_;                    // The stack's height at each open mark.
  std::unordered_map<uint32_t, Pickled*> memo_;  // Objects that the pickle may refer to again.
};

}  // namespace taper::detail
