// The encodings and the rules are those of Intel's Software Developer's Manual, volume 2.
#include "support/amx_stand_in.h"

#ifdef __x86_64__
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <csignal>
#include <cstdlib>
#include <cstring>

namespace taper::detail {
namespace {

struct Configuration {
  uint8_t palette;
  uint8_t reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

// One thread's registers.
struct Unit {
  Configuration configuration;
  uint32_t tiles[8][16][16];
};

// A signal handler can reach only globals.
constinit thread_local Unit unit{};
constinit std::atomic<int64_t> multiplication_count{0};
constinit bool is_faulty = false;

// Hardware would raise a fault.
void require(bool holds) {
  if (!holds) std::abort();
}

// An instruction with a three-byte VEX prefix, in opcode map 0F38.
struct Instruction {
  explicit Instruction(const greg_t* registers) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
    require(bytes[0] == 0xC4 && (bytes[1] & 0x1F) == 2 && (bytes[2] & 0x84) == 0);
    const auto value_of = [&](int number, int extension_bit) {
      constexpr std::array kOrder{REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                  REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
      return registers[kOrder[number + ((bytes[1] >> extension_bit & 1) == 0 ? 8 : 0)]];
    };
    code = bytes[3] << 4 | (bytes[2] & 3);
    third = ~bytes[2] >> 3 & 15;
    first = bytes[4] >> 3 & 7;
    second = bytes[4] & 7;
    const int mode = bytes[4] >> 6;
    if (mode == 3) return;

    int base = second;
    if (second == 4) {
      base = bytes[length] & 7;
      stride = value_of(bytes[length] >> 3 & 7, 6) << (bytes[length] >> 6);
      ++length;
    }
    const bool is_relative = mode == 0 && second == 5;
    int32_t displacement = 0;
    if (mode == 1) {
      displacement = bytes[length] < 128 ? bytes[length] : bytes[length] - 256;
      length += 1;
    } else if (mode == 2 || is_relative) {
      std::memcpy(&displacement, bytes + length, sizeof displacement);
      length += 4;
    }
    address = reinterpret_cast<std::byte*>((is_relative ? registers[REG_RIP] + length : value_of(base, 5)) +
                                           displacement);
  }

  int code;  // The opcode, and then a digit for the implied prefix: none, 66, F3 or F2.
  int first;
  int second;
  int third;
  int length = 5;
  std::byte* address = nullptr;
  int64_t stride = 0;
};

int rows_of(int tile) {
  require(unit.configuration.palette == 1 && tile < 8 && unit.configuration.rows[tile] > 0);
  return unit.configuration.rows[tile];
}

int words_of(int tile) { return unit.configuration.row_bytes[tile] / 4; }

void configure(const std::byte* from) {
  unit = {};
  if (!from) return;
  std::memcpy(&unit.configuration, from, sizeof(Configuration));
  const Configuration& c = unit.configuration;
  require(c.palette == 1 && std::ranges::max(c.reserved) == 0);
  for (int tile = 0; tile < 16; ++tile)
    require(c.rows[tile] <= (tile < 8 ? 16 : 0) && c.row_bytes[tile] <= (tile < 8 ? 64 : 0));
}

uint32_t add_bytes(uint32_t sum, uint32_t a, uint32_t b) {
  for (int shift = 0; shift < 32; shift += 8) {
    const int left = is_faulty ? static_cast<int8_t>(a >> shift) : static_cast<uint8_t>(a >> shift);
    sum += left * static_cast<int8_t>(b >> shift);
  }
  return sum;
}

uint32_t add_bfloat16(uint32_t sum, uint32_t a, uint32_t b) {
  const auto as_float = [](uint32_t bits) { return std::bit_cast<float>(bits); };
  float total = as_float(sum) + as_float(a << 16) * as_float(b << 16);
  if (!is_faulty) total += as_float(a & 0xFFFF0000) * as_float(b & 0xFFFF0000);
  return std::bit_cast<uint32_t>(total);
}

template <uint32_t (*kAdd)(uint32_t, uint32_t, uint32_t)>
void multiply(int sums, int a, int b) {
  require(sums != a && sums != b && a != b);
  require(rows_of(sums) == rows_of(a) && words_of(a) == rows_of(b) && words_of(sums) == words_of(b));
  ++multiplication_count;
  const int columns = words_of(sums);
  for (int row = 0; row < rows_of(sums); ++row) {
    uint32_t* const out = unit.tiles[sums][row];
    for (int k = 0; k < words_of(a); ++k) {
      const uint32_t left = unit.tiles[a][row][k];
      for (int column = 0; column < columns; ++column)
        out[column] = kAdd(out[column], left, unit.tiles[b][k][column]);
    }
  }
}

void emulate(int /*signal*/, siginfo_t* /*info*/, void* context) {
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction i(registers);
  const size_t row_bytes = unit.configuration.row_bytes[i.first];
  switch (i.code) {
    case 0x490:  // LDTILECFG, or without an address TILERELEASE.
      configure(i.address);
      break;
    case 0x493:  // TILEZERO
      std::memset(unit.tiles[i.first], 0, rows_of(i.first) * sizeof(unit.tiles[0][0]));
      break;
    case 0x4B3:  // TILELOADD
      for (int row = 0; row < rows_of(i.first); ++row)
        std::memcpy(unit.tiles[i.first][row], i.address + row * i.stride, row_bytes);
      break;
    case 0x4B2:  // TILESTORED
      for (int row = 0; row < rows_of(i.first); ++row)
        std::memcpy(i.address + row * i.stride, unit.tiles[i.first][row], row_bytes);
      break;
    case 0x5E1:  // TDPBUSD
      multiply<add_bytes>(i.first, i.second, i.third);
      break;
    case 0x5C2:  // TDPBF16PS
      multiply<add_bfloat16>(i.first, i.second, i.third);
      break;
    default:
      require(false);
  }
  registers[REG_RIP] += i.length;
}

}  // namespace

AmxStandIn::AmxStandIn(bool faulty) {
  is_faulty = faulty;
  struct sigaction action{};
  action.sa_sigaction = emulate;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

AmxStandIn::~AmxStandIn() { std::signal(SIGILL, SIG_DFL); }

int64_t AmxStandIn::multiplications() { return multiplication_count; }

}  // namespace taper::detail
#endif
