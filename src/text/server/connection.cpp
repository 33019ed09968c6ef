#include "text/server/connection.h"

#include <array>
#include <charconv>

#include "base/platform/threads.h"

namespace taper::text::server {
namespace {

// A wait for the socket ends this often, to look at deadlines and at the server's phase.
constexpr int kSocketWaitMilliseconds = 100;
// A transfer may take the timeout, and a second more for each time that it has moved this many bytes.
constexpr size_t kMinBytesPerSecond = 16 << 10;
constexpr size_t kReceiveBytes = 32 << 10;

const char* reason_phrase(int status) {
  constexpr std::pair<int, const char*> kPhrases[] = {
    {200, "OK"},
    {400, "Bad Request"},
    {401, "Unauthorized"},
    {403, "Forbidden"},
    {404, "Not Found"},
    {405, "Method Not Allowed"},
    {408, "Request Timeout"},
    {413, "Content Too Large"},
    {415, "Unsupported Media Type"},
    {429, "Too Many Requests"},
    {431, "Request Header Fields Too Large"},
    {503, "Service Unavailable"},
  };
  for (const auto& [code, phrase] : kPhrases) {
    if (code == status) return phrase;
  }
  return "Internal Server Error";
}

std::string as_chunk(std::string_view bytes) {
  std::array<char, 16> digits{};
  char* const end = std::to_chars(digits.data(), digits.data() + digits.size(), bytes.size(), 16).ptr;
  return std::string(digits.data(), end).append("\r\n").append(bytes).append("\r\n");
}

}  // namespace

Connection::Connection(platform::Socket socket, double timeout_seconds, const std::atomic<Phase>& phase)
    : socket_(std::move(socket)),
      timeout_(std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(timeout_seconds))),
      phase_(phase) {}

void Connection::drop() {
  is_gone_ = true;
  throw Error("the client has gone", Error::Kind::cancelled);
}

Clock::time_point Connection::transfer_deadline(Clock::time_point start, size_t bytes_done) const {
  return start + timeout_ + std::chrono::seconds(bytes_done / kMinBytesPerSecond);
}

bool Connection::receive() {
  std::array<char, kReceiveBytes> buffer;
  const std::optional<size_t> count = socket_.receive(buffer, kSocketWaitMilliseconds);
  if (!count) is_gone_ = true;
  unparsed_.append(buffer.data(), count.value_or(0));
  return count.value_or(0) > 0;
}

bool Connection::wait_for_request() {
  const Clock::time_point deadline = Clock::now() + timeout_;
  while (!is_gone_ && !is_closing_ && phase_ == Phase::serving && Clock::now() < deadline) {
    // Some clients send a line break after a body.
    unparsed_.erase(0, unparsed_.find_first_not_of("\r\n"));
    if (!unparsed_.empty()) {
      parser_.emplace();
      has_response_ = false;
      return true;
    }
    receive();
  }
  return false;
}

void Connection::parse_until(FunctionRef<bool()> is_enough, FunctionRef<Clock::time_point()> deadline) {
  Clock::time_point last_arrival = Clock::now();
  while (true) {
    unparsed_.erase(0, parser_->parse(unparsed_));
    if (is_enough()) return;
    do {
      if (is_gone_ || phase_ == Phase::cancelling) drop();
      if (Clock::now() > std::min(deadline(), last_arrival + timeout_))
        throw ApiError(408, "the request came too slowly", "request_timeout");
    } while (!receive());
    last_arrival = Clock::now();
  }
}

const HttpRequest& Connection::read_head() {
  const Clock::time_point deadline = Clock::now() + timeout_;
  parse_until([&] { return parser_->has_head(); }, [&] { return deadline; });
  const std::string transfer = to_lower_case(request().header("transfer-encoding"));
  if (!transfer.empty() && transfer != "chunked") {
    is_closing_ = true;  // Where the body ends is unknown.
    throw ApiError(400, format("the Transfer-Encoding {} is not supported", excerpt(transfer)));
  }
  return request();
}

const std::string& Connection::read_body(int64_t max_bytes, FunctionRef<void(int64_t)> on_growth) {
  const HttpRequest& head = request();
  const std::string encoding = to_lower_case(head.header("content-encoding"));
  if (!encoding.empty() && encoding != "identity") {
    throw ApiError(415, format("the Content-Encoding {} is not supported. Send the body uncompressed",
                               excerpt(encoding)));
  }
  size_t counted = 0;
  const auto is_whole = [&] {
    if (head.announced_bytes > static_cast<uint64_t>(max_bytes))
      throw ApiError(413, format("the body is longer than {} bytes", max_bytes), "request_too_large");
    on_growth(static_cast<int64_t>(head.body.size() - std::exchange(counted, head.body.size())));
    return parser_->is_done();
  };
  if (is_whole()) return head.body;
  if (head.is_http_11 && to_lower_case(head.header("expect")) == "100-continue")
    write("HTTP/1.1 100 Continue\r\n\r\n");
  const Clock::time_point start = Clock::now();
  parse_until(is_whole, [&] { return transfer_deadline(start, head.body.size()); });
  return head.body;
}

void Connection::write(std::string_view bytes) {
  const Clock::time_point start = Clock::now();
  Clock::time_point last_progress = start;
  for (size_t sent = 0; sent < bytes.size();) {
    const std::optional<size_t> count = socket_.send(bytes.substr(sent), kSocketWaitMilliseconds);
    if (!count) drop();
    sent += *count;
    const Clock::time_point now = Clock::now();
    if (*count > 0) {
      last_progress = now;
    } else if (phase_ == Phase::cancelling ||
               now > std::min(transfer_deadline(start, sent), last_progress + timeout_)) {
      drop();
    }
  }
}

std::string Connection::response_head(int status, std::string_view content_type,
                                      std::string_view more_headers) {
  has_response_ = true;
  // After a body that was not read, the start of the next request is unknown.
  if (!parser_->is_done() || !request().keep_alive || phase_ != Phase::serving) is_closing_ = true;
  std::string head = format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nX-Content-Type-Options: nosniff\r\n{}",
                            status, reason_phrase(status), content_type, more_headers);
  if (status == 401) head += "WWW-Authenticate: Bearer\r\n";
  if (status == 429 || status == 503) head += "Retry-After: 1\r\n";
  if (is_closing_) head += "Connection: close\r\n";
  return head + "\r\n";
}

void Connection::respond(int status, std::string_view content_type, std::string_view body,
                         std::string_view more_headers) {
  std::string response =
      response_head(status, content_type, format("Content-Length: {}\r\n{}", body.size(), more_headers));
  if (request().method != "HEAD") response += body;
  write(response);
}

void Connection::send_event(std::string_view data) {
  // An HTTP/1.0 client knows no chunks. Its response ends when the connection does.
  const bool is_chunked = request().is_http_11;
  std::string bytes;
  if (!std::exchange(is_sending_events_, true)) {
    bytes = response_head(200, "text/event-stream; charset=utf-8",
                          format("Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n{}",
                                 is_chunked ? "Transfer-Encoding: chunked\r\n" : ""));
  }
  const std::string event = std::string("data: ").append(data).append("\n\n");
  write(bytes + (is_chunked ? as_chunk(event) : event));
}

void Connection::finish_events() {
  is_sending_events_ = false;
  if (request().is_http_11) write(as_chunk(""));
}

void Connection::refuse(const ApiError& error) {
  if (!has_response_) return respond(error.status, kJsonType, error.json(), error.headers);
  is_closing_ = true;
  if (!is_sending_events_) return;
  send_event(error.json());
  finish_events();
}

bool Connection::should_stop() {
  const int64_t now = platform::coarse_milliseconds();
  if (std::exchange(last_probe_, now) != now && socket_.has_hung_up()) is_gone_ = true;
  return is_gone_ || phase_ == Phase::cancelling;
}

void Connection::linger() {
  if (!is_closing_) return;
  socket_.finish_sending();
  const Clock::time_point deadline =
      Clock::now() + std::min<Clock::duration>(timeout_, std::chrono::seconds(5));
  while (!is_gone_ && Clock::now() < deadline && phase_ != Phase::cancelling) {
    if (!receive() && phase_ != Phase::serving) return;
    unparsed_.clear();
  }
}

}  // namespace taper::text::server
