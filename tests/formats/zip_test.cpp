// Reading and writing zip archives.
#include "formats/containers/zip.h"

#include <utility>
#include <vector>

#include "support/format_testing.h"

namespace taper::detail::format_tests {
namespace {

std::string zipped(const std::vector<std::pair<std::string, std::string>>& entries) {
  MemorySink sink;
  ZipWriter zip(sink);
  for (const auto& [name, contents] : entries) zip.add(name, {contents});
  zip.finish();
  return sink.text;
}

ZipReader open_zip(const std::string& archive) { return ZipReader(Bytes::copy_of(archive)); }

// The offsets of fields in a central header.
constexpr size_t kFlagsField = 8;
constexpr size_t kMethodField = 10;
constexpr size_t kChecksumField = 16;
constexpr size_t kCompressedSizeField = 20;
constexpr size_t kSizeField = 24;

// Overwrites a field of the first entry's central header.
std::string with_field(std::string archive, size_t field, const std::string& bytes) {
  return archive.replace(archive.find("PK\x01\x02") + field, bytes.size(), bytes);
}

TEST(Zip, KeepsEntriesInOrderAndAligned) {
  const Bytes bytes = Bytes::copy_of(zipped({{"b", "first"}, {"a/long name", "second"}, {"empty", ""}}));
  ZipReader zip(bytes);
  EXPECT_EQ(zip.names(), (std::vector<std::string>{"b", "a/long name", "empty"}));
  EXPECT_EQ(zip.read("b").text(), "first");
  EXPECT_EQ(zip.read("a/long name").text(), "second");
  EXPECT_EQ(zip.read("empty").size, 0);
  for (const std::string& name : zip.names()) EXPECT_EQ((zip.read(name).data - bytes.data) % 64, 0) << name;
  EXPECT_TRUE(fails_with("the archive has no entry 'c'", [&] { zip.read("c"); }));
}

TEST(Zip, CountsPast65535Entries) {
  std::vector<std::pair<std::string, std::string>> entries;
  for (int i = 0; i <= 0xFFFF; ++i) entries.emplace_back(std::to_string(i), "x");
  const std::string archive = zipped(entries);
  EXPECT_NE(archive.rfind("PK\x06\x06"), std::string::npos);
  EXPECT_EQ(open_zip(archive).read("65535").text(), "x");
}

TEST(Zip, InflatesADeflatedEntry) {
  // This is a deflate stream of one final block that stores "abc".
  std::string archive = zipped({{"text", std::string("\x01\x03\x00\xfc\xff", 5) + "abc"}});
  archive = with_field(archive, kMethodField, "\x08");
  archive = with_field(archive, kChecksumField, "\xc2\x41\x24\x35");
  EXPECT_EQ(open_zip(with_field(archive, kSizeField, "\x03")).read("text").text(), "abc");
  EXPECT_TRUE(fails_with("entry 'text' is damaged",
                         [&] { open_zip(with_field(archive, kSizeField, "\x04")).read("text"); }));
}

TEST(Zip, EntersTheFolderOfAMarkerAndHidesDesktopFiles) {
  ZipReader zip = open_zip(zipped({{"other", "0"},
                                   {"top/marker", "1"},
                                   {"top/.DS_Store", "2"},
                                   {"__MACOSX/top/marker", "3"},
                                   {"top\\data", "4"}}));
  EXPECT_FALSE(zip.enter_folder_of("arker"));
  ASSERT_TRUE(zip.enter_folder_of("marker"));
  EXPECT_EQ(zip.names(), (std::vector<std::string>{"marker", "data"}));
  EXPECT_TRUE(fails_with("several saved files, in 'a/' and 'b/'",
                         [] { open_zip(zipped({{"a/m", ""}, {"b/m", ""}})).enter_folder_of("m"); }));
}

TEST(Zip, ChecksAPayloadOnlyWhenAsked) {
  Bytes bytes = Bytes::copy_of(replaced(zipped({{"w", "payload"}}), "payload", "paylaod"));
  EXPECT_EQ(ZipReader(bytes).read_payload("w").text(), "paylaod");
  bytes.verify = true;
  EXPECT_TRUE(fails_with("does not match its checksum", [&] { ZipReader(bytes).read_payload("w"); }));

  ZipReader unchecked =
      open_zip(with_field(zipped({{"w", "payload"}}), kChecksumField, std::string(4, '\0')));
  EXPECT_EQ(unchecked.read("w").text(), "payload");
  EXPECT_TRUE(unchecked.lacks_checksums());
}

TEST(Zip, ExplainsDamage) {
  const std::string whole = zipped({{"w", "payload"}});
  const std::pair<std::string, const char*> cases[] = {
    {whole.substr(0, whole.size() - 1), "it was probably cut short"},
    {replaced(whole, "payload", "paylaod"), "entry 'w' is damaged: it does not match its checksum"},
    {replaced(whole, "PK\x03\x04", "PK\x03\x05"), "entry 'w' is damaged. Copy"},
    {with_field(whole, kFlagsField, "\x01"), "entry 'w' is encrypted"},
    {with_field(whole, kMethodField, "\x0c"), "compressed by a method other than deflate"},
    {with_field(whole, kCompressedSizeField, "\xff\xff"), "directory is damaged at entry 0"},
  };
  for (const auto& row : cases)
    EXPECT_TRUE(fails_with(row.second, [&] { open_zip(row.first).read("w"); })) << row.second;
}

}  // namespace
}  // namespace taper::detail::format_tests
