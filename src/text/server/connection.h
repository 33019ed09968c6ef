// One client's connection: reading its requests and writing the responses, each within a deadline.
#pragma once

#include <atomic>
#include <chrono>
#include <optional>

#include "base/function_ref.h"
#include "base/platform/sockets.h"
#include "text/server/api_error.h"
#include "text/server/http_parser.h"

namespace taper::text::server {

using Clock = std::chrono::steady_clock;

inline constexpr const char* kJsonType = "application/json";

// While it drains, the server finishes the requests that it has and takes no others. Then it cancels them.
enum class Phase : uint8_t { serving, draining, cancelling };

// Once the client has gone, reading and writing throw an Error of the kind `cancelled`.
class Connection {
 public:
  Connection(platform::Socket socket, double timeout_seconds, const std::atomic<Phase>& phase);

  // Waits for the first byte of another request. Returns false if the connection should end instead.
  bool wait_for_request();
  const HttpRequest& read_head();
  // Returns the body. `on_growth` is told of each further number of bytes, and may throw to refuse them.
  const std::string& read_body(int64_t max_bytes, FunctionRef<void(int64_t)> on_growth);
  const HttpRequest& request() { return parser_->request(); }

  void respond(int status, std::string_view content_type, std::string_view body,
               std::string_view more_headers = "");
  // The first call starts a response of server-sent events. `data` is one line.
  void send_event(std::string_view data);
  void finish_events();
  // Sends the error as the response, or as the last event of a response that has begun.
  void refuse(const ApiError& error);
  // Frees the request's memory.
  void forget_request() { parser_.reset(); }

  // Whether the work on this request is no longer wanted. It is cheap enough for a CancelGuard.
  bool should_stop();
  bool is_gone() const { return is_gone_; }

  // Closing a socket with unread bytes resets it, and a client that is still sending would then lose the
  // response. So this discards what comes, until the client closes or a short time has passed.
  void linger();

 private:
  void parse_until(FunctionRef<bool()> is_enough, FunctionRef<Clock::time_point()> deadline);
  // Waits briefly, and returns whether any bytes came.
  bool receive();
  void write(std::string_view bytes);
  std::string response_head(int status, std::string_view content_type, std::string_view more_headers);
  Clock::time_point transfer_deadline(Clock::time_point start, size_t bytes_done) const;
  [[noreturn]] void drop();

  platform::Socket socket_;
  Clock::duration timeout_;
  const std::atomic<Phase>& phase_;
  std::optional<HttpParser> parser_;
  std::string unparsed_;
  int64_t last_probe_ = 0;  // When should_stop() last asked the socket, in coarse milliseconds.
  bool is_gone_ = false;
  bool is_closing_ = false;  // The response says that the connection ends.
  bool has_response_ = false;
  bool is_sending_events_ = false;
};

}  // namespace taper::text::server
