// The pickle machine, and the files of torch.save.
#include "formats/containers/pickle.h"

#include "formats/containers/unpickler.h"
#include "support/format_testing.h"

namespace taper::detail::format_tests {
namespace {

using namespace std::string_literals;

// Reads a torch.save file that has this pickle and no storages.
TorchFile read_pickle(const std::string& pickle) {
  MemorySink sink;
  ZipWriter zip(sink);
  zip.add("archive/data.pkl", {pickle});
  zip.finish();
  return read_torch_file(Bytes::copy_of(sink.text));
}

TEST(Unpickler, BuildsObjectsAndSharesThoseInItsMemo) {
  // This is pickle.dumps([x, x, -2, 2**70, b"ab"], 4) with x = (1.5, "hi"), without the frame.
  Unpickler unpickler(Bytes::copy_of(
      "\x80\x04]\x94(G?\xf8\0\0\0\0\0\0\x8c\x02hi\x94\x86\x94h\x02J\xfe\xff\xff\xff\x8a\x09\0\0\0\0\0\0\0\0@C\x02"s +
      "ab\x94" + "e."));
  const Pickled& list = unpickler.load();
  ASSERT_EQ(list.items.size(), 5U);
  EXPECT_EQ(list.items[0], list.items[1]);
  EXPECT_TRUE(list.items[0]->is_tuple);
  EXPECT_EQ(list.items[0]->items.at(0)->value.as<double>(), 1.5);
  EXPECT_EQ(list.items[0]->items.at(1)->value.get<std::string>(), "hi");
  EXPECT_EQ(list.items[2]->value.as<int64_t>(), -2);
  EXPECT_EQ(list.items[3]->kind, Pickled::Kind::long_integer);
  EXPECT_EQ(list.items[4]->kind, Pickled::Kind::bytes);
}

TEST(Unpickler, ExplainsDamage) {
  const std::pair<std::string, const char*> cases[] = {
    {".", "the pickle is damaged at byte 1"},       // The stack is empty.
    {"Nt.", "the pickle is damaged at byte 2"},     // A tuple has no mark.
    {"h\x07.", "the pickle is damaged at byte 2"},  // The memo has no such entry.
    {"cmodule", "the pickle ends inside a name"},
    {"N\xff.", "the unsupported opcode 255 at byte 1"},
    {"X\x09\0\0\0short"s, "cut short"},
  };
  for (const auto& row : cases)
    EXPECT_TRUE(fails_with(row.second, [&] { Unpickler(Bytes::copy_of(row.first)).load(); })) << row.second;
}

TEST(TorchFile, KeepsContainersNumbersAndTiedTensors) {
  using Kind = Stored::Kind;
  const Tensor weight = arange(6).view({2, 3});
  const auto text = [](std::string_view value) { return Stored{.value = value}; };
  const Stored numbers{
    Kind::tuple, {}, {Stored{.value = -7}, Stored{.value = 0.25}, Stored{.value = true}, Stored()}};
  const Stored tied{Kind::list, {}, {Stored{.value = weight}, Stored{.value = weight}}};
  MemorySink sink;
  write_checkpoint(Stored{Kind::dict, {}, {text("numbers"), numbers, text("tied"), tied}}, sink);
  const Bytes bytes = Bytes::copy_of(sink.text);
  EXPECT_TRUE(is_checkpoint(bytes));

  const TorchFile file = read_torch_file(bytes);
  EXPECT_EQ(file.root.items.at(1).kind, Kind::tuple);
  EXPECT_EQ(file.root.items.at(3).kind, Kind::list);
  ASSERT_EQ(file.leaves.size(), 6U);
  std::vector<std::string> shown;
  for (size_t i = 0; i < 4; ++i)
    shown.push_back(file.leaves[i].first + "=" + to_string(file.leaves[i].second));
  EXPECT_EQ(join(shown), "numbers.0=-7, numbers.1=0.25, numbers.2=True, numbers.3=None");
  const auto& first = file.leaves[4].second.get<Tensor>();
  EXPECT_TRUE(equal(first, weight));
  EXPECT_EQ(storage_of(first), storage_of(file.leaves[5].second.get<Tensor>()));
}

TEST(TorchFile, SkipsAPlainObjectAndRefusesAFunctionCall) {
  const TorchFile file = read_pickle("]cargparse\nNamespace\n)Ra.");
  EXPECT_EQ(file.root.items.at(0).kind, Stored::Kind::unread);
  EXPECT_EQ(file.root.items.at(0).value.get<std::string>(), "argparse.Namespace");
  EXPECT_TRUE(fails_with("'0': it is made by time.time, and Taper reads only dense tensors",
                         [] { read_pickle("]ctime\ntime\n)Ra."); }));
}

TEST(TorchFile, RefusesAListThatHoldsItself) {
  EXPECT_TRUE(fails_with("nested more than", [] { read_pickle("]q\x01h\x01"s + "a."); }));
}

TEST(TorchFile, OpensThoseOfEveryRelease) {
  for (const char* name : {"state-1.1.pt", "state-1.10.pt", "state-2.5.pt"}) {
    SCOPED_TRACE(name);
    // tests/data/write_state.py took one step of Adam, which lowered each parameter by its rate of 0.25.
    const TensorDict state = load_tensors(stored_file(name));
    EXPECT_TRUE(allclose(state.at("model.0.weight"), arange(6.0).view({3, 2}).t() - 0.25));
    EXPECT_EQ(state.at("model.1.num_batches_tracked").item<int64_t>(), 1);
  }
  EXPECT_TRUE(is_checkpoint(read_file(stored_file("checkpoint-1.pt"))));
  EXPECT_FALSE(is_checkpoint(read_file(stored_file("state-2.5.pt"))));
}

}  // namespace
}  // namespace taper::detail::format_tests
