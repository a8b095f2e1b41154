#include "comm/channel.hpp"

#include <cstring>
#include <utility>

#include "kernels/dispatch.hpp"

namespace ht {

void Channel::exchange() {
  if (in_.turn.stamps.empty()) return;
  in_.lane.transport->exchange(in_.turn, traffic_, !std::exchange(has_exchanged_, true));
  traffic_.sends.clear();
  traffic_.receives.clear();
}

void Channel::exchange(const Traffic& more) {
  for (const auto& [peer, bytes] : more.sends) send(peer, bytes);
  for (const auto& [peer, bytes] : more.receives) receive(peer, bytes);
  exchange();
}

void Channel::finish() {
  if (!has_exchanged_) exchange();
}

void Channel::copy(Bytes from, std::byte* to) const {
  if (from.empty() || from.data() == to) return;
  if (in_.turn.gpu != nullptr)
    gpu_backend().copy(*in_.turn.gpu, to, from.data(), from.size());
  else
    std::memcpy(to, from.data(), from.size());
}

void Channel::fold(const Fold& op) const {
  if (op.elements == 0) return;
  in_.turn.gpu != nullptr ? plan_on_gpu(op, *in_.turn.gpu).run(nullptr) : run_on_cpu(op, in_.cpu);
}

bool Channel::try_gather(std::span<const Split> splits) {
  return in_.is_whole_job && size() > 1 && in_.lane.transport->try_gather(in_.turn, splits);
}

bool Channel::try_inexact_reduce(std::span<const Split> splits, ht_reduction reduction,
                                 bool to_all) {
  return in_.is_whole_job && in_.is_inexact && size() > 1 &&
         in_.lane.transport->try_inexact_reduce(in_.turn, splits, reduction, to_all);
}

}  // namespace ht
