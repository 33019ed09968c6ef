// The files that hold a program: .pt2 and .taper.
#include "formats/containers/zip.h"
#include "formats/packed/packed_file.h"
#include "formats/pt2/pt2.h"
#include "support/format_testing.h"

namespace taper::detail::format_tests {
namespace {

// Checks the first call of a program that holds the module of tests/data/write_archive.py.
void expect_is_the_stored_module(const Program& program) {
  const Tensor x = arange(12.0).view({4, 3}).sin() * 1.1;
  const Tensor shift = ones({3});
  const Tensor weight = arange(9.0).view({3, 3}).sin();
  const Tensor hidden = relu(linear(x, weight, tensor({0.5F, -1.0F, 2.0F})) * tensor({1.0F, 2.0F, 3.0F}));
  const Tensor expected = softmax(linear(hidden, weight).masked_fill(x > 1, -INFINITY), -1).flatten() + 1;
  const TensorList outputs = program({x, shift});
  ASSERT_EQ(outputs.size(), 4U);
  EXPECT_TRUE(allclose(outputs[1], expected));
  EXPECT_TRUE(equal(outputs[2], x + shift));
  EXPECT_FALSE(outputs[3].defined());
  EXPECT_EQ(program.extra_files().at("note.txt"), "hello");
  EXPECT_EQ(program.parameters().size(), 2U);  // The two layers' weights are tied.
  EXPECT_TRUE(fails_with("at most 9", [&] { program({ones({10, 3}), shift}); }));
}

// Returns the stored archive of PyTorch 2.9 with one entry changed. An empty result leaves the entry out.
std::string edited_archive(const std::string& entry,
                           const std::function<std::string(const std::string&)>& edit) {
  ZipReader from(read_file(stored_file("torch-2.9.pt2")));
  MemorySink sink;
  ZipWriter to(sink);
  for (const std::string& name : from.names()) {
    std::string contents(from.read(name).text());
    if (name.ends_with(entry)) contents = edit(contents);
    if (!contents.empty()) to.add(name, {contents});
  }
  to.finish();
  return sink.text;
}

std::string archive_with(const std::string& entry, const char* from, const char* to) {
  return edited_archive(entry, [&](const std::string& contents) { return replaced(contents, from, to); });
}

Program load_text(const std::string& file) { return load_from_memory(file.data(), file.size()); }

TEST(ProgramFiles, EveryStoredLayoutOpensAndCanBeSavedInBothFormats) {
  const ScratchFolder folder;
  for (const char* name : {"torch-2.6.pt2", "torch-2.7.pt2", "torch-2.8.pt2", "torch-2.9.pt2",
                           "torch-2.16.pt2", "packed-1-float32.taper", "packed-2-float32.taper"}) {
    SCOPED_TRACE(name);
    const Program program = load(stored_file(name));
    for (const char* copy : {"copy.pt2", "copy.taper"}) {
      program.save(folder.path(copy));
      expect_is_the_stored_module(load(folder.path(copy)));
    }
    expect_is_the_stored_module(program);
  }
}

TEST(ProgramFiles, KeepThePresentWeightsAndState) {
  const ScratchFolder folder;
  const Program program = load(stored_file("torch-2.9.pt2"));
  program.load_state_dict({{"first.bias", ones({3})}}, /*strict=*/false);
  program({ones({2, 3}), ones({3})});
  for (const char* name : {"copy.pt2", "copy.taper"}) {
    program.save(folder.path(name));
    const Program copy = load(folder.path(name));
    expect_same_tensors(copy.state_dict(), program.state_dict());
    EXPECT_EQ(copy.named_buffers().at("calls").item<float>(), 1) << name;
  }
}

TEST(Pt2, ExplainsWhatItCannotRead) {
  const std::pair<std::string, const char*> cases[] = {
    {archive_with("model.json", R"("major": 8)", R"("major": 9)"),
     "schema version 9, and Taper reads version 8"},
    {archive_with("model.json", "aten.linear.", "aten.no_such."),
     "an operator that Taper does not have: aten::no_such"},
    {archive_with("model.json", "graph_module", "graph_model"), "has no 'graph_module'"},
    {archive_with("weights_config.json", "first.bias", "first.bais"),
     "holds no data for weight 'first.bias'"},
    {archive_with("byteorder", "little", "big"), "written on a big-endian machine"},
    {edited_archive("model.json", [](const std::string&) { return ""; }), "the archive holds no program"},
    {contents_of(stored_file("torch-2.9.pt2")).substr(0, 2000), "it was probably cut short"},
    {contents_of(stored_file("too-old-2.5.archive")), "Export it again with PyTorch 2.6 or later"},
    {contents_of(stored_file("state-2.5.pt")), "this is a torch.save file, which holds no graph"},
    {"GGUF and more", "it is a GGUF file"},
  };
  for (const auto& row : cases)
    EXPECT_TRUE(fails_with(row.second, [&] { load_text(row.first); })) << row.second;
  EXPECT_TRUE(fails_with("has no program 'other', only: model",
                         [] { read_pt2(read_file(stored_file("torch-2.9.pt2")), "other"); }));
}

TEST(PackedFile, StoredQuantizedProgramsGiveTheirStoredResults) {
  const Tensor image = arange(200.0).view({2, 4, 5, 5}).cos();
  for (const std::string stem : {"packed-1", "packed-2"}) {
    const TensorDict expected = load_tensors(stored_file(stem + ".npz"));
    for (const std::string scheme : {"int8-dynamic", "int8-static", "int4-weight"}) {
      const Program program = load(stored_file(stem + "-" + scheme + ".taper"));
      EXPECT_TRUE(allclose(program({image})[0], expected.at(scheme), 1.3e-6, 1e-5)) << stem << " " << scheme;
    }
  }
}

TEST(PackedFile, KeepsBothModesAndTheDefaultsOfInputs) {
  const Program program = load(stored_file("packed-2-modes.taper"));
  const Tensor ids = arange(1, 3);
  EXPECT_TRUE(equal(program({ids})[0], ids));
  EXPECT_TRUE(equal(program.train()({ids, ids})[0], ids * 6));
  EXPECT_TRUE(load(stored_file("packed-2-training.taper"), {.quiet = true}).training());
}

TEST(PackedFile, IgnoresAnOptimizedGraphOfAnotherFingerprint) {
  const ScratchFolder folder;
  const Program program = load(DIGITS_MODEL);
  program.save(folder.path("digits.taper"));
  const Exported model = read_packed_file(read_file(folder.path("digits.taper")), "another optimizer");
  EXPECT_FALSE(model.optimized_operators.empty());
  EXPECT_FALSE(model.optimized);
  // The file holds some weights only in packed form, and they come back bit for bit.
  EXPECT_FALSE(model.tilings.empty());
  expect_same_tensors(load(folder.path("digits.taper")).state_dict(), program.state_dict());
}

TEST(PackedFile, ExplainsDamage) {
  const std::string whole = contents_of(stored_file("packed-2-float32.taper"));
  const auto header_size = static_cast<size_t>(packed_header_size(Bytes::copy_of(whole)).value());
  const size_t data_start = (header_size + 4 + 4095) / 4096 * 4096;
  const auto flipped = [&](size_t offset) {
    std::string file = whole;
    file[offset] ^= 1;
    return file;
  };
  const std::pair<std::string, const char*> cases[] = {
    {whole.substr(0, header_size / 2), "its tables cannot be read"},
    {whole.substr(0, data_start + 1), "cut short"},
    {replaced(whole, "first.bias", "first.bais"), "its graph does not match its checksum"},
    {flipped(header_size), "its graph does not match its checksum"},
    {flipped(data_start), "some data does not match its checksum"},
  };
  for (const auto& row : cases)
    EXPECT_TRUE(fails_with(row.second, [&] { load_text(row.first); })) << row.second;
}

}  // namespace
}  // namespace taper::detail::format_tests
