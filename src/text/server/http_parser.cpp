// Boost.Beast reads the syntax. It does no input or output here, and so all limits are the server's own.
#include "text/server/http_parser.h"

#include <boost/beast/http/basic_parser.hpp>
#include <charconv>
#include <limits>

#include "base/text.h"
#include "text/server/api_error.h"

namespace taper::text::server {
namespace {

namespace beast = boost::beast;

std::string_view as_view(beast::string_view text) { return {text.data(), text.size()}; }

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    const char* digits = text.data() + 1;
    uint8_t byte = 0;
    const bool is_escape =
        text[0] == '%' && text.size() >= 3 && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(byte) : text[0];
    text.remove_prefix(is_escape ? 3 : 1);
  }
  return decoded;
}

}  // namespace

class HttpParser::Impl : public beast::http::basic_parser<true> {
 public:
  Impl() {
    header_limit(kMaxHeadBytes);
    body_limit(std::numeric_limits<uint64_t>::max());
  }

  HttpRequest request;
  size_t head_bytes = 0;

 private:
  using Text = beast::string_view;
  using Status = beast::error_code;

  void on_request_impl(beast::http::verb, Text method, Text target, int version, Status&) override {
    std::string_view rest = as_view(target);
    request.method = as_view(method);
    request.path = percent_decoded(take_until(rest, '?'));
    request.is_http_11 = version >= 11;
  }
  void on_field_impl(beast::http::field, Text name, Text value, Status&) override {
    if (is_header_done()) return;  // It is a trailer, which comes after the headers have been checked.
    const auto [header, is_new] = request.headers.try_emplace(to_lower_case(as_view(name)));
    header->second.append(is_new ? "" : ", ").append(as_view(value));
  }
  void on_header_impl(Status&) override {
    request.keep_alive = request.is_http_11 && keep_alive();
    request.announced_bytes = content_length().value_or(0);
  }
  void on_chunk_header_impl(uint64_t size, Text, Status&) override { request.announced_bytes += size; }
  size_t on_body_impl(Text bytes, Status&) override {
    request.body += as_view(bytes);
    return bytes.size();
  }
  size_t on_chunk_body_impl(uint64_t, Text bytes, Status& status) override {
    return on_body_impl(bytes, status);
  }
  void on_response_impl(int, Text, int, Status&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, Status&) override {}
  void on_finish_impl(Status&) override {}
};

HttpParser::HttpParser() : impl_(std::make_unique<Impl>()) {}
HttpParser::~HttpParser() = default;

bool HttpParser::has_head() const { return impl_->is_header_done(); }
bool HttpParser::is_done() const { return impl_->is_done(); }
HttpRequest& HttpParser::request() { return impl_->request; }

size_t HttpParser::parse(std::string_view bytes) {
  const bool is_in_head = !has_head();
  size_t taken = 0;
  beast::error_code status;
  while (taken < bytes.size() && !status && !is_done() && is_in_head != has_head())
    taken += impl_->put(boost::asio::buffer(bytes.substr(taken)), status);

  const bool needs_more = status == beast::http::error::need_more;
  const size_t unfinished = needs_more ? bytes.size() - taken : 0;
  if (is_in_head) impl_->head_bytes += taken;
  if (status == beast::http::error::header_limit ||
      (is_in_head ? impl_->head_bytes : 0) + unfinished > kMaxHeadBytes)
    throw ApiError(431, format("the headers are longer than {} bytes", kMaxHeadBytes), "headers_too_large");
  if (status && !needs_more) throw ApiError(400, "the request is not valid HTTP/1.1: " + status.message());
  return taken;
}

std::string_view HttpRequest::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

std::string to_lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

// Beast's own list of parameters ends at an unquoted boundary that has an equals sign, as Java's clients
// send.
std::optional<std::string> header_parameter(std::string_view value, std::string_view name) {
  take_until(value, ';');
  while (!value.empty()) {
    value.remove_prefix(std::min(value.find_first_not_of(" \t"), value.size()));
    const std::string key = to_lower_case(take_until(value, '='));
    const bool is_quoted = value.starts_with('"');
    if (is_quoted) value.remove_prefix(1);
    const std::string_view parameter = take_until(value, is_quoted ? '"' : ';');
    if (key == name) return std::string(parameter);
    if (is_quoted) take_until(value, ';');
  }
  return std::nullopt;
}

}  // namespace taper::text::server
