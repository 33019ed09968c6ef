#include "distributed/rendezvous/launch.h"

#include <ctime>
#include <numeric>
#include <random>
#include <thread>

#include "base/text.h"
#include "distributed/flight/common.h"
#include "distributed/plugins.h"
#include "distributed/rendezvous/stores.h"

namespace taper::detail::cluster {
namespace {

using flight::format_ranks;
using flight::kMaxRanks;

// The environment variables in which a launcher gives the rank and the world size.
struct Launcher {
  const char* rank;
  const char* size;
  bool is_mpi;
};
// One launcher may run under another, so the innermost come first.
constexpr Launcher kLaunchers[] = {{"RANK", "WORLD_SIZE", false},
                                   {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true},
                                   {"PMI_RANK", "PMI_SIZE", true},
                                   {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", false},
                                   {"SLURM_PROCID", "SLURM_NTASKS", false}};

// Whether the launcher's ranks are Slurm's own tasks, as with `srun --mpi=pmi2`, which also sets PMI_RANK.
// The ranks of an mpirun inherit Slurm's variables from its daemons, but only mpirun sets the number of ranks
// on the node.
bool is_srun(const Launcher& launcher) {
  if (!env_string("MPI_LOCALNRANKS").empty() || !env_string("OMPI_COMM_WORLD_LOCAL_SIZE").empty())
    return false;
  const std::string tasks =
      env_string(env_string("SLURM_STEP_NUM_TASKS").empty() ? "SLURM_NTASKS" : "SLURM_STEP_NUM_TASKS");
  return !tasks.empty() && env_string(launcher.size) == tasks &&
         env_string(launcher.rank) == env_string("SLURM_PROCID");
}

// Whether sbatch started this process. It runs its script once, as task 0, and does not start the other
// tasks.
bool is_batch_script() {
  return env_string("ENVIRONMENT") == "BATCH" && env_string("SLURM_STEP_ID").empty() &&
         env_string("SLURM_STEP_NUM_TASKS").empty();
}

int parse_number(std::string_view text, std::string_view what) {
  const int number = parse_decimal<int>(text).value_or(-1);
  check(number >= 0, "{} is '{}', but must be a whole number of 0 or more", what, text);
  return number;
}

// Sets the launch's rank and size from the options or the environment. If neither has them and they are not
// needed, the size becomes 0. Returns whether the launcher is an mpirun.
bool find_rank_and_size(Launch& launch, const distributed::InitOptions& options, bool is_needed) {
  const Launcher* const found = std::ranges::find_if(kLaunchers, [&](const Launcher& launcher) {
    return (options.rank >= 0 || !env_string(launcher.rank).empty()) &&
           (options.world_size >= 0 || !env_string(launcher.size).empty());
  });
  if (found == std::end(kLaunchers)) {
    check(!is_needed,
          "this process does not know its rank. Start it with torchrun, mpirun or srun, set RANK and "
          "WORLD_SIZE, or pass `rank` and `world_size`");
    launch.size = 0;
    return false;
  }
  launch.rank = options.rank >= 0 ? options.rank : *env_number(found->rank);
  launch.size = options.world_size >= 0 ? options.world_size : *env_number(found->size);
  check(launch.rank < launch.size && launch.size <= kMaxRanks,
        "the rank is {} and the world size {}, but the rank must be less than the size, "
        "and the size at most {}",
        launch.rank, launch.size, kMaxRanks);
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

// Parses "host:port" or "[address]:port".
Endpoint parse_endpoint(const std::string& text) {
  const size_t colon = text.rfind(':');
  check(colon != std::string::npos && colon > 0, "'{}' must be a host and a port, such as node1:29500", text);
  const size_t bracket = text[0] == '[' && text[colon - 1] == ']' ? 1 : 0;
  return {text.substr(bracket, colon - 2 * bracket),
          checked_port(parse_number(text.substr(colon + 1), "the port"))};
}

// Returns the first host of a Slurm node list, such as "rack01n1" for "rack[01-04,07]n[1-2],other".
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

// Whether all ranks run on this host. Every rank reaches the same answer, from the launcher's variables.
bool is_on_one_host(int size) {
  const auto is_all = [size](const char* name) { return env_string(name) == std::to_string(size); };
  return size == 1 || is_all("LOCAL_WORLD_SIZE") || is_all("OMPI_COMM_WORLD_LOCAL_SIZE") ||
         is_all("MPI_LOCALNRANKS") ||
         (is_all("SLURM_STEP_NUM_TASKS") && env_string("SLURM_STEP_NUM_NODES") == "1");
}

// mpirun does not name rank 0's host, so rank 0 starts the store and broadcasts its endpoint through MPI.
Endpoint endpoint_through_mpi(Launch& launch, Milliseconds timeout, void (*at_exit)()) {
  Transport& mpi = with_error_context("MASTER_ADDR is not set, and MPI cannot be used to find rank 0",
                                      [&]() -> Transport& { return open_transport("mpi", at_exit); });
  check(mpi.launcher_rank()->size == launch.size,
        "MASTER_ADDR is not set, and the launcher is not that of Taper's MPI library");
  Endpoint endpoint{host_name(), env_number("MASTER_PORT").value_or(0)};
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
      env_string(env_string("SLURM_STEP_NODELIST").empty() ? "SLURM_JOB_NODELIST" : "SLURM_STEP_NODELIST");
  const std::string host =
      env_string("MASTER_ADDR").empty() ? first_slurm_host(nodes) : env_string("MASTER_ADDR");
  check(!host.empty(),
        "MASTER_ADDR is not set. It names the host of rank 0, and MASTER_PORT a free port there");
  std::optional<int> port = env_number("MASTER_PORT");
  // Under Slurm the default port is a hash of the job and the step, so that jobs that share a node seldom
  // collide. Under mpirun the step is left out, because its ranks see different steps on different nodes.
  if (const std::string job = env_string("SLURM_JOB_ID"); !port && !job.empty()) {
    const std::string step = is_under_mpi ? "" : env_string("SLURM_STEP_ID");
    port = 20000 + static_cast<int>(std::hash<std::string>()(job + "." + step) % 10000);
  }
  return {host, checked_port(port.value_or(29500))};
}

Endpoint find_endpoint(Launch& launch, bool is_under_mpi, Milliseconds timeout, void (*at_exit)()) {
  if (env_string("MASTER_ADDR").empty()) {
    if (launch.size == 1) return {"127.0.0.1", 0};
    if (is_under_mpi) return endpoint_through_mpi(launch, timeout, at_exit);
  }
  return endpoint_from_variables(is_under_mpi);
}

// Brings the ranks together at a store. The store may hold keys from an earlier job, so none is trusted until
// it is tied to this job:
//
// 1. Each rank sets "taper/hello/RANK" to a random token, its world size and the store's address.
// 2. Rank 0 sets "taper/welcome/TOKEN" to the job's new name.
// 3. The rank sets "JOB/here/RANK" to its token, which proves that its hello is not stale.
// 4. Rank 0 sets "JOB/state" to the ranks that are still absent, and at last to the outcome.
class Rendezvous {
 public:
  Rendezvous(Launch& launch, Milliseconds timeout, std::function<std::shared_ptr<PolledStore>()> open)
      : launch_(launch), timeout_(timeout), open_(std::move(open)) {}

  // Waits for all ranks, and sets the launch's job, store and address.
  void run() {
    const bool is_rank_zero = launch_.rank == 0;
    if (is_rank_zero) launch_.job = new_job_name();
    absent_.resize(launch_.size - 1);
    std::iota(absent_.begin(), absent_.end(), 1);
    if (!poll_until(Clock::now() + timeout_, [&] { return attempt(is_rank_zero); })) {
      fail("{} did not join the job of {} ranks within {} s{}", state_.empty() ? "rank 0" : state_,
           launch_.size, in_seconds(timeout_),
           last_error_.empty() || !state_.empty() ? "" : ": " + last_error_);
    }
    // Give the other ranks time to read a refusal before the store closes.
    if (is_rank_zero && state_[0] == '!') std::this_thread::sleep_for(std::chrono::seconds(1));
    check(state_[0] != '!', "{}", state_.substr(1));
    // Many hosts resolve their own name to the loopback, where other hosts cannot reach them. Then use the
    // address at which the other ranks reached the store.
    launch_.address = is_loopback(store_->own_address) ? state_.substr(1) : store_->own_address;
    launch_.store = store_;
  }

 private:
  // Makes one round of progress, and returns whether the outcome is known. It reconnects after an error,
  // because the server may not have started yet, or may belong to a job that is ending.
  bool attempt(bool is_rank_zero) {
    try {
      if (!store_) {
        store_ = open_();
        store_->set(format("taper/hello/{}", launch_.rank),
                    format("{} {} {}", token_, launch_.size, store_->server_address));
      }
      if (is_rank_zero) {
        admit_ranks();
      } else {
        request_admission();
      }
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      store_ = nullptr;
      last_error_ = error.what();
    }
    return state_.starts_with('=') || state_.starts_with('!');
  }

  // Rank 0's side: steps 2 and 4.
  void admit_ranks() {
    std::string refusal;
    std::erase_if(absent_, [&](int rank) {
      const std::optional<std::string> hello = store_->find(format("taper/hello/{}", rank));
      if (!hello) return false;
      const size_t first = hello->find(' ');
      const size_t last = hello->rfind(' ');
      const std::string token = hello->substr(0, first);
      const std::string size = hello->substr(first + 1, last - first - 1);
      const std::string address = hello->substr(last + 1);
      store_->set("taper/welcome/" + token, launch_.job);
      if (store_->find(format("{}/here/{}", launch_.job, rank)) != token) return false;
      if (size != std::to_string(launch_.size))
        refusal = format("!the world size is {} on rank {}, but {} on rank 0", size, rank, launch_.size);
      if (!is_loopback(address)) public_address_ = address;
      return true;
    });
    std::string state;
    if (!refusal.empty()) {
      state = refusal;
    } else if (absent_.empty()) {
      state = "=" + (public_address_.empty() ? store_->server_address : public_address_);
    } else {
      state = format_ranks(absent_);
    }
    if (state != state_) store_->set(launch_.job + "/state", state);
    state_ = state;
  }

  // The other ranks' side: step 3, and reading the state.
  void request_admission() {
    const std::optional<std::string> job = store_->find("taper/welcome/" + token_);
    if (!job) return;
    if (std::exchange(launch_.job, *job) != *job)
      store_->set(format("{}/here/{}", *job, launch_.rank), token_);
    state_ = store_->find(*job + "/state").value_or("");
  }

  Launch& launch_;
  Milliseconds timeout_;
  std::function<std::shared_ptr<PolledStore>()> open_;
  std::shared_ptr<PolledStore> store_;
  std::string token_ = new_job_name() + std::to_string(std::random_device()());
  std::vector<int> absent_;
  // The absent ranks; or "=" and rank 0's address, once all have joined; or "!" and why the job cannot start.
  std::string state_;
  std::string public_address_;  // An address, other than the loopback, at which a rank reached the store.
  std::string last_error_;      // The latest error from the store.
};

}  // namespace

std::string env_string(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::optional<int> env_number(const char* name) {
  return env_string(name).empty() ? std::nullopt : std::optional(parse_number(env_string(name), name));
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
  result.backend_name = options.backend;
  if (result.backend_name.empty()) result.backend_name = built.empty() ? "gloo" : built[0];
  result.transport = &open_transport(result.backend_name, at_exit);
  const std::optional<Transport::RankInfo> from_transport = result.transport->launcher_rank();
  const bool is_under_mpi = find_rank_and_size(result, options, !from_transport);
  if (from_transport) {
    check(result.size == 0 || (result.size == from_transport->size && result.rank == from_transport->rank),
          "this should be rank {} of {}, but MPI has it as rank {} of {}. Start the job with the mpirun of "
          "Taper's MPI library, or use the gloo back end",
          result.rank, result.size, from_transport->rank, from_transport->size);
    result.rank = from_transport->rank;
    result.size = from_transport->size;
    return result;
  }

  const std::string& method = options.init_method;
  if (method.starts_with("file://")) {
    std::shared_ptr<PolledStore> store = open_file_store(method.substr(7));
    Rendezvous(result, options.timeout, [&] { return store; }).run();
    return result;
  }
  const bool is_given = method.starts_with("tcp://");
  check(is_given || method.empty() || method == "env://",
        "the init_method '{}' must be env://, tcp://HOST:PORT or file://PATH", method);
  Endpoint endpoint = is_given ? parse_endpoint(method.substr(6))
                               : find_endpoint(result, is_under_mpi, options.timeout, at_exit);
  // torchrun's agent may be serving a store there already.
  const bool is_served =
      env_string("TORCHELASTIC_USE_AGENT_STORE") == "True" && endpoint.port == env_number("MASTER_PORT");
  // Under a host's name the store would listen on all interfaces, which a job on one host does not need.
  if (!is_served && is_on_one_host(result.size)) endpoint.host = "127.0.0.1";
  if (result.rank == 0 && !is_served && !result.server) result.server = serve_tcp_store(endpoint);
  Rendezvous(result, options.timeout, [&] { return connect_tcp_store(endpoint, options.timeout); }).run();
  return result;
}

}  // namespace taper::detail::cluster
