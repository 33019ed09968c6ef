// A store on a TCP port. A request is a byte that names it, and then its strings, each after its length.
#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <map>

#include "base/cancel.h"
#include "base/platform/file_descriptor_posix.h"
#include "distributed/stores.h"
#include "distributed/threads.h"

namespace taper::detail::cluster {
namespace {

using platform::FileDescriptor;

enum Request : uint8_t { validate_request = 0, set_request = 1, get_request = 3, check_request = 5 };
constexpr uint32_t kMagic = 0x3C85F7CE;
constexpr uint64_t kLongestString = uint64_t{16} << 20;

template <class T>
std::string bytes_of(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}
std::string counted(const std::string& text) { return bytes_of<uint64_t>(text.size()) + text; }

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

// All ranks must use one family, so IPv6 serves only where there is no IPv4.
std::vector<Address> resolve(const Endpoint& endpoint) {
  addrinfo hints{};
  addrinfo* first = nullptr;
  hints.ai_socktype = SOCK_STREAM;
  const int status =
      getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &first);
  check(status == 0, "cannot find the host '{}': {}", endpoint.host, gai_strerror(status));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::array<std::vector<Address>, 2> found;
  for (const addrinfo* each = first; each; each = each->ai_next) {
    Address& address = found[each->ai_family == AF_INET ? 0 : 1].emplace_back();
    std::memcpy(&address.storage, each->ai_addr, address.size = each->ai_addrlen);
  }
  return found[found[0].empty() ? 1 : 0];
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
    int cause = 0;
    for (Address& address : resolve(server_)) {
      socket_ = open_socket(address.storage.ss_family);
      socklen_t size = sizeof cause;
      cause = connect(socket_.get(), address.pointer(), address.size) == 0 ? 0 : errno;
      if (cause == EINPROGRESS &&
          !is_ready(POLLOUT, std::min<Milliseconds>(timeout, std::chrono::seconds(5))))
        cause = ETIMEDOUT;
      if (cause == EINPROGRESS) getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &cause, &size);
      Address own;
      getsockname(socket_.get(), own.pointer(), &own.size);
      // A socket that is given the very port that it asks for connects to itself.
      if (cause == 0 && std::memcmp(&own.storage, &address.storage, own.size) == 0) cause = ECONNREFUSED;
      own_address = own.text();
      server_address = address.text();
      if (cause == 0) break;
    }
    check(cause == 0, "cannot connect to {}: {}", server_, std::strerror(cause));
    set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
    write_all(bytes_of(validate_request) + bytes_of(kMagic));
  }

  void set(const std::string& key, const std::string& value) override {
    write_all(bytes_of(set_request) + counted("/" + key) + counted(value));
  }

  std::optional<std::string> find(const std::string& key) override {
    write_all(bytes_of(check_request) + bytes_of<uint64_t>(1) + counted("/" + key));
    const char is_missing = read_all(1)[0];
    check(is_missing == 0 || is_missing == 1, "{} is not a store for ranks, but some other server", server_);
    if (is_missing == 1) return std::nullopt;
    write_all(bytes_of(get_request) + counted("/" + key));
    uint64_t size = 0;
    std::memcpy(&size, read_all(sizeof size).data(), sizeof size);
    check(size <= kLongestString, "{} is not a store for ranks, but some other server", server_);
    return read_all(size);
  }

 private:
  bool is_ready(short event, Milliseconds limit) const {
    pollfd wanted{socket_.get(), event, 0};
    return poll_until(Clock::now() + limit, [&] { return poll(&wanted, 1, 50) > 0; });
  }

  template <class Move>
  void move_all(size_t size, short event, Move move) {
    for (size_t done = 0; done < size;) {
      check(is_ready(event, timeout_), "the store at {} does not answer", server_);
      const ssize_t count = move(done);
      check(count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR)), "the store at {} has closed",
            server_);
      done += std::max<ssize_t>(count, 0);
    }
  }
  void write_all(const std::string& text) {
    move_all(text.size(), POLLOUT,
             [&](size_t at) { return ::send(socket_.get(), &text[at], text.size() - at, MSG_NOSIGNAL); });
  }
  std::string read_all(size_t size) {
    std::string text(size, '\0');
    move_all(size, POLLIN, [&](size_t at) { return ::recv(socket_.get(), &text[at], size - at, 0); });
    return text;
  }

  Endpoint server_;
  Milliseconds timeout_;
  FileDescriptor socket_;
};

class Server {
 public:
  explicit Server(Endpoint& endpoint) {
    // Other hosts may know a name by another address than this one does, so a name takes all interfaces. So
    // does an address that is not this host's own, but is forwarded to it.
    const bool is_exact = is_loopback(endpoint.host) || is_numeric(endpoint.host);
    Address address;
    bool is_bound = is_exact && bind_to(address = resolve(endpoint)[0]);
    if (!is_bound && !is_loopback(endpoint.host) && (!is_exact || errno == EADDRNOTAVAIL)) {
      is_bound = bind_to(address = resolve({"::", endpoint.port})[0]);
      if (!listener_.is_open())
        is_bound = bind_to(address = resolve({"0.0.0.0", endpoint.port})[0]);  // No IPv6 here.
    }
    const bool listens = stop_.is_open() && is_bound && listen(listener_.get(), SOMAXCONN) == 0;
    check(listens, "rank 0 cannot listen on port {}: {}. Set MASTER_PORT to a free one", endpoint.port,
          std::strerror(errno));
    getsockname(listener_.get(), address.pointer(), &address.size);
    endpoint.port = ntohs(reinterpret_cast<const sockaddr_in&>(address.storage).sin_port);
    thread_ = start_thread("taper-store", [this] { serve(); });
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

 private:
  struct Client {
    FileDescriptor socket;
    std::string asked = {}, answers = {};
    bool is_valid = false;
  };

  bool bind_to(Address& address) {
    listener_ = open_socket(address.storage.ss_family);
    if (!listener_.is_open()) return false;
    set_option(listener_, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address.storage.ss_family == AF_INET6) set_option(listener_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    return bind(listener_.get(), address.pointer(), address.size) == 0;
  }

  void serve() {
    for (std::vector<Client> clients;;) {
      std::vector<pollfd> wanted{{stop_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
      for (const Client& client : clients)
        wanted.push_back(
            {client.socket.get(), static_cast<short>(client.answers.empty() ? POLLIN : POLLOUT), 0});
      poll(wanted.data(), wanted.size(), -1);
      for (size_t i = 0; i < clients.size(); ++i) {
        if (wanted[i + 2].revents != 0 && !attend(clients[i])) clients[i].socket = FileDescriptor();
      }
      std::erase_if(clients, [](const Client& client) { return !client.socket.is_open(); });
      if (wanted[0].revents != 0) return;
      if (wanted[1].revents == 0) continue;
      FileDescriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (socket.is_open()) {
        clients.push_back({std::move(socket)});
      } else {
        std::this_thread::sleep_for(Milliseconds(10));
      }
    }
  }

  // False drops the client.
  bool attend(Client& client) {
    if (client.answers.empty()) {
      std::array<char, 4096> block;
      const ssize_t count = ::recv(client.socket.get(), block.data(), block.size(), 0);
      if (count <= 0) return count < 0 && errno == EAGAIN;
      client.asked.append(block.data(), count);
      try {
        while (answer(client)) {
        }
      } catch (const std::exception&) {
        return false;
      }
    }
    const ssize_t sent =
        ::send(client.socket.get(), client.answers.data(), client.answers.size(), MSG_NOSIGNAL);
    client.answers.erase(0, std::max<ssize_t>(sent, 0));
    return sent >= 0 || errno == EAGAIN;
  }

  // The first request, if it is whole.
  bool answer(Client& client) {
    std::string_view rest = client.asked;
    bool is_whole = true;
    const auto take = [&](uint64_t size) {
      check(size <= kLongestString, "too long");
      is_whole = is_whole && size <= rest.size();
      return is_whole ? std::string(std::exchange(rest, rest.substr(size)).substr(0, size))
                      : std::string(8, '\0');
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
    if (!is_whole) return false;
    check(keys == 1, "not a rank");
    if (request == validate_request) {
      check(client.is_valid = key == bytes_of(kMagic), "not a rank");
    } else if (request == set_request) {
      values_[key] = value;
    } else {
      check(request == get_request || request == check_request, "not a rank");
      client.answers += request == get_request ? counted(values_.at(key)) : bytes_of(!values_.contains(key));
    }
    client.asked.erase(0, client.asked.size() - rest.size());
    return true;
  }

  FileDescriptor listener_, stop_{eventfd(0, EFD_CLOEXEC)};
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

std::shared_ptr<void> serve_tcp_store(Endpoint& endpoint) { return std::make_shared<Server>(endpoint); }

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
