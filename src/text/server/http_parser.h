// Parsing one HTTP/1.1 request from bytes as they arrive, and the header values that have parts of their own.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace taper::text::server {

struct HttpRequest {
  // `name` is in lower case. An absent header gives an empty text.
  std::string_view header(const std::string& name) const;

  std::string method;
  std::string path;  // Decoded, and without the query.
  // By lower-case name. The values of a repeated header are joined with commas.
  std::map<std::string, std::string> headers;
  bool is_http_11 = true;
  bool keep_alive = false;
  // The size of the body, as far as the request has announced it. A chunked body announces one chunk at a
  // time.
  uint64_t announced_bytes = 0;
  std::string body;
};

class HttpParser {
 public:
  // The limit for the request line with all headers. It is also the limit for a chunk's own header.
  static constexpr size_t kMaxHeadBytes = 32 << 10;

  HttpParser();
  ~HttpParser();

  // Takes bytes from the front of `bytes`, and returns how many. The rest must be offered again, with more.
  // It stops at the end of the head, and at the end of the request. A malformed request throws an ApiError.
  size_t parse(std::string_view bytes);

  bool has_head() const;
  bool is_done() const;
  HttpRequest& request();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// Changes only the letters of ASCII.
std::string to_lower_case(std::string_view text);

// Returns a parameter of a header's value, such as `boundary` of `multipart/form-data; boundary="x"`.
std::optional<std::string> header_parameter(std::string_view value, std::string_view name);

}  // namespace taper::text::server
