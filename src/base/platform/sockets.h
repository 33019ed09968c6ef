// TCP sockets for a server. Every wait has a limit. Only the command has this part, and the library does not.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace taper::detail::platform {

// Whether `host` is "localhost", or an IPv4 or IPv6 address that only this machine can reach.
bool is_loopback(const std::string& host);

class Socket {
 public:
  // `host` is "localhost", or an IPv4 or IPv6 address. Port 0 takes a free port. Throws on failure.
  static Socket listen(const std::string& host, int port);

  Socket(Socket&& other) noexcept;
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  int port() const;
  // Returns nothing if no client has come in that time, or if the process has no room for another socket.
  std::optional<Socket> accept(int milliseconds) const;

  // These return the number of bytes moved, which is 0 if none could be in that time. They return nothing if
  // the connection has ended.
  std::optional<size_t> receive(std::span<char> buffer, int milliseconds) const;
  std::optional<size_t> send(std::string_view bytes, int milliseconds) const;

  // Whether the peer has closed its side. It does not wait.
  bool has_hung_up() const;
  // Tells the peer that no more bytes will come.
  void finish_sending() const;

 private:
  explicit Socket(intptr_t handle) : handle_(handle) {}

  intptr_t handle_;
};

}  // namespace taper::detail::platform
