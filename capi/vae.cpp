// Entry points of vae.h.
#include "capi/handles.hpp"
#include "runtime/sized_struct.hpp"
#include "vae/run/tape.hpp"

using ht::guard;
using ht::required;

struct ht_vae {
  std::shared_ptr<const ht::vae::Model> model;
};
struct ht_vae_plan {
  std::shared_ptr<const ht::vae::Program> program;
  ht::Origin origin;
};
struct ht_vae_tape {
  std::unique_ptr<ht::vae::Tape> tape;
  ht::Origin origin;
};

ht_status ht_vae_create(const ht_vae_config* config, ht_vae** vae) {
  return guard(__func__, [&] {
    ht_vae*& result = required(vae, "vae");
    result = new ht_vae{std::make_shared<ht::vae::Model>(required(config, "config"))};
  });
}

ht_status ht_vae_destroy(ht_vae* vae) { return ht::destroy(__func__, vae); }

ht_status ht_vae_describe(const ht_vae* vae, ht_vae_info* info) {
  return guard(__func__,
               [&] { ht::write_struct(required(vae, "vae").model->info(), info, "info"); });
}

ht_status ht_vae_weight_describe(const ht_vae* vae, int32_t index, ht_vae_weight_info* info) {
  return guard(__func__, [&] {
    ht::write_struct(required(vae, "vae").model->describe_weight(index), info, "info");
  });
}

ht_status ht_vae_weight_find(const ht_vae* vae, const char* name, int32_t* index) {
  return guard(__func__, [&] {
    required(index, "index") = required(vae, "vae").model->find_weight(&required(name, "name"));
  });
}

ht_status ht_vae_plan_create(const ht_vae* vae, const ht_vae_plan_desc* desc, ht_stream* stream,
                             ht_vae_plan** plan) {
  return guard(__func__, [&] {
    ht_vae_plan*& result = required(plan, "plan");
    const ht_vae_plan_desc read = ht::read_struct(desc, "desc");
    result = new ht_vae_plan{std::make_shared<ht::vae::Program>(required(vae, "vae").model, read,
                                                                ht::optional(read.group, "group"),
                                                                required(stream, "stream"))};
    if (read.group == nullptr) result->origin.allow_anywhere();
  });
}

ht_status ht_vae_plan_destroy(ht_vae_plan* plan) { return ht::destroy(__func__, plan); }

ht_status ht_vae_plan_describe(const ht_vae_plan* plan, ht_vae_plan_info* info) {
  return guard(__func__,
               [&] { ht::write_struct(required(plan, "plan").program->info(), info, "info"); });
}

ht_status ht_vae_forward(const ht_vae_plan* plan, const ht_vae_args* args, ht_stream* stream,
                         ht_vae_tape** tape) {
  return guard(__func__, [&] {
    auto kept = run_forward(required(plan, "plan").program, ht::read_struct(args, "args"),
                            required(stream, "stream"));
    if (tape != nullptr) *tape = new ht_vae_tape{std::move(kept)};
  });
}

ht_status ht_vae_backward(const ht_vae_plan* plan, const ht_vae_args* args, ht_vae_tape* tape,
                          ht_stream* stream) {
  return guard(__func__, [&] {
    run_backward(required(plan, "plan").program, ht::read_struct(args, "args"),
                 ht::optional(tape, "tape") ? tape->tape.get() : nullptr,
                 required(stream, "stream"));
  });
}

ht_status ht_vae_tape_destroy(ht_vae_tape* tape) { return ht::destroy(__func__, tape); }
