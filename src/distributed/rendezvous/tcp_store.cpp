// A store on a TCP port: its client and its server. A request is one byte that names it, followed by its
// strings, each after its 64-bit length.
#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <map>

#include "base/cancel.h"
#include "base/platform/file_descriptor_posix.h"
#include "distributed/rendezvous/stores.h"
#include "distributed/threads.h"

namespace taper::detail::cluster {
namespace {

using platform::FileDescriptor;

// The request codes and the magic number are those of PyTorch's TCPStore.
enum Request : uint8_t { validate_request = 0, set_request = 1, get_request = 3, check_request = 5 };
constexpr uint32_t kMagic = 0x3C85F7CE;
constexpr uint64_t kMaxStringBytes = uint64_t{16} << 20;

template <class T>
std::string raw_bytes(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}
std::string length_prefixed(const std::string& text) { return raw_bytes<uint64_t>(text.size()) + text; }

struct Address {
  sockaddr* pointer() { return reinterpret_cast<sockaddr*>(&storage); }
  std::string text() {
    std::array<char, NI_MAXHOST> host{};
    getnameinfo(pointer(), size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
    return host.data();
  }

  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
};

// All ranks must use the same address family, so IPv6 addresses are returned only if there is no IPv4
// address.
std::vector<Address> resolve(const Endpoint& endpoint) {
  addrinfo hints{};
  addrinfo* first = nullptr;
  hints.ai_socktype = SOCK_STREAM;
  const int status =
      getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &first);
  check(status == 0, "cannot find the host '{}': {}", endpoint.host, gai_strerror(status));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Address> ipv4;
  std::vector<Address> ipv6;
  for (const addrinfo* each = first; each; each = each->ai_next) {
    Address& address = (each->ai_family == AF_INET ? ipv4 : ipv6).emplace_back();
    address.size = each->ai_addrlen;
    std::memcpy(&address.storage, each->ai_addr, address.size);
  }
  return ipv4.empty() ? ipv6 : ipv4;
}

bool is_numeric(const std::string& host) {
  in6_addr ignored{};
  return inet_pton(AF_INET, host.c_str(), &ignored) == 1 || inet_pton(AF_INET6, host.c_str(), &ignored) == 1;
}

FileDescriptor open_socket(int family) {
  return FileDescriptor(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

void set_option(const FileDescriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

class TcpStore : public PolledStore {
 public:
  TcpStore(Endpoint server, Milliseconds timeout) : server_(std::move(server)), timeout_(timeout) {
    int error_code = 0;
    for (Address& address : resolve(server_)) {
      socket_ = open_socket(address.storage.ss_family);
      socklen_t size = sizeof error_code;
      error_code = connect(socket_.get(), address.pointer(), address.size) == 0 ? 0 : errno;
      if (error_code == EINPROGRESS &&
          !is_ready(POLLOUT, std::min<Milliseconds>(timeout, std::chrono::seconds(5))))
        error_code = ETIMEDOUT;
      if (error_code == EINPROGRESS) getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error_code, &size);
      Address own;
      getsockname(socket_.get(), own.pointer(), &own.size);
      // If nothing listens and the kernel picks the server's port as the local port, the socket connects to
      // itself.
      if (error_code == 0 && std::memcmp(&own.storage, &address.storage, own.size) == 0)
        error_code = ECONNREFUSED;
      own_address = own.text();
      server_address = address.text();
      if (error_code == 0) break;
    }
    check(error_code == 0, "cannot connect to {}: {}", server_, std::strerror(error_code));
    set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
    write_all(raw_bytes(validate_request) + raw_bytes(kMagic));
  }

  void set(const std::string& key, const std::string& value) override {
    write_all(raw_bytes(set_request) + length_prefixed("/" + key) + length_prefixed(value));
  }

  std::optional<std::string> find(const std::string& key) override {
    write_all(raw_bytes(check_request) + raw_bytes<uint64_t>(1) + length_prefixed("/" + key));
    const char is_missing = read_all(1)[0];
    check(is_missing == 0 || is_missing == 1, "{} is not a store for ranks, but some other server", server_);
    if (is_missing == 1) return std::nullopt;
    write_all(raw_bytes(get_request) + length_prefixed("/" + key));
    uint64_t size = 0;
    std::memcpy(&size, read_all(sizeof size).data(), sizeof size);
    check(size <= kMaxStringBytes, "{} is not a store for ranks, but some other server", server_);
    return read_all(size);
  }

 private:
  bool is_ready(short event, Milliseconds limit) const {
    pollfd polled{socket_.get(), event, 0};
    return poll_until(Clock::now() + limit, [&] { return poll(&polled, 1, 50) > 0; });
  }

  // Calls transfer(offset) whenever the socket is ready for `event`, until `size` bytes have moved.
  template <class Function>
  void transfer_all(size_t size, short event, Function transfer) {
    for (size_t done = 0; done < size;) {
      check(is_ready(event, timeout_), "the store at {} does not answer", server_);
      const ssize_t count = transfer(done);
      check(count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR)), "the store at {} has closed",
            server_);
      done += std::max<ssize_t>(count, 0);
    }
  }
  void write_all(const std::string& text) {
    transfer_all(text.size(), POLLOUT,
                 [&](size_t at) { return ::send(socket_.get(), &text[at], text.size() - at, MSG_NOSIGNAL); });
  }
  std::string read_all(size_t size) {
    std::string text(size, '\0');
    transfer_all(size, POLLIN, [&](size_t at) { return ::recv(socket_.get(), &text[at], size - at, 0); });
    return text;
  }

  Endpoint server_;
  Milliseconds timeout_;
  FileDescriptor socket_;
};

// Serves all clients from one thread, with non-blocking sockets.
class TcpStoreServer {
 public:
  explicit TcpStoreServer(Endpoint& endpoint) {
    // Other hosts may resolve a name to another address than this host does, so for a name the server listens
    // on all interfaces. It does the same for an address that is not this host's own, but is forwarded to it.
    const bool is_exact = is_loopback(endpoint.host) || is_numeric(endpoint.host);
    Address address;
    const auto try_bind = [&](const std::string& host) {
      address = resolve({host, endpoint.port})[0];
      return bind_to(address);
    };
    bool is_bound = is_exact && try_bind(endpoint.host);
    if (!is_bound && !is_loopback(endpoint.host) && (!is_exact || errno == EADDRNOTAVAIL)) {
      is_bound = try_bind("::");
      if (!listener_.is_open()) is_bound = try_bind("0.0.0.0");  // This host has no IPv6.
    }
    const bool listens = stop_.is_open() && is_bound && listen(listener_.get(), SOMAXCONN) == 0;
    check(listens, "rank 0 cannot listen on port {}: {}. Set MASTER_PORT to a free one", endpoint.port,
          std::strerror(errno));
    getsockname(listener_.get(), address.pointer(), &address.size);
    endpoint.port = ntohs(reinterpret_cast<const sockaddr_in&>(address.storage).sin_port);
    thread_ = start_thread("taper-store", [this] { serve(); });
  }
  TcpStoreServer(const TcpStoreServer&) = delete;
  TcpStoreServer& operator=(const TcpStoreServer&) = delete;
  ~TcpStoreServer() {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

 private:
  struct Client {
    FileDescriptor socket;
    std::string input = {};   // Received, and not parsed yet.
    std::string output = {};  // Not sent yet.
    bool is_valid = false;    // The client has sent the magic number.
  };

  bool bind_to(Address& address) {
    listener_ = open_socket(address.storage.ss_family);
    if (!listener_.is_open()) return false;
    set_option(listener_, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address.storage.ss_family == AF_INET6) set_option(listener_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    return bind(listener_.get(), address.pointer(), address.size) == 0;
  }

  void serve() {
    std::vector<Client> clients;
    while (true) {
      std::vector<pollfd> polled{{stop_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
      for (const Client& client : clients)
        polled.push_back(
            {client.socket.get(), static_cast<short>(client.output.empty() ? POLLIN : POLLOUT), 0});
      poll(polled.data(), polled.size(), -1);
      for (size_t i = 0; i < clients.size(); ++i) {
        if (polled[i + 2].revents != 0 && !serve_client(clients[i])) clients[i].socket = FileDescriptor();
      }
      std::erase_if(clients, [](const Client& client) { return !client.socket.is_open(); });
      if (polled[0].revents != 0) return;
      if (polled[1].revents == 0) continue;
      FileDescriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (socket.is_open()) {
        clients.push_back({std::move(socket)});
      } else {
        std::this_thread::sleep_for(Milliseconds(10));  // Do not spin while descriptors are short.
      }
    }
  }

  // Reads requests from a client that is ready, and sends it replies. Returns false if the client must be
  // dropped.
  bool serve_client(Client& client) {
    if (client.output.empty()) {
      std::array<char, 4096> block;
      const ssize_t count = ::recv(client.socket.get(), block.data(), block.size(), 0);
      if (count <= 0) return count < 0 && errno == EAGAIN;
      client.input.append(block.data(), count);
      try {
        while (handle_request(client)) {
        }
      } catch (const std::exception&) {
        return false;
      }
    }
    const ssize_t sent =
        ::send(client.socket.get(), client.output.data(), client.output.size(), MSG_NOSIGNAL);
    client.output.erase(0, std::max<ssize_t>(sent, 0));
    return sent >= 0 || errno == EAGAIN;
  }

  // Handles the client's first request. Returns false if the request is incomplete, and throws if it is
  // invalid.
  bool handle_request(Client& client) {
    std::string_view rest = client.input;
    bool is_complete = true;
    // Takes the next bytes of the request. Once they run out, it returns zeros, so that parsing can finish.
    const auto take = [&](uint64_t size) {
      check(size <= kMaxStringBytes, "too long");
      is_complete = is_complete && size <= rest.size();
      if (!is_complete) return std::string(8, '\0');
      std::string taken(rest.substr(0, size));
      rest.remove_prefix(size);
      return taken;
    };
    const auto number = [&] {
      uint64_t value = 0;
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
      return value;
    };
    const char request = take(1)[0];
    check(client.is_valid || request == validate_request, "not a rank");
    const uint64_t keys = request == check_request ? number() : 1;
    const std::string key = take(request == validate_request ? sizeof kMagic : number());
    const std::string value = request == set_request ? take(number()) : "";
    if (!is_complete) return false;
    check(keys == 1, "not a rank");
    if (request == validate_request) {
      client.is_valid = key == raw_bytes(kMagic);
      check(client.is_valid, "not a rank");
    } else if (request == set_request) {
      values_[key] = value;
    } else {
      check(request == get_request || request == check_request, "not a rank");
      client.output +=
          request == get_request ? length_prefixed(values_.at(key)) : raw_bytes(!values_.contains(key));
    }
    client.input.erase(0, client.input.size() - rest.size());
    return true;
  }

  FileDescriptor listener_;
  FileDescriptor stop_{eventfd(0, EFD_CLOEXEC)};  // The destructor writes to it to end the thread.
  std::map<std::string, std::string> values_;
  std::thread thread_;
};

}  // namespace

std::string to_string(const Endpoint& endpoint) {
  return format(endpoint.host.find(':') == std::string::npos ? "{}:{}" : "[{}]:{}", endpoint.host,
                endpoint.port);
}

std::shared_ptr<PolledStore> connect_tcp_store(const Endpoint& server, Milliseconds timeout) {
  return std::make_shared<TcpStore>(server, timeout);
}

std::shared_ptr<void> serve_tcp_store(Endpoint& endpoint) {
  return std::make_shared<TcpStoreServer>(endpoint);
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string host_address() {
  try {
    return resolve({host_name()})[0].text();
  } catch (const Error&) {
    return "127.0.0.1";
  }
}

bool is_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

}  // namespace taper::detail::cluster
