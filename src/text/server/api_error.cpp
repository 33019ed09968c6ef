#include "text/server/api_error.h"

#include <taper/text/generation.h>

#include "formats/containers/json_writer.h"

namespace taper::text::server {

std::string ApiError::json() const {
  const auto or_null = [](const std::string& text) { return text.empty() ? json_null() : json_string(text); };
  const char* type = status >= 500 ? "server_error" : "invalid_request_error";
  if (status == 429) type = "rate_limit_error";
  JsonObject error;
  error.add("message", what()).add("type", type).encoded("param", or_null(param));
  return JsonObject().add("error", error.encoded("code", or_null(code))).text();
}

ApiError caught_api_error(int status) {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const RequestError& error) {
    return {400, error.what(), error.is_context_full() ? "context_length_exceeded" : ""};
  } catch (const Error& error) {
    // A client that has gone reads no answer, so cancelled work is answered only when the server stops.
    if (error.kind() == Error::Kind::cancelled) return {503, "the server is stopping", "shutting_down"};
    if (error.kind() == Error::Kind::memory) return {503, error.what(), "out_of_memory"};
    return {status, error.what()};
  } catch (const std::bad_alloc&) {
    return {503, "out of memory", "out_of_memory"};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

std::string excerpt(std::string_view text) {
  constexpr size_t kLongest = 100;
  return format("'{}{}'", text.substr(0, kLongest), text.size() > kLongest ? "..." : "");
}

}  // namespace taper::text::server
