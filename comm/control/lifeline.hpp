// What a transport needs of the control channel. Those in other libraries see only this.
#pragma once

#include <string>
#include <vector>

#include "comm/control/failure.hpp"

namespace ht {

class Lifeline {
 public:
  int rank = 0, size = 1;
  double join_seconds = 0;
  bool is_one_host = true;
  std::string own_address;  // the number by which other hosts reach this one

  virtual const Failure& failure() const = 0;
  // For setting up. Takes one short text for all ranks, or one for each, and gives one from each.
  virtual std::vector<std::string> trade(const std::vector<std::string>& offer) = 0;
  // For this rank's listener.
  virtual void warn(std::string text) = 0;
  // Fails the job, unless it has failed already.
  virtual void fail_job(const Error& error) = 0;
  // For a symptom, such as a broken connection. Waits for the hub to name the cause, and fails
  // the job with the symptom only if it does not.
  virtual void suspect(const Error& symptom) = 0;

  [[noreturn]] void throw_cause_of(const Error& symptom) {
    suspect(symptom);
    failure().throw_if_set();
    fail(symptom.status(), symptom.what());
  }

 protected:
  ~Lifeline() = default;
};

}  // namespace ht
