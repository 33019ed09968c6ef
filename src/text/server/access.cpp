#include "text/server/access.h"

#include <algorithm>

#include "base/platform/sockets.h"
#include "base/text.h"
#include "text/server/api_error.h"

namespace taper::text::server {
namespace {

// The time depends only on the length of `given`. `key` is not empty.
bool is_same_key(std::string_view given, std::string_view key) {
  volatile size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size(); ++i)
    difference = difference | static_cast<uint8_t>(given[i] ^ key[i % key.size()]);
  return difference == 0;
}

std::string_view bearer_token(std::string_view authorization) {
  return to_lower_case(take_until(authorization, ' ')) == "bearer" ? authorization : "";
}

bool names_the_loopback(std::string_view host) {
  const bool is_ipv6 = host.starts_with('[');
  if (is_ipv6) host.remove_prefix(1);
  return platform::is_loopback(to_lower_case(take_until(host, is_ipv6 ? ']' : ':')));
}

}  // namespace

void check_access_options(const ServerOptions& options) {
  if (!options.api_key) {
    check(platform::is_loopback(options.host),
          "'{}' is not an address of the loopback, so the server needs a key. Set TAPER_API_KEY, or give "
          "--api-key-file",
          options.host);
    return;
  }
  const auto is_visible = [](char c) { return c > ' ' && c <= '~'; };
  check(!options.api_key->empty() && std::ranges::all_of(*options.api_key, is_visible),
        "the key must be one word of visible ASCII characters, and not empty");
}

void check_access(const HttpRequest& request, const ServerOptions& options) {
  if (options.api_key) {
    if (is_same_key(bearer_token(request.header("authorization")), *options.api_key)) return;
    throw ApiError(401, "the key is missing or wrong. Send it as 'Authorization: Bearer KEY'",
                   "invalid_api_key");
  }
  // A page can point its own name at the loopback, but the browser then sends that name as the Host.
  const std::string_view host = request.header("host");
  if (!host.empty() && !names_the_loopback(host)) {
    throw ApiError(
        403, format("without a key, the server answers only as localhost, and not as {}", excerpt(host)),
        "forbidden_host");
  }
  if (request.headers.contains("origin"))
    throw ApiError(403, "without a key, the server does not answer web pages", "forbidden_origin");
}

}  // namespace taper::text::server
