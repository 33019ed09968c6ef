// Prints a language model's answer to one question, piece by piece as it comes.
//
//   python -m taper.export HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2.pt2
//   build/examples/ask smollm2.pt2 "What is the capital of France?"
#include <taper/text.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: ask MODEL QUESTION\n";
    return 2;
  }
  try {
    const taper::text::Model model = taper::text::load(argv[1]);
    const std::vector<taper::text::Message> messages = {{"user", argv[2]}};
    taper::text::Stream answer = model.stream(messages, {.max_new_tokens = 100});
    while (const std::optional<std::string> piece = answer.next()) std::cout << *piece << std::flush;
    std::cout << '\n';
  } catch (const taper::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
