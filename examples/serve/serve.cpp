// An HTTP service from text to sentence vectors. All its threads call one program.
//   python embed.py "Writes minilm.pt2" && serve minilm.pt2 8080
//   curl -H 'Content-Type: text/plain' -d 'A cat sits on the mat.' 127.0.0.1:8080/embed
#include <httplib.h>
#include <taper/taper.h>

#include <charconv>
#include <iostream>

#include "wordpiece.h"

namespace {

constexpr const char* kHost = "127.0.0.1";
constexpr size_t kMostTokens = 256, kMostBytes = 1 << 20;
constexpr auto kTimeLimit = std::chrono::seconds(10);

template <class T>
std::string json_list(const std::vector<T>& numbers) {
  std::string text = "[";
  for (std::array<char, 32> digits{}; const T number : numbers)
    text.append(text.size() > 1 ? "," : "")
        .append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  return text + "]";
}

std::string embed(const taper::Program& model, const WordPiece& tokenizer, const std::string& text) {
  const auto deadline = std::chrono::steady_clock::now() + kTimeLimit;
  const taper::CancelGuard guard([&] { return std::chrono::steady_clock::now() > deadline; });
  std::vector<int64_t> ids = tokenizer.encode(text, kMostTokens);
  const taper::Tensor input = taper::from_blob(ids.data(), {1, std::ssize(ids)});
  const taper::Tensor vector = model({input, taper::ones_like(input)})[0];
  return R"({"ids":)" + json_list(ids) + R"(,"vector":)" + json_list(vector.to_vector<float>()) + "}\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: serve MODEL PORT\nPort 0 takes any that is free.\n";
    return 2;
  }
  const taper::Program model = taper::load(argv[1]);
  if (!model.extra_files().contains("vocab.txt"))
    throw std::runtime_error("the archive has no extra/vocab.txt");
  const WordPiece tokenizer(model.extra_files().at("vocab.txt"));

  httplib::Server server;
  server.set_payload_max_length(kMostBytes).set_tcp_nodelay(true);
  server.Post("/embed", [&](const httplib::Request& request, httplib::Response& response) {
    try {
      response.set_content(embed(model, tokenizer, request.body), "application/json");
    } catch (const std::exception& error) {
      response.status = dynamic_cast<const std::invalid_argument*>(&error) ? 400 : 503;
      response.set_content(error.what(), "text/plain");
    }
  });
  int port = std::stoi(argv[2]);
  port = port == 0 ? server.bind_to_any_port(kHost) : server.bind_to_port(kHost, port) ? port : -1;
  if (port < 0) throw std::runtime_error(std::string("cannot listen on port ") + argv[2]);
  std::cout << "Listening on http://" << kHost << ':' << port << "/embed\n" << std::flush;
  return server.listen_after_bind() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
