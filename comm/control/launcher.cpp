// Reads a rank's place from the variables of whatever started it.
#include "comm/control/launcher.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string>

#include "comm/control/digest.hpp"
#include "runtime/error.hpp"

namespace ht {
namespace {

// Without the spaces or the carriage return that a script may leave.
std::string variable(const char* name) {
  const char* value = std::getenv(name);
  std::string text = value != nullptr ? value : "";
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return text.erase(0, text.find_first_not_of(" \t"));
}

bool is_set(const char* name) { return !variable(name).empty(); }

int number(const char* name, int low, int high) {
  const std::string text = variable(name);
  const char* end = text.data() + text.size();
  int value = 0;
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc{} || parsed.ptr != end || value < low || value > high)
    refuse(name, " is ", text.empty() ? "not set" : "'" + text + "'",
           ", but must be a whole number from ", low, " to ", high);
  return value;
}

struct Names {
  const char *rank, *size, *local_rank, *local_size;
};
// The first two often run inside Slurm.
constexpr Names kTorchrun{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr Names kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                         "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Names kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
                       "SLURM_STEP_TASKS_PER_NODE"};

// What tells this job from others, and is the same on all its ranks.
std::string identity(const Names* launcher) {
  if (launcher == &kSlurm) return variable("SLURM_JOB_ID") + "." + variable("SLURM_STEP_ID");
  if (launcher == &kOpenMpi)
    return variable("PMIX_NAMESPACE") + variable("OMPI_MCA_orte_precondition_transports");
  return variable("TORCHELASTIC_RUN_ID") + variable("MASTER_PORT");
}

bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "127.0.0.1" || host == "::1";
}

bool is_on_one_host(const Names* launcher, int size) {
  const auto equals = [](const char* name, int value) { return variable(name) == concat(value); };
  if (launcher == &kSlurm) return equals("SLURM_STEP_NUM_NODES", 1);
  if (launcher == &kOpenMpi) return equals("OMPI_COMM_WORLD_LOCAL_SIZE", size);
  // Scripts that start their own ranks leave it out.
  return is_set("LOCAL_WORLD_SIZE") ? equals("LOCAL_WORLD_SIZE", size)
                                    : is_loopback(variable("MASTER_ADDR"));
}

// "n[007-015,020],m2" gives "n007".
std::string first_host(const std::string& list) {
  std::string host;
  for (size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    host += list.substr(i + 1, list.find_first_of("-,]", i) - i - 1);
    i = std::min(list.find(']', i), list.size());
  }
  return host;
}

std::string choose_address(const Names* launcher, const std::string& job) {
  std::string host = variable("MASTER_ADDR");
  if (host.empty() && launcher != &kTorchrun) host = first_host(variable("SLURM_STEP_NODELIST"));
  if (host.empty())
    refuse("MASTER_ADDR is not set, so the ranks cannot find each other; set it to rank 0's host, ",
           "or set HALOTILE_ADDRESS to host:port");
  // Rank 0's host may call itself that, while the others use its name.
  if (is_loopback(host)) host = host == "::1" ? "::" : "0.0.0.0";
  if (host.find(':') != std::string::npos && !host.starts_with('[')) host = "[" + host + "]";
  // PyTorch listens on MASTER_PORT, and neighbouring jobs on the ports just after it.
  constexpr int kOffset = 1009, kHighest = 65535;
  if (!is_set("MASTER_PORT")) return concat(host, ":", 20000 + digest_of(job) % 9000);
  const int port = number("MASTER_PORT", 1, kHighest);
  return concat(host, ":", port + kOffset <= kHighest ? port + kOffset : port - kOffset);
}

template <size_t kRoom>
void put(const std::string& text, char (&field)[kRoom], const char* name) {
  require_range(concat("the length of ", name), std::ssize(text), 0, kRoom - 4);
  text.copy(field, text.size());
}

}  // namespace

ht_launcher_info read_launcher() {
  ht_launcher_info found{.size = 1, .local_size = 1};
  // Scripts for the other two often export WORLD_SIZE.
  const Names* launcher = is_set(kTorchrun.rank)   ? &kTorchrun
                          : is_set(kOpenMpi.size)  ? &kOpenMpi
                          : is_set(kSlurm.size)    ? &kSlurm
                          : is_set(kTorchrun.size) ? &kTorchrun
                                                   : nullptr;
  if (launcher == nullptr) return found;
  found.size = number(launcher->size, 1, HT_MAX_GROUP_SIZE);
  found.rank = number(launcher->rank, 0, found.size - 1);
  found.local_rank =
      is_set(launcher->local_rank) ? number(launcher->local_rank, 0, found.size - 1) : found.rank;
  if (found.size == 1) return found;

  const std::string job = identity(launcher);
  std::string address = variable("HALOTILE_ADDRESS"), token = variable("HALOTILE_TOKEN");
  if (token.empty() && !job.empty()) token = concat("job-", digest_of(job));
  if (address.empty() && !is_on_one_host(launcher, found.size))
    address = choose_address(launcher, job);
  // Slurm's reads like "8(x2),4".
  const int64_t said = std::strtoll(variable(launcher->local_size).c_str(), nullptr, 10);
  found.local_size =
      address.empty() ? found.size : static_cast<int>(std::clamp<int64_t>(said, 1, found.size));
  if (address.empty() && token.empty())
    refuse("nothing tells this job from others on its host; set MASTER_PORT or HALOTILE_TOKEN");
  if (address.empty())
    put(concat("job-", digest_of(concat(job, token, "/", variable("TORCHELASTIC_RESTART_COUNT")))),
        found.name, "the name");
  put(address, found.address, "HALOTILE_ADDRESS");
  put(token, found.token, "HALOTILE_TOKEN");
  return found;
}

}  // namespace ht
