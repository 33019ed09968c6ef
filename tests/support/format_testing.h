// What the tests of the file formats share.
#pragma once

#include <gtest/gtest.h>
#include <taper/taper.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <random>
#include <string>

#include "base/dtype_names.h"
#include "base/file.h"

namespace taper::detail::format_tests {

// The path of a file in tests/data.
inline std::string stored_file(const std::string& name) { return TEST_DATA + name; }

inline std::string contents_of(const std::string& path) { return std::string(read_file(path).text()); }

// A new folder, which is removed with all that it holds.
class ScratchFolder {
 public:
  ScratchFolder() { std::filesystem::create_directory(root_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(root_); }

  std::string path(const std::string& name) const { return root_ + "/" + name; }
  // Writes a file, and returns its path.
  std::string write(const std::string& name, const std::string& contents) const {
    std::ofstream(path(name), std::ios::binary) << contents;
    return path(name);
  }

 private:
  std::string root_ = testing::TempDir() + "taper-formats-" + std::to_string(std::random_device()());
};

// Whether `body` throws an Error whose message contains `part`.
inline testing::AssertionResult fails_with(const std::string& part, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(part) != std::string_view::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "there was no error";
}

// Returns `text` with its first `from` replaced.
inline std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

inline void expect_same_tensors(const TensorDict& actual, const TensorDict& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    ASSERT_TRUE(actual.contains(name)) << name;
    EXPECT_EQ(actual.at(name).dtype(), tensor.dtype()) << name;
    EXPECT_TRUE(equal(actual.at(name), tensor)) << name;
  }
}

}  // namespace taper::detail::format_tests
