// Who may use the server.
#pragma once

#include "text/server/http_parser.h"
#include "text/server/options.h"

namespace taper::text::server {

// Throws an Error if the options would open the server to other machines without a key.
void check_access_options(const ServerOptions& options);

// Throws an ApiError unless the request has the server's key. A server without a key refuses what a web page
// could make a browser on this machine send.
void check_access(const HttpRequest& request, const ServerOptions& options);

}  // namespace taper::text::server
