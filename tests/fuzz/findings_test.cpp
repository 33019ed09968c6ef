// What the fuzzers found. Each line of findings.txt is a target, an input, and a part of the error that it
// must end in, or "ok", with tabs between them.
#include <gtest/gtest.h>

#include <fstream>

#include "targets.h"

namespace taper::detail::fuzz {
namespace {

// \xNN stands for a byte.
std::string unescaped(std::string text) {
  for (size_t at = 0; (at = text.find("\\x", at)) != std::string::npos; ++at)
    text.replace(at, 4, 1, static_cast<char>(std::stoi(text.substr(at + 2, 2), nullptr, 16)));
  return text;
}

TEST(Fuzzers, WhatTheyFoundStaysFixed) {
  std::ifstream lines(FUZZ_FINDINGS);
  int count = 0;
  for (std::string target, input, outcome; std::getline(lines, target, '\t') &&
                                           std::getline(lines, input, '\t') &&
                                           std::getline(lines, outcome);) {
    const std::string message = feed(target, unescaped(input));
    EXPECT_TRUE(outcome == "ok" ? message.empty() : message.find(outcome) != std::string::npos)
        << "line " << count + 1 << " should give '" << outcome << "', not '" << message << "'";
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace taper::detail::fuzz
