// The refusal of a request, with its HTTP status and the members of OpenAI's error object.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "base/check.h"

namespace taper::text::server {

using namespace detail;

struct ApiError : std::runtime_error {
  ApiError(int http_status, const std::string& message, std::string error_code = "",
           std::string parameter = "")
      : std::runtime_error(message),
        status(http_status),
        code(std::move(error_code)),
        param(std::move(parameter)) {}

  // The body of the response.
  std::string json() const;

  int status;
  std::string code;     // Such as "model_not_found", or empty.
  std::string param;    // The request's member that is at fault, or empty.
  std::string headers;  // Further lines for the head of the response.
};

// Call this inside a catch block. It says how to answer the current exception. The library's errors get
// `status`, unless their kind says more.
ApiError caught_api_error(int status);

// Runs `body`, whose errors are the fault of the request's member `param`.
template <class Body>
decltype(auto) blaming(std::string_view param, Body&& body) {
  try {
    return body();
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    ApiError refusal = caught_api_error(400);
    refusal.param = param;
    throw refusal;
  }
}

// A client's text as it may appear in a message: in quotes, and cut if it is long.
std::string excerpt(std::string_view text);

}  // namespace taper::text::server
