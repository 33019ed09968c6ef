// The HTTP server behind `taper serve`. Each connection has a thread, which reads a request, waits for the
// model and writes the response.
#pragma once

#include <list>

#include "text/server/metrics.h"
#include "text/server/routes.h"

namespace taper::text::server {

class Server {
 public:
  // Starts to listen. Clients wait until run() is called.
  Server(const std::vector<NamedModel>& models, const ServerOptions& options);
  ~Server();

  std::string url() const;

  // Serves until `stop_requests` returns 1. It then lets the requests in progress finish, until the timeout
  // has passed or `stop_requests` returns 2. `log` is given a line for each failure that is the server's own.
  void run(FunctionRef<int()> stop_requests, void (*log)(const std::string&));

 private:
  struct Route;
  struct Client {
    std::thread thread;
    std::atomic<bool> is_done = false;
  };

  void admit(platform::Socket socket);
  void join_finished_clients();
  void serve_connection(platform::Socket socket);
  void serve_request(Connection& connection);
  void answer_post(const Route& route, Connection& connection);
  void answer_get(std::string_view path, Connection& connection);
  std::string model_json(const ServedModel& served) const;
  static const Route* find_route(std::string_view path);

  Service service_;
  std::optional<platform::Socket> listener_;
  const int64_t start_time_ = unix_seconds();
  void (*log_)(const std::string&) = nullptr;
  Metrics metrics_;
  std::atomic<Phase> phase_ = Phase::serving;
  std::atomic<int64_t> connections_ = 0;
  std::atomic<int64_t> requests_ = 0;
  std::atomic<int64_t> body_bytes_ = 0;
  std::atomic<bool> has_served_ = false;  // Since the heap was last trimmed.
  std::list<Client> clients_;
};

}  // namespace taper::text::server
