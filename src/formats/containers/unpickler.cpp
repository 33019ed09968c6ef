#include "formats/containers/unpickler.h"

namespace taper::detail {
namespace {

using Kind = Pickled::Kind;

constexpr size_t kMaxGlobalName = 1000;

// Python's names for the opcodes, in lower case.
enum Opcode : uint8_t {
  mark = '(',
  stop = '.',
  pop = '0',
  binbytes = 'B',
  short_binbytes = 'C',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binstring = 'T',
  short_binstring = 'U',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_tuple = ')',
  empty_dict = '}',
  proto = 0x80,
  newobj = 0x81,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8A,
  short_binunicode = 0x8C,
  empty_set = 0x8F,
  additems = 0x90,
  frozenset = 0x91,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
};

}  // namespace

std::string_view Unpickler::line() {
  const size_t end = bytes_.text().find('\n', position_);
  check(end != std::string_view::npos, "the pickle ends inside a name");
  const std::string_view whole = text(static_cast<int64_t>(end) + 1 - position_);
  return whole.substr(0, whole.size() - 1);
}

// `digits` is a two's complement number in base 256, least significant byte first.
void Unpickler::push_integer(std::string_view digits) {
  if (digits.size() > sizeof(int64_t)) return push({Kind::long_integer, digits});
  int64_t whole = !digits.empty() && static_cast<int8_t>(digits.back()) < 0 ? -1 : 0;
  for (size_t i = digits.size(); i-- > 0;) whole = whole * 256 + static_cast<uint8_t>(digits[i]);
  push({Kind::plain, whole});
}

void Unpickler::push(Pickled object) {
  check_limit(Limit::pickle_objects, std::ssize(objects_) + 1, "the pickle holds more than {} objects");
  stack_.push_back(&objects_.emplace_back(std::move(object)));
}

void Unpickler::push_global(std::string_view module, std::string_view name) {
  check(module.size() + name.size() <= kMaxGlobalName, "the pickle is damaged at byte {}", position_);
  push({Kind::global, std::string_view(format("{}.{}", module, name))});
}

Pickled& Unpickler::top() {
  check(!stack_.empty(), "the pickle is damaged at byte {}", position_);
  return *stack_.back();
}

const Pickled* Unpickler::pop() {
  const Pickled* object = &top();
  stack_.pop_back();
  return object;
}

std::vector<const Pickled*> Unpickler::pop_many(size_t count) {
  check(count <= stack_.size(), "the pickle is damaged at byte {}", position_);
  std::vector<const Pickled*> items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
  stack_.resize(stack_.size() - count);
  return items;
}

std::vector<const Pickled*> Unpickler::pop_to_mark() {
  check(!marks_.empty(), "the pickle is damaged at byte {}", position_);
  const size_t count = stack_.size() - marks_.back();
  marks_.pop_back();
  return pop_many(count);
}

void Unpickler::extend_top(std::vector<const Pickled*> items) {
  std::vector<const Pickled*>& all = top().items;
  if (all.empty())
    all = std::move(items);
  else
    all.insert(all.end(), items.begin(), items.end());
}

bool Unpickler::read_literal(uint8_t opcode) {
  Value value;
  switch (opcode) {
    case none:
      break;
    case newtrue:
    case newfalse:
      value = opcode == newtrue;
      break;
    case binint:
      value = number<int32_t>();
      break;
    case binint1:
      value = number<uint8_t>();
      break;
    case binint2:
      value = number<uint16_t>();
      break;
    case long1:
      push_integer(text(number<uint8_t>()));
      return true;
    case binfloat:
      value = std::bit_cast<double>(__builtin_bswap64(number<uint64_t>()));
      break;
    case binunicode:
    case binstring:
    case binbytes:
      value = text(number<uint32_t>());
      break;
    case short_binunicode:
    case short_binstring:
    case short_binbytes:
      value = text(number<uint8_t>());
      break;
    default:
      return false;
  }
  push({opcode == binbytes || opcode == short_binbytes ? Kind::bytes : Kind::plain, std::move(value)});
  return true;
}

void Unpickler::read_structure(uint8_t opcode) {
  switch (opcode) {
    case proto:
      number<uint8_t>();
      break;
    case frame:
      number<uint64_t>();
      break;
    case mark:
      marks_.push_back(stack_.size());
      break;
    case Opcode::pop:
      pop();
      break;
    case build: {
      const Pickled* state = pop();
      top().state = state;
      break;
    }
    case empty_dict:
      push({Kind::dict});
      break;
    case empty_list:
    case empty_tuple:
    case empty_set:
      push({.kind = Kind::sequence, .is_tuple = opcode == empty_tuple, .is_set = opcode == empty_set});
      break;
    case tuple:
    case frozenset:
      push({.kind = Kind::sequence,
            .items = pop_to_mark(),
            .is_tuple = opcode == tuple,
            .is_set = opcode == frozenset});
      break;
    case tuple1:
    case tuple2:
    case tuple3:
      push({.kind = Kind::sequence, .items = pop_many(opcode - tuple1 + 1), .is_tuple = true});
      break;
    case append:
      extend_top(pop_many(1));
      break;
    case setitem:
      extend_top(pop_many(2));
      break;
    case appends:
    case setitems:
    case additems:
      extend_top(pop_to_mark());
      break;
    case binput:
      memo_[number<uint8_t>()] = &top();
      break;
    case long_binput:
      memo_[number<uint32_t>()] = &top();
      break;
    case memoize:
      memo_.emplace(memo_.size(), &top());
      break;
    case binget:
    case long_binget: {
      const auto found = memo_.find(opcode == binget ? number<uint8_t>() : number<uint32_t>());
      check(found != memo_.end(), "the pickle is damaged at byte {}", position_);
      stack_.push_back(found->second);
      break;
    }
    case global: {
      const std::string_view module = line();
      push_global(module, line());
      break;
    }
    case stack_global: {
      const auto parts = pop_many(2);
      push_global(parts[0]->value.get<std::string>(), parts[1]->value.get<std::string>());
      break;
    }
    case reduce:
    case newobj: {
      const auto parts = pop_many(2);
      push({.kind = Kind::call, .callee = parts[0], .arguments = parts[1]});
      break;
    }
    case binpersid:
      push({.kind = Kind::persistent, .arguments = pop()});
      break;
    default:
      fail("the pickle has the unsupported opcode {} at byte {}", opcode, position_ - 1);
  }
}

const Pickled& Unpickler::load() {
  memo_.clear();
  for (auto opcode = number<uint8_t>(); opcode != stop; opcode = number<uint8_t>()) {
    if (!read_literal(opcode)) read_structure(opcode);
  }
  return *pop();
}

}  // namespace taper::detail
