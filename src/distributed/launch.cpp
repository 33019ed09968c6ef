#include "distributed/launch.h"

#include <charconv>
#include <ctime>
#include <numeric>
#include <random>
#include <thread>

#include "distributed/flight/words.h"
#include "distributed/plugins.h"
#include "distributed/stores.h"

namespace taper::detail::cluster {
namespace {

using flight::kMostRanks;
using flight::name_ranks;

struct Launcher {
  const char *rank, *size;
  bool is_mpi;
};
// One launcher may run under another, so the innermost come first.
constexpr Launcher kLaunchers[] = {{"RANK", "WORLD_SIZE", false},
                                   {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true},
                                   {"PMI_RANK", "PMI_SIZE", true},
                                   {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", false},
                                   {"SLURM_PROCID", "SLURM_NTASKS", false}};

// Whether the launcher's ranks are Slurm's own tasks, as with `srun --mpi=pmi2`, which also sets PMI_RANK.
// The ranks of an mpirun inherit Slurm's variables from its daemons, but it tells them how many share their
// node.
bool is_srun(const Launcher& launcher) {
  if (!variable("MPI_LOCALNRANKS").empty() || !variable("OMPI_COMM_WORLD_LOCAL_SIZE").empty()) return false;
  const std::string tasks =
      variable(variable("SLURM_STEP_NUM_TASKS").empty() ? "SLURM_NTASKS" : "SLURM_STEP_NUM_TASKS");
  return !tasks.empty() && variable(launcher.size) == tasks &&
         variable(launcher.rank) == variable("SLURM_PROCID");
}

// sbatch runs its script once, as task 0 of as many as were asked for, and starts no others.
bool is_batch_script() {
  return variable("ENVIRONMENT") == "BATCH" && variable("SLURM_STEP_ID").empty() &&
         variable("SLURM_STEP_NUM_TASKS").empty();
}

int parse_number(std::string_view text, std::string_view what) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  check(error == std::errc() && end == text.end() && number >= 0,
        "{} is '{}', but must be a whole number from 0", what, text);
  return number;
}

// It returns whether the launcher is an mpirun.
bool find_place(Launch& launch, const distributed::InitOptions& options, bool is_needed) {
  const Launcher* const found = std::ranges::find_if(kLaunchers, [&](const Launcher& launcher) {
    return (options.rank >= 0 || !variable(launcher.rank).empty()) &&
           (options.world_size >= 0 || !variable(launcher.size).empty());
  });
  if (found == std::end(kLaunchers)) {
    check(!is_needed,
          "this process does not know its rank. Start it with torchrun, mpirun or srun, set RANK and "
          "WORLD_SIZE, or pass `rank` and `world_size`");
    launch.size = 0;
    return false;
  }
  launch.rank = options.rank >= 0 ? options.rank : *number_variable(found->rank);
  launch.size = options.world_size >= 0 ? options.world_size : *number_variable(found->size);
  check(launch.rank < launch.size && launch.size <= kMostRanks,
        "the rank is {} and the world size {}, but the rank must be the lower, and the size at most {}",
        launch.rank, launch.size, kMostRanks);
  check(options.rank >= 0 || launch.size == 1 || std::string_view(found->rank) != "SLURM_PROCID" ||
            !is_batch_script(),
        "sbatch started this process alone, so the other ranks of {} would never come. Put srun before its "
        "command, or set RANK=0 and WORLD_SIZE=1",
        launch.size);
  return found->is_mpi && !is_srun(*found);
}

int checked_port(int port) {
  check(port > 0 && port < 65536, "the port is {}, but must be from 1 to 65535", port);
  return port;
}

// From "host:port" or "[address]:port".
Endpoint parse_endpoint(const std::string& text) {
  const size_t colon = text.rfind(':');
  check(colon != std::string::npos && colon > 0, "'{}' must be a host and a port, such as node1:29500", text);
  const size_t bracket = text[0] == '[' && text[colon - 1] == ']' ? 1 : 0;
  return {text.substr(bracket, colon - 2 * bracket),
          checked_port(parse_number(text.substr(colon + 1), "the port"))};
}

// The first of a list such as "rack[01-04,07]n[1-2],other".
std::string first_slurm_host(std::string_view list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

// By what the launcher tells each rank alike.
bool is_on_one_host(int size) {
  const auto is_all = [size](const char* name) { return variable(name) == std::to_string(size); };
  return size == 1 || is_all("LOCAL_WORLD_SIZE") || is_all("OMPI_COMM_WORLD_LOCAL_SIZE") ||
         is_all("MPI_LOCALNRANKS") ||
         (is_all("SLURM_STEP_NUM_TASKS") && variable("SLURM_STEP_NUM_NODES") == "1");
}

// mpirun names no host, so rank 0 tells the others through MPI.
Endpoint endpoint_through_mpi(Launch& launch, Milliseconds timeout, void (*at_exit)()) {
  Backend& mpi = about("MASTER_ADDR is not set, and MPI cannot stand in",
                       [&]() -> Backend& { return open_backend("mpi", at_exit); });
  check(mpi.place()->size == launch.size,
        "MASTER_ADDR is not set, and the launcher is not that of Taper's MPI library");
  Endpoint endpoint{host_name(), number_variable("MASTER_PORT").value_or(0)};
  if (is_on_one_host(launch.size)) endpoint.host = "127.0.0.1";
  if (launch.rank == 0) launch.server = serve_tcp_store(endpoint);
  std::string text = to_string(endpoint);
  text.resize(512);
  std::vector<int> all(launch.size);
  std::iota(all.begin(), all.end(), 0);
  mpi.connect({"", all, launch.rank, timeout, nullptr, ""})
      ->broadcast({reinterpret_cast<std::byte*>(text.data()), std::ssize(text), nullptr}, 0);
  return parse_endpoint(text.substr(0, text.find('\0')));
}

Endpoint endpoint_from_variables(bool is_under_mpi) {
  const std::string nodes =
      variable(variable("SLURM_STEP_NODELIST").empty() ? "SLURM_JOB_NODELIST" : "SLURM_STEP_NODELIST");
  const std::string host =
      variable("MASTER_ADDR").empty() ? first_slurm_host(nodes) : variable("MASTER_ADDR");
  check(!host.empty(),
        "MASTER_ADDR is not set. It names the host of rank 0, and MASTER_PORT a free port there");
  std::optional<int> port = number_variable("MASTER_PORT");
  // So that jobs which share a node seldom collide. An mpirun's ranks are in no step on its own node, and in
  // that of its daemons on the others.
  if (const std::string job = variable("SLURM_JOB_ID"); !port && !job.empty()) {
    const std::string step = is_under_mpi ? "" : variable("SLURM_STEP_ID");
    port = 20000 + static_cast<int>(std::hash<std::string>()(job + "." + step) % 10000);
  }
  return {host, checked_port(port.value_or(29500))};
}

Endpoint find_endpoint(Launch& launch, bool is_under_mpi, Milliseconds timeout, void (*at_exit)()) {
  if (variable("MASTER_ADDR").empty()) {
    if (launch.size == 1) return {"127.0.0.1", 0};
    if (is_under_mpi) return endpoint_through_mpi(launch, timeout, at_exit);
  }
  return endpoint_from_variables(is_under_mpi);
}

// A store may hold what an earlier job left. So each rank says hello with a word of its own, under which rank
// 0 tells it the job's name, and all else stands under that.
class Meeting {
 public:
  Meeting(Launch& launch, Milliseconds timeout, std::function<std::shared_ptr<PolledStore>()> open)
      : launch_(launch), timeout_(timeout), open_(std::move(open)) {}

  void hold() {
    const bool is_host = launch_.rank == 0;
    if (is_host) launch_.job = new_job_name();
    absent_.resize(launch_.size - 1);
    std::iota(absent_.begin(), absent_.end(), 1);
    if (!poll_until(Clock::now() + timeout_, [&] { return attempt(is_host); })) {
      fail("{} did not join the job of {} ranks within {} s{}", state_.empty() ? "rank 0" : state_,
           launch_.size, in_seconds(timeout_), trouble_.empty() || !state_.empty() ? "" : ": " + trouble_);
    }
    // So that the others can read it before the store closes.
    if (is_host && state_[0] == '!') std::this_thread::sleep_for(std::chrono::seconds(1));
    check(state_[0] != '!', "{}", state_.substr(1));
    // Many hosts have their own name on the loopback, where the others cannot reach them.
    launch_.address = is_loopback(store_->own_address) ? state_.substr(1) : store_->own_address;
    launch_.store = store_;
  }

 private:
  // The server may not be there yet, or may be that of a job which is ending.
  bool attempt(bool is_host) {
    try {
      if (!store_) {
        store_ = open_();
        store_->set(format("taper/hello/{}", launch_.rank),
                    format("{} {} {}", word_, launch_.size, store_->server_address));
      }
      is_host ? call_roll() : answer_roll();
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      store_ = nullptr;
      trouble_ = error.what();
    }
    return state_.starts_with('=') || state_.starts_with('!');
  }

  void call_roll() {
    std::string refusal;
    std::erase_if(absent_, [&](int rank) {
      const std::optional<std::string> hello = store_->find(format("taper/hello/{}", rank));
      if (!hello) return false;
      const size_t first = hello->find(' ');
      const size_t last = hello->rfind(' ');
      store_->set("taper/welcome/" + hello->substr(0, first), launch_.job);
      if (store_->find(format("{}/here/{}", launch_.job, rank)) != hello->substr(0, first)) return false;
      if (const std::string size = hello->substr(first + 1, last - first - 1);
          size != std::to_string(launch_.size))
        refusal = format("!the world size is {} on rank {}, but {} on rank 0", size, rank, launch_.size);
      if (!is_loopback(hello->substr(last + 1))) seen_as_ = hello->substr(last + 1);
      return true;
    });
    const std::string state = !refusal.empty()  ? refusal
                              : absent_.empty() ? "=" + (seen_as_.empty() ? store_->server_address : seen_as_)
                                                : name_ranks(absent_);
    if (state != state_) store_->set(launch_.job + "/state", state);
    state_ = state;
  }

  void answer_roll() {
    const std::optional<std::string> job = store_->find("taper/welcome/" + word_);
    if (!job) return;
    if (std::exchange(launch_.job, *job) != *job)
      store_->set(format("{}/here/{}", *job, launch_.rank), word_);
    state_ = store_->find(*job + "/state").value_or("");
  }

  Launch& launch_;
  Milliseconds timeout_;
  std::function<std::shared_ptr<PolledStore>()> open_;
  std::shared_ptr<PolledStore> store_;
  std::string word_ = new_job_name() + std::to_string(std::random_device()());
  std::vector<int> absent_;
  // The absent ranks, or "=" and rank 0's address once there are none, or "!" and why the job cannot start.
  std::string state_;
  std::string seen_as_, trouble_;
};

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::optional<int> number_variable(const char* name) {
  return variable(name).empty() ? std::nullopt : std::optional(parse_number(variable(name), name));
}

std::string new_job_name() {
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  std::array<char, 32> name{};
  const size_t length = std::strftime(name.data(), name.size(), "%Y%m%d-%H%M%S-", gmtime_r(&now, &utc));
  std::snprintf(&name[length], name.size() - length, "%06x", std::random_device()() & 0xFFFFFF);
  return name.data();
}

Launch launch(const distributed::InitOptions& options, void (*at_exit)()) {
  Launch result;
  const std::vector<std::string> built = distributed::available_backends();
  result.backend_name = !options.backend.empty() ? options.backend : built.empty() ? "gloo" : built[0];
  result.backend = &open_backend(result.backend_name, at_exit);
  const std::optional<Backend::RankInfo> place = result.backend->place();
  const bool is_under_mpi = find_place(result, options, !place);
  if (place) {
    check(result.size == 0 || (result.size == place->size && result.rank == place->rank),
          "this should be rank {} of {}, but MPI has it as rank {} of {}. Start the job with the mpirun of "
          "Taper's MPI "
          "library, or use the gloo back end",
          result.rank, result.size, place->rank, place->size);
    result.rank = place->rank;
    result.size = place->size;
    return result;
  }

  const std::string& method = options.init_method;
  if (method.starts_with("file://")) {
    std::shared_ptr<PolledStore> store = open_file_store(method.substr(7));
    Meeting(result, options.timeout, [&] { return store; }).hold();
    return result;
  }
  const bool is_given = method.starts_with("tcp://");
  check(is_given || method.empty() || method == "env://",
        "the init_method '{}' must be env://, tcp://HOST:PORT or file://PATH", method);
  Endpoint endpoint = is_given ? parse_endpoint(method.substr(6))
                               : find_endpoint(result, is_under_mpi, options.timeout, at_exit);
  const bool is_served =
      variable("TORCHELASTIC_USE_AGENT_STORE") == "True" && endpoint.port == number_variable("MASTER_PORT");
  // Under a host's name the store would listen on all interfaces, which no other host needs.
  if (!is_served && is_on_one_host(result.size)) endpoint.host = "127.0.0.1";
  if (result.rank == 0 && !is_served && !result.server) result.server = serve_tcp_store(endpoint);
  Meeting(result, options.timeout, [&] { return connect_tcp_store(endpoint, options.timeout); }).hold();
  return result;
}

}  // namespace taper::detail::cluster
