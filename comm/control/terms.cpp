#include "comm/control/terms.hpp"

#include <charconv>
#include <cstring>

#include "runtime/error.hpp"

namespace ht {
namespace {

constexpr int64_t kMaxToken = 256, kMaxSettings = 4096;

std::string text_of(const char* given) { return given != nullptr ? given : ""; }

double limit(const char* name, double given, const char* variable, double otherwise) {
  if (given != 0) {
    if (!(given > 0)) refuse(name, " is ", given, ", but must be positive, or 0 for the default");
    return given;
  }
  const std::string text = text_of(std::getenv(variable));
  if (text.empty()) return otherwise;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, given).ptr != end || !(given > 0))
    refuse(variable, " is '", text, "', but must be a positive number of seconds, or unset");
  return given;
}

Endpoint endpoint_of(const ht_group_desc& desc, int size) {
  const std::string name = text_of(desc.name), address = text_of(desc.address);
  if (size == 1) return {};
  if (name.empty() == address.empty())
    refuse("name is '", name, "' and address is '", address, "', but ", size,
           " ranks need one of the two: a name on one host, or an address on several");
  if (!address.empty()) return Endpoint::parse(address);
  require_range("the length of name", std::ssize(name), 1, kMaxGroupName);
  return Endpoint::named(name);
}

}  // namespace

Terms::Terms(const ht_group_desc& desc)
    : rank(desc.rank),
      size(desc.size == 0 ? 1 : desc.size),
      token(text_of(desc.token)),
      settings(text_of(desc.settings)) {
  require_range("size", size, 1, HT_MAX_GROUP_SIZE);
  require_range("rank", rank, 0, size - 1);
  endpoint = endpoint_of(desc, size);
  if (endpoint.is_tcp() && token.empty())
    refuse("token is empty, but an address needs one, so that only this job's ranks get in; give ",
           "all ranks the same, such as through HALOTILE_TOKEN");
  require_range("the length of token", std::ssize(token), 0, kMaxToken);
  require_range("the length of settings", std::ssize(settings), 0, kMaxSettings);
  if (desc.buffer_bytes != 0)
    require_range("buffer_bytes", desc.buffer_bytes, int64_t{4096} * size, int64_t{1} << 40);
  settings = concat("device=", desc.device.type == HT_DEVICE_CUDA ? "cuda" : "cpu",
                    "\nuse_gloo=", desc.use_gloo != 0, "\ninexact=", desc.inexact != 0,
                    "\nbuffer_bytes=", desc.buffer_bytes, "\n", settings);
  limits = {limit("join_seconds", desc.join_seconds, "HALOTILE_JOIN_SECONDS",
                  endpoint.is_tcp() ? 300 : 60),
            limit("heartbeat_seconds", desc.heartbeat_seconds, "HALOTILE_HEARTBEAT_SECONDS", 60),
            limit("warning_seconds", desc.warning_seconds, "HALOTILE_WARNING_SECONDS", 60),
            limit("late_seconds", desc.late_seconds, "HALOTILE_LATE_SECONDS", 1800)};
}

}  // namespace ht
