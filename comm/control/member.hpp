// A rank's end of the control channel. Its thread beats the rank's heart, carries the journal to
// the hub, and brings back warnings and the job's failure. It runs none of the user's code.
#pragma once

#include "comm/control/hub.hpp"
#include "comm/control/lifeline.hpp"

namespace ht {

class Member final : public Lifeline {
 public:
  // Returns once the hub has admitted this rank.
  Member(const Terms& terms, Journal& journal, Failure& failure);
  // Leaves. Rank 0 waits for the hub to close.
  ~Member();
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

  // Fills in the fields of Lifeline.
  void wait_for_everyone();
  void leave();
  std::vector<std::string> take_warnings();
  Ballots vote(const Party& party, std::span<const int64_t> ballot);

  const Failure& failure() const override { return failure_; }
  std::vector<std::string> trade(const std::vector<std::string>& offer) override;
  void warn(std::string text) override;
  void fail_job(const Error& error) override;
  void suspect(const Error& symptom) override;

 private:
  using Lock = std::unique_lock<std::mutex>;

  void dial(const Terms& terms);
  bool await_admission(Patience& patience);
  void serve();
  void listen(Patience& silence);
  void handle(Reader& message);
  void report();
  void introduce(const Party& party);
  void wait_until(Lock& lock, const std::function<bool()>& is_done);

  Journal& journal_;
  Failure& failure_;
  std::unique_ptr<Hub> hub_;
  double heartbeat_seconds_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  Connection connection_;
  std::set<uint64_t> parties_told_;
  Journal::State state_told_;
  Patience until_beat_{0};
  std::vector<std::string> warnings_;
  std::optional<std::vector<std::string>> traded_;
  std::optional<Ballots> ballots_;
  std::optional<uint64_t> calls_before_hub_left_;
  bool is_welcome_ = false, is_leaving_ = false, is_stopping_ = false;
  std::thread thread_;
};

}  // namespace ht
