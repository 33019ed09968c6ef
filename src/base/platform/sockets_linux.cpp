// TCP sockets on Linux.
#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "base/check.h"
#include "base/platform/sockets.h"

namespace taper::detail::platform {
namespace {

union SocketAddress {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;
};

// No name is looked up, so the server never asks the network.
std::optional<SocketAddress> parse_address(const std::string& host, int port) {
  SocketAddress address{};
  if (inet_pton(AF_INET, host == "localhost" ? "127.0.0.1" : host.c_str(), &address.v4.sin_addr) == 1) {
    address.v4.sin_family = AF_INET;
    address.v4.sin_port = htons(static_cast<uint16_t>(port));
  } else if (inet_pton(AF_INET6, host.c_str(), &address.v6.sin6_addr) == 1) {
    address.v6.sin6_family = AF_INET6;
    address.v6.sin6_port = htons(static_cast<uint16_t>(port));
  } else {
    return std::nullopt;
  }
  return address;
}

bool wait_for_socket(int socket, short events, int milliseconds) {
  pollfd watched{.fd = socket, .events = events, .revents = 0};
  return poll(&watched, 1, milliseconds) > 0;
}

bool should_try_again() { return errno == EAGAIN || errno == EINTR; }

void enable_socket_option(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

}  // namespace

bool is_loopback(const std::string& host) {
  const std::optional<SocketAddress> address = parse_address(host, 0);
  if (!address) return false;
  if (address->any.sa_family == AF_INET) return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

Socket Socket::listen(const std::string& host, int port) {
  const std::optional<SocketAddress> address = parse_address(host, port);
  check(address.has_value(), "the host must be localhost or an IP address, such as 127.0.0.1, not '{}'",
        host);
  const int handle = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  Socket listener(handle);
  if (handle >= 0) enable_socket_option(handle, SOL_SOCKET, SO_REUSEADDR);
  if (handle < 0 || bind(handle, &address->any, sizeof *address) != 0 || ::listen(handle, SOMAXCONN) != 0)
    fail("cannot listen on port {} of {}: {}", port, host, std::string(std::strerror(errno)));
  return listener;
}

Socket::Socket(Socket&& other) noexcept : handle_(std::exchange(other.handle_, -1)) {}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(handle_, other.handle_);
  return *this;
}

Socket::~Socket() {
  if (handle_ >= 0) close(handle_);
}

int Socket::port() const {
  SocketAddress address{};
  socklen_t size = sizeof address;
  getsockname(handle_, &address.any, &size);
  return ntohs(address.any.sa_family == AF_INET ? address.v4.sin_port : address.v6.sin6_port);
}

std::optional<Socket> Socket::accept(int milliseconds) const {
  if (!wait_for_socket(handle_, POLLIN, milliseconds)) return std::nullopt;
  const int client = accept4(handle_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (client < 0) {
    // Without room for a socket, the client stays in the backlog, and the caller's loop would spin.
    if (!should_try_again() && errno != ECONNABORTED) poll(nullptr, 0, milliseconds);
    return std::nullopt;
  }
  enable_socket_option(client, IPPROTO_TCP, TCP_NODELAY);  // A streamed token must not wait for the next.
  return Socket(client);
}

std::optional<size_t> Socket::receive(std::span<char> buffer, int milliseconds) const {
  if (!wait_for_socket(handle_, POLLIN, milliseconds)) return 0;
  const ssize_t count = recv(handle_, buffer.data(), buffer.size(), 0);
  if (count > 0) return count;
  if (count < 0 && should_try_again()) return 0;
  return std::nullopt;
}

std::optional<size_t> Socket::send(std::string_view bytes, int milliseconds) const {
  const ssize_t count = ::send(handle_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (count >= 0) return count;
  if (!should_try_again()) return std::nullopt;
  wait_for_socket(handle_, POLLOUT, milliseconds);
  return 0;
}

bool Socket::has_hung_up() const { return wait_for_socket(handle_, POLLRDHUP, 0); }

void Socket::finish_sending() const { shutdown(handle_, SHUT_WR); }

}  // namespace taper::detail::platform
