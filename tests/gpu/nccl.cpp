// A mock of NCCL, whose ranks pass files in the current folder. AMD's mock borrows its header, as RCCL does.
#include "mock.h"

#ifdef AMD
#define __CUDA_RUNTIME_H__
#define __CUDA_FP16_H__
using cudaStream_t = hipStream_t;
#endif
#include <nccl.h>

struct ncclComm : Session {
  std::string name;
  int size, rank;
  std::map<int, long> sent, received;  // By peer.
  bool is_aborted = false, is_closed = false, has_failed = false;
};

namespace {

// Sends start together, and receives then wait.
struct Transfers {
  struct Piece {
    const void* data;
    size_t bytes;
    int peer;
  };
  ncclComm* ring = nullptr;
  Stream* stream = nullptr;
  std::vector<Piece> sends, receives;
};
thread_local std::unique_ptr<Transfers> open_group;

std::string file_of(const ncclComm& ring, int from, int to, long number) {
  return ring.name + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
}

// `take` gets each receive's place among them, and its bytes.
ncclResult_t start(const Transfers& all, std::function<void(size_t, const std::vector<char>&)> take = {}) {
  ncclComm& ring = *all.ring;
  ring.check();
  REQUIRE(!ring.is_closed && !all.stream->graph);
  const std::string fault = getenv("MOCK_NCCL_FAULT") ? getenv("MOCK_NCCL_FAULT") : "";
  if (fault == "dies") _exit(9);
  if (fault != "") {
    ring.has_failed = fault == "network";
    mock.queue(all.stream, [&ring] { return ring.is_aborted; });
    return ncclSuccess;
  }
  mock.put(all.stream, [all, &ring] {
    for (const auto& [data, bytes, peer] : all.sends) {
      const std::string name = file_of(ring, ring.rank, peer, ring.sent[peer]++);
      FILE* file = std::fopen((name + "+").c_str(), "w");
      std::fwrite(mock.at(data, bytes), 1, bytes, file);
      std::fclose(file);
      std::rename((name + "+").c_str(), name.c_str());
    }
  });
  for (size_t i = 0; i < all.receives.size(); ++i) {
    mock.queue(all.stream, [i, take, &ring, piece = all.receives[i]] {
      const std::string name = file_of(ring, piece.peer, ring.rank, ring.received[piece.peer]);
      FILE* file = std::fopen(name.c_str(), "r");
      if (!file) return ring.is_aborted;
      std::vector<char> bytes(piece.bytes);
      REQUIRE(std::fread(bytes.data(), 1, piece.bytes, file) == piece.bytes && std::fgetc(file) == EOF);
      std::fclose(file);
      std::remove(name.c_str());
      ++ring.received[piece.peer];
      take&& i > 0 ? take(i, bytes)
                   : void(std::memcpy(mock.at(piece.data, piece.bytes), bytes.data(), piece.bytes));
      return true;
    });
  }
  return ncclSuccess;
}

struct Bfloat16 {
  Bfloat16(float value) : bits(std::bit_cast<uint32_t>(value) >> 16) {}
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

template <class T, class Wide = T>
void combine(void* to, const void* from, size_t count, ncclRedOp_t op) {
  for (size_t i = 0; i < count; ++i) {
    const Wide a = ((T*)to)[i], b = ((T*)from)[i];
    ((T*)to)[i] = T(op == ncclSum    ? a + b
                    : op == ncclProd ? a * b
                    : op == ncclMin  ? std::min(a, b)
                                     : std::max(a, b));
  }
}

// Each rank gets the reduction of the parts that lie `step` elements apart, or only the root does.
ncclResult_t reduce(const void* from, void* to, size_t count, size_t step, ncclDataType_t type,
                    ncclRedOp_t op, int root, ncclComm* ring, Stream* stream) {
  ENTER;
  const std::map<int, std::pair<size_t, decltype(&combine<float>)>> types{
    {ncclInt8, {1, combine<int8_t>}},
    {ncclUint8, {1, combine<uint8_t>}},
    {ncclInt32, {4, combine<int32_t>}},
    {ncclUint32, {4, combine<uint32_t>}},
    {ncclInt64, {8, combine<int64_t>}},
    {ncclUint64, {8, combine<uint64_t>}},
    {ncclFloat16, {2, combine<_Float16, float>}},
    {ncclBfloat16, {2, combine<Bfloat16, float>}},
    {ncclFloat32, {4, combine<float>}},
    {ncclFloat64, {8, combine<double>}}};
  const size_t bytes = count * types.at(type).first;
  Transfers all{ring, stream};
  for (int peer = 0; peer < ring->size; ++peer) {
    if (root < 0 || root == peer)
      all.sends.push_back({(char*)from + peer * step * types.at(type).first, bytes, peer});
    if (root < 0 || root == ring->rank) all.receives.push_back({to, bytes, peer});
  }
  // In place means just this.
  REQUIRE(to == (char*)from + ring->rank * step * types.at(type).first && op <= ncclMin);
  return start(all, [=](size_t, const std::vector<char>& part) {
    types.at(type).second(mock.at(to, bytes), part.data(), count, op);
  });
}

ncclResult_t post(bool is_send, const void* data, size_t bytes, ncclDataType_t type, int peer, ncclComm* ring,
                  Stream* stream) {
  REQUIRE(open_group && type == ncclUint8 && peer >= 0 && peer < ring->size);
  open_group->ring = ring;
  open_group->stream = stream;
  (is_send ? open_group->sends : open_group->receives).push_back({data, bytes, peer});
  return ncclSuccess;
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(ncclResult_t) { return "the mock's words"; }
const char* ncclGetLastError(ncclComm_t) { return "a cable is out"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  ENTER;
  std::sprintf(id->internal, "ring-%d-%ld", getpid(), mock.counts[__func__]);
  return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t* ring, int size, ncclUniqueId id, int rank) {
  REQUIRE(std::string(id.internal).starts_with("ring-"));
  *ring = new ncclComm{{}, id.internal, size, rank};
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t ring, ncclResult_t* error) {
  REQUIRE(!ring->is_closed);
  *error = ring->has_failed ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t ring) {
  ENTER;
  REQUIRE(!ring->is_closed);
  ring->is_closed = true;
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t ring) {
  ENTER;
  REQUIRE(!ring->is_closed);
  ring->is_closed = ring->is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t ring, Stream* stream) {
  return reduce(from, to, count, 0, type, op, -1, ring, stream);
}
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t ring, Stream* stream) {
  return reduce(from, to, count, 0, type, op, root, ring, stream);
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t ring, Stream* stream) {
  return reduce(from, to, count, count, type, op, -1, ring, stream);
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t bytes, ncclDataType_t type, int root,
                           ncclComm_t ring, Stream* stream) {
  ENTER;
  Transfers all{ring, stream, {}, {{to, bytes, root}}};
  for (int peer = 0; peer < ring->size && root == ring->rank; ++peer)
    all.sends.push_back({from, bytes, peer});
  REQUIRE(type == ncclUint8);
  return start(all);
}
ncclResult_t ncclSend(const void* from, size_t bytes, ncclDataType_t type, int peer, ncclComm_t ring,
                      Stream* stream) {
  return post(true, from, bytes, type, peer, ring, stream);
}
ncclResult_t ncclRecv(void* to, size_t bytes, ncclDataType_t type, int peer, ncclComm_t ring,
                      Stream* stream) {
  return post(false, to, bytes, type, peer, ring, stream);
}
ncclResult_t ncclGroupStart() {
  REQUIRE(!open_group);
  open_group = std::make_unique<Transfers>();
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  ENTER;
  const std::unique_ptr<Transfers> all = std::move(open_group);
  return all->ring ? start(*all) : ncclSuccess;
}
}
