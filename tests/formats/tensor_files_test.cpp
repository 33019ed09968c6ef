// The files that hold only tensors: .npy, .npz, safetensors, .pt and shards.
#include "support/format_testing.h"

namespace taper::detail::format_tests {
namespace {

// Returns a version 1 .npy file.
std::string npy_file(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(header.size()) + '\0' + header + data;
}

std::string safetensors_file(const std::string& header, const std::string& data) {
  return static_cast<char>(header.size()) + std::string(7, '\0') + header + data;
}

TEST(TensorFiles, KeepEveryDTypeAndShapeThatTheFormatHas) {
  const ScratchFolder folder;
  const std::pair<const char*, std::string_view DTypeNames::*> formats[] = {
    {"t.safetensors", &DTypeNames::safetensors}, {"t.npz", &DTypeNames::numpy}, {"t.pt", &DTypeNames::torch}};
  for (const auto& [file, column] : formats) {
    SCOPED_TRACE(file);
    TensorDict tensors{{"scalar", full({}, 2.5)}, {"empty", zeros({0, 3})}, {"a \"quoted\" name", ones({1})}};
    for (const DTypeNames& names : kDTypeNames) {
      if (!(names.*column).empty()) tensors[names.torch] = arange(6).to(names.dtype).view({2, 3}).t();
    }
    save_tensors(tensors, folder.path(file));
    expect_same_tensors(load_tensors(folder.path(file)), tensors);
    expect_same_tensors(load_tensors(folder.path(file), /*mmap=*/true), tensors);
  }
}

TEST(TensorFiles, RefuseWhatTheFormatCannotHoldAndLeaveNoFile) {
  const ScratchFolder folder;
  const auto refuses = [&](const char* file, const TensorDict& tensors, const char* message) {
    EXPECT_TRUE(fails_with(message, [&] { save_tensors(tensors, folder.path(file)); })) << file;
    EXPECT_FALSE(std::filesystem::exists(folder.path(file)));
  };
  refuses("t.npz", {{"w", zeros({1}, DType::bfloat16)}}, "NumPy has no bfloat16");
  refuses("t.safetensors", {{"w", zeros({1}, DType::complex128)}}, "cannot hold a tensor of complex128");
  refuses("t.npy", {{"a", zeros({1})}, {"b", zeros({1})}}, "holds one tensor, not 2");
  refuses("t.txt", {{"w", zeros({1})}}, "the name must end in");
}

TEST(Npy, WritesNumPysHeader) {
  const ScratchFolder folder;
  save_tensors({{"x", arange(3).to(DType::int16)}}, folder.path("x.npy"));
  std::string header = "{'descr': '<i2', 'fortran_order': False, 'shape': (3,), }";
  header.resize(117, ' ');
  EXPECT_EQ(contents_of(folder.path("x.npy")), npy_file(header + "\n", std::string("\0\0\1\0\2\0", 6)));
}

TEST(Npy, ReadsFortranOrderAndBigEndianData) {
  const ScratchFolder folder;
  const std::string file = npy_file("{'descr': '>i2', 'fortran_order': True, 'shape': (2L, 2L), }",
                                    std::string("\0\1\0\2\0\3\1\0", 8));
  const Tensor read = load_tensors(folder.write("x.npy", file)).at("tensor");
  EXPECT_EQ(read.to_vector<int>(), (std::vector<int>{1, 3, 2, 256}));
}

TEST(Shards, AreReadThroughTheirIndex) {
  const ScratchFolder folder;
  save_tensors({{"a", ones({2})}}, folder.path("1.safetensors"));
  save_tensors({{"b", zeros({3})}}, folder.path("2.bin"));
  const auto load_index = [&](const std::string& map) {
    return load_tensors(folder.write("m.index.json", R"({"weight_map": )" + map + "}"));
  };
  expect_same_tensors(load_index(R"({"a": "1.safetensors", "b": "2.bin"})"),
                      {{"a", ones({2})}, {"b", zeros({3})}});
  EXPECT_TRUE(fails_with("shard '2.bin' has no tensor 'a'", [&] { load_index(R"({"a": "2.bin"})"); }));
  EXPECT_TRUE(fails_with("shards must lie in its own folder", [&] { load_index(R"({"a": "sub/2.bin"})"); }));
}

TEST(TensorFiles, ExplainDamagedAndForeignFiles) {
  const std::string npy = "{'descr': '<f4', 'fortran_order': False, 'shape': (2,), }";
  const std::string entry = R"("w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]})";
  const std::string data(8, '\0');
  const std::pair<std::string, const char*> cases[] = {
    {npy_file(npy, "1234"), "cut short"},
    {npy_file(replaced(npy, "<f4", "<U3"), data), "NumPy's dtype '<U3' is not supported"},
    {npy_file(replaced(npy, "(2,)", "(two,)"), data), "the .npy header has a broken shape"},
    {npy_file(replaced(npy, "descr", "dtype"), data), "the .npy header has no 'descr'"},
    {safetensors_file("{" + entry + "}", "1234"), "cut short"},
    {safetensors_file("{" + entry + "," + entry + "}", data), "tensor 'w' appears twice"},
    {safetensors_file("{" + replaced(entry, "F32", "F8_E4M3") + "}", data),
     "tensor 'w': dtype F8_E4M3 is not supported"},
    {safetensors_file("{" + replaced(entry, "[2]", "[3]") + "}", data), "needs 12 bytes, but has 8"},
    {safetensors_file("{" + entry, data), "the JSON is broken"},
    {"version https://git-lfs.github.com/spec/v1", "it is a Git LFS pointer"},
    {"<!DOCTYPE html>", "it looks like a web page"},
    {"\3757zXZ and more", "it is compressed with xz"},
    {contents_of(stored_file("torch-2.9.pt2")), "this is an exported program"},
  };
  const ScratchFolder folder;
  for (const auto& row : cases)
    EXPECT_TRUE(fails_with(row.second, [&] { load_tensors(folder.write("file", row.first)); })) << row.second;
}

TEST(TensorFiles, CannotBeVerifiedWithoutChecksums) {
  const ScratchFolder folder;
  save_tensors({{"w", ones({2})}}, folder.path("w.safetensors"));
  EXPECT_TRUE(fails_with("the file has no checksums",
                         [&] { load_tensors(folder.path("w.safetensors"), false, /*verify=*/true); }));
}

}  // namespace
}  // namespace taper::detail::format_tests
