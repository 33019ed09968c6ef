// The settings and limits of the server. docs/serving.md states the defaults.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace taper::text::server {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  // What a client must send as its bearer token. Any host but the loopback needs one.
  std::optional<std::string> api_key;

  int64_t max_json_bytes = int64_t{8} << 20;
  int64_t max_audio_bytes = int64_t{64} << 20;
  int64_t max_audio_seconds = 3600;
  // The most texts or documents in one request.
  int64_t max_inputs = 2048;
  // The most requests that are being read, waiting or running.
  int64_t max_queue = 256;
  int64_t max_connections = 512;
  // How long the server waits for a client, and for running requests when it stops.
  double timeout_seconds = 30;
};

}  // namespace taper::text::server
