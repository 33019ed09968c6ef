#include "text/server/server.h"

#include <algorithm>
#include <array>

#include "base/cancel.h"
#include "base/platform/heap.h"
#include "base/platform/threads.h"
#include "formats/containers/json_writer.h"
#include "text/server/access.h"

namespace taper::text::server {
namespace {

constexpr std::string_view kModelPath = "/v1/models/";

// A request's share of something that all requests draw from. It is given back when the request ends.
class Share {
 public:
  explicit Share(std::atomic<int64_t>& total) : total_(total) {}
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() { total_ -= taken_; }

  // Returns whether the total is still within the limit.
  bool take(int64_t amount, int64_t limit) {
    taken_ += amount;
    return (total_ += amount) <= limit;
  }

 private:
  std::atomic<int64_t>& total_;
  int64_t taken_ = 0;
};

// Refuses a connection that gets no thread. It must not wait, since other clients are behind this one.
void turn_away(const platform::Socket& socket, const std::string& reason) {
  const std::string body = ApiError(503, reason, "too_many_connections").json();
  socket.send(format("HTTP/1.1 503 Service Unavailable\r\nContent-Type: {}\r\nContent-Length: {}\r\n"
                     "Retry-After: 1\r\nConnection: close\r\n\r\n{}",
                     kJsonType, body.size(), body),
              0);
  socket.finish_sending();
  std::array<char, 4096> unread;
  socket.receive(unread, 0);
}

}  // namespace

struct Server::Route {
  std::string_view path;
  // What answers a POST. The routes without one take a GET.
  void (*answer)(Service&, Connection&) = nullptr;
  bool takes_audio = false;
};

const Server::Route* Server::find_route(std::string_view path) {
  static constexpr Route kRoutes[] = {
    {"/v1/chat/completions", answer_chat},
    {"/v1/completions", answer_completions},
    {"/v1/embeddings", answer_embeddings},
    {"/v1/rerank", answer_rerank},
    {"/v2/rerank", answer_rerank},
    {"/v1/audio/transcriptions", answer_transcription, true},
    {"/v1/audio/translations", answer_translation, true},
    {"/v1/models"},
    {"/health"},
    {"/metrics"},
  };
  const Route* route =
      std::ranges::find(kRoutes, path.starts_with(kModelPath) ? "/v1/models" : path, &Route::path);
  return route == std::end(kRoutes) ? nullptr : route;
}

int64_t unix_seconds() { return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now()); }

std::string new_response_id(std::string_view prefix) {
  static std::atomic<int64_t> count = 0;
  return format("{}{}-{}", prefix, unix_seconds(), ++count);
}

Server::Server(const std::vector<NamedModel>& models, const ServerOptions& options)
    : service_{options, ServedModels(models)} {
  check(options.timeout_seconds > 0, "the timeout must be a positive number, not {}",
        options.timeout_seconds);
  check_access_options(options);
  listener_ = platform::Socket::listen(options.host, options.port);
}

Server::~Server() {
  phase_ = Phase::cancelling;
  for (Client& client : clients_) client.thread.join();
}

std::string Server::url() const {
  const std::string& host = service_.options.host;
  return format(host.find(':') == std::string::npos ? "http://{}:{}" : "http://[{}]:{}", host,
                listener_->port());
}

void Server::run(FunctionRef<int()> stop_requests, void (*log)(const std::string&)) {
  log_ = log;
  platform::limit_free_heap();
  Clock::time_point last_trim = Clock::now();
  while (stop_requests() == 0) {
    // Any thread may extend the cache of keys and values, so in time every arena of the heap would keep room
    // for it.
    if (Clock::now() - last_trim > std::chrono::seconds(1) && has_served_.exchange(false)) {
      platform::trim_heap();
      last_trim = Clock::now();
    }
    std::optional<platform::Socket> socket = listener_->accept(100);
    join_finished_clients();
    if (socket) admit(std::move(*socket));
  }
  listener_.reset();
  phase_ = Phase::draining;
  const auto deadline = Clock::now() + std::chrono::duration<double>(service_.options.timeout_seconds);
  while (connections_ > 0 && stop_requests() == 1 && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

void Server::join_finished_clients() {
  clients_.remove_if([](Client& client) {
    if (!client.is_done) return false;
    client.thread.join();
    return true;
  });
}

void Server::admit(platform::Socket socket) {
  if (connections_ >= service_.options.max_connections)
    return turn_away(socket, format("the server has its limit of {} connections", connections_.load()));
  Client& client = clients_.emplace_back();
  ++connections_;
  try {
    client.thread = std::thread([this, &client, socket = std::move(socket)]() mutable {
      serve_connection(std::move(socket));
      --connections_;
      client.is_done = true;
    });
  } catch (const std::exception& error) {
    --connections_;
    clients_.pop_back();
    log_(format("cannot start a thread for a client: {}", error.what()));
  }
}

void Server::serve_connection(platform::Socket socket) {
  platform::set_thread_name("taper-client");
  try {
    Connection connection(std::move(socket), service_.options.timeout_seconds, phase_);
    while (connection.wait_for_request()) {
      serve_request(connection);
      connection.forget_request();
      has_served_ = true;
    }
    connection.linger();
  } catch (const std::exception& error) {
    // Either the client left while it was being refused, or memory ran out. Only its connection ends.
    if (!dynamic_cast<const Error*>(&error)) log_(format("a connection failed: {}", error.what()));
  }
}

void Server::serve_request(Connection& connection) {
  const Clock::time_point start = Clock::now();
  const Route* route = nullptr;
  const auto count = [&](int status) {
    metrics_.count(route ? route->path : "other", status,
                   std::chrono::duration<double>(Clock::now() - start).count());
  };
  try {
    const HttpRequest& request = connection.read_head();
    route = find_route(request.path);
    // A load balancer's probe has no key, and learns nothing.
    if (request.path != "/health") check_access(request, service_.options);
    if (!route) {
      throw ApiError(404,
                     format("there is no route {}. The routes are /v1/chat/completions, /v1/completions, "
                            "/v1/embeddings, /v1/rerank, /v1/audio/transcriptions, /v1/audio/translations, "
                            "/v1/models, /health and /metrics",
                            excerpt(request.path)),
                     "unknown_url");
    }
    const std::string_view method = route->answer ? "POST" : "GET";
    if (request.method != method && (route->answer || request.method != "HEAD")) {
      ApiError error(405, format("{} takes only {}", route->path, method));
      error.headers = format("Allow: {}\r\n", method);
      throw error;
    }
    if (route->answer) {
      answer_post(*route, connection);
    } else {
      answer_get(request.path, connection);
    }
    count(200);
  } catch (const std::exception&) {
    if (connection.is_gone()) return count(kClientGone);
    const ApiError error = caught_api_error(500);
    count(error.status);
    if (error.status == 500) log_(format("{} failed: {}", route ? route->path : "a request", error.what()));
    connection.refuse(error);
  }
}

void Server::answer_post(const Route& route, Connection& connection) {
  constexpr int64_t kMaxBodiesBytes = int64_t{512} << 20;
  const ServerOptions& options = service_.options;
  // The place in the queue comes first, so that a refused request takes no memory.
  Share place(requests_);
  if (!place.take(1, options.max_queue)) {
    throw ApiError(429, format("the server has its limit of {} requests. Try again soon", options.max_queue),
                   "queue_full");
  }
  const int64_t max_bytes = route.takes_audio ? options.max_audio_bytes : options.max_json_bytes;
  Share memory(body_bytes_);
  connection.read_body(max_bytes, [&](int64_t bytes) {
    if (!memory.take(bytes, std::max({kMaxBodiesBytes, options.max_audio_bytes, options.max_json_bytes})))
      throw ApiError(429, "the server has no room for more requests' bodies. Try again soon", "queue_full");
  });
  const CancelGuard guard([&] { return connection.should_stop(); });
  route.answer(service_, connection);
}

std::string Server::model_json(const ServedModel& served) const {
  JsonObject entry;
  entry.add("id", served.id).add("object", "model").add("created", start_time_).add("owned_by", "taper");
  entry.add("root", served.model.name()).add("task", to_string(served.model.task()));
  return entry.add("max_model_len", served.model.max_length()).text();
}

void Server::answer_get(std::string_view path, Connection& connection) {
  const ServedModels& models = service_.models;
  if (path == "/health") return connection.respond(200, kJsonType, JsonObject().add("status", "ok").text());
  if (path == "/metrics") {
    return connection.respond(200, "text/plain; version=0.0.4; charset=utf-8",
                              metrics_.text({connections_, requests_, body_bytes_}, models));
  }
  if (path.starts_with(kModelPath))
    return connection.respond(200, kJsonType, model_json(models.named(path.substr(kModelPath.size()))));
  const std::string data =
      json_array(models.all(), [&](const ServedModel& served) { return model_json(served); });
  connection.respond(200, kJsonType, JsonObject().add("object", "list").encoded("data", data).text());
}

}  // namespace taper::text::server
