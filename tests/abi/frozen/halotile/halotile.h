/* The ABI as it was released, from scripts/header.py. Never edit it. */
#include <stddef.h>
#include <stdint.h>

typedef int32_t ht_status;
enum {
  HT_OK = 0,
  HT_INVALID_ARGUMENT = 1,
  HT_UNSUPPORTED = 2,
  HT_OUT_OF_MEMORY = 3,
  HT_RANK_FAILED = 4,
  HT_RANK_MISMATCH = 5,
  HT_TIMEOUT = 6,
  HT_SYSTEM = 7,
  HT_INTERNAL = 8,
  HT_CANCELLED = 9,
  HT_NOT_FINITE = 10
};
const char* ht_last_error(void);
const char* ht_version(void);
enum { HT_MAX_RANK = 6 };
enum { HT_DEVICE_CPU = 1, HT_DEVICE_CUDA = 2, HT_DEVICE_CUDA_HOST = 3 };
typedef struct ht_device {
  int32_t type;
  int32_t index;
} ht_device;
typedef uint32_t ht_dtype;
enum {
  HT_FLOAT32 = 0x12002,
  HT_FLOAT16 = 0x11002,
  HT_BFLOAT16 = 0x11004,
  HT_FLOAT64 = 0x14002,
  HT_INT64 = 0x14000,
  HT_INT32 = 0x12000,
  HT_INT16 = 0x11000,
  HT_INT8 = 0x10800,
  HT_UINT8 = 0x10801,
  HT_BOOL = 0x10806
};
typedef struct ht_tensor {
  void* data;
  ht_device device;
  int32_t rank;
  ht_dtype dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
} ht_tensor;
typedef struct ht_workspace {
  void* data;
  size_t bytes;
} ht_workspace;
ht_status ht_allocate(ht_device device, size_t bytes, void** data);
ht_status ht_free(ht_device device, void* data);
typedef struct ht_allocator {
  void* context;
  void* (*allocate)(void* context, ht_device device, size_t bytes);
  void (*free)(void* context, ht_device device, void* data);
} ht_allocator;
typedef struct ht_stream ht_stream;
typedef struct ht_event ht_event;
typedef int32_t ht_cpu_isa;
enum {
  HT_ISA_BEST = 0,
  HT_ISA_PORTABLE = 1,
  HT_ISA_AVX2 = 2,
  HT_ISA_AVX512 = 3,
  HT_ISA_AVX512_BF16 = 4
};
typedef struct ht_stream_desc {
  uint32_t struct_size;
  ht_device device;
  int32_t threads;
  ht_cpu_isa isa;
  uint64_t shuffle_seed;
  void* cuda_stream;
  int32_t tf32;
  int32_t immediate;
  void (*run_in_parallel)(void (*task)(void* data), void* data, unsigned threads, unsigned zero);
} ht_stream_desc;
ht_status ht_stream_create(const ht_stream_desc* desc, ht_stream** stream);
ht_status ht_stream_destroy(ht_stream* stream);
ht_status ht_stream_describe(const ht_stream* stream, ht_stream_desc* desc);
ht_status ht_stream_sync(ht_stream* stream);
ht_status ht_stream_wait(ht_stream* stream, const ht_event* event);
ht_status ht_range_push(const char* name, const ht_stream* stream);
ht_status ht_range_pop(const ht_stream* stream);
ht_status ht_event_create(ht_event** event);
ht_status ht_event_destroy(ht_event* event);
ht_status ht_event_record(ht_event* event, ht_stream* stream);
ht_status ht_event_record_time(ht_event* event, ht_stream* stream);
ht_status ht_event_seconds(const ht_event* first, const ht_event* second, double* seconds);
ht_status ht_event_sync(const ht_event* event);
ht_status ht_event_query(const ht_event* event, int32_t* done);
enum { HT_MAX_GROUP_SIZE = 1024 };
typedef struct ht_group ht_group;
typedef void (*ht_group_listener)(ht_status status, const char* message, void* data);
typedef struct ht_group_desc {
  uint32_t struct_size;
  int32_t rank;
  int32_t size;
  const char* name;
  const char* address;
  const char* token;
  const char* settings;
  ht_device device;
  int32_t use_gloo;
  int32_t inexact;
  int64_t buffer_bytes;
  double join_seconds;
  double heartbeat_seconds;
  double warning_seconds;
  double late_seconds;
  ht_group_listener listener;
  void* listener_data;
  const ht_allocator* allocator;
} ht_group_desc;
typedef struct ht_launcher_info {
  uint32_t struct_size;
  int32_t rank;
  int32_t size;
  int32_t local_rank;
  int32_t local_size;
  char name[68];
  char address[272];
  char token[260];
} ht_launcher_info;
ht_status ht_launcher_read(ht_launcher_info* launcher);
ht_status ht_group_create(const ht_group_desc* desc, ht_group** group);
typedef struct ht_group_subset_desc {
  uint32_t struct_size;
  int32_t count;
  const int32_t* ranks;
  const char* name;
  double late_seconds;
} ht_group_subset_desc;
ht_status ht_group_subset(const ht_group* parent, const ht_group_subset_desc* desc,
                          ht_group** group);
ht_status ht_group_destroy(ht_group* group);
typedef struct ht_group_info {
  uint32_t struct_size;
  int32_t rank;
  int32_t size;
  const char* cpu_transport;
  const char* gpu_transport;
} ht_group_info;
ht_status ht_group_describe(const ht_group* group, ht_group_info* info);
ht_status ht_group_check(const ht_group* group);
ht_status ht_group_abort(ht_group* group, const char* reason);
ht_status ht_group_busy(ht_group* group, const char* work);
ht_status ht_group_mark(ht_group* group, const char* place);
ht_status ht_group_history(const ht_group* group, char* text, size_t capacity, size_t* bytes);
typedef int32_t ht_reduction;
enum {
  HT_REDUCE_SUM = 0,
  HT_REDUCE_MAX = 1,
  HT_REDUCE_MIN = 2,
  HT_REDUCE_PRODUCT = 3,
  HT_REDUCE_MEAN = 4
};
ht_status ht_all_gather(ht_group* group, const ht_tensor* part, const ht_tensor* whole,
                        const int64_t* counts, ht_stream* stream);
ht_status ht_reduce_scatter(ht_group* group, const ht_tensor* whole, const ht_tensor* part,
                            const int64_t* counts, ht_reduction reduction, ht_stream* stream);
ht_status ht_all_reduce(ht_group* group, const ht_tensor* tensor, ht_reduction reduction,
                        ht_stream* stream);
typedef struct ht_split {
  const ht_tensor* whole;
  const ht_tensor* part;
  const int64_t* counts;
} ht_split;
ht_status ht_all_gather_many(ht_group* group, const ht_split* splits, int32_t count,
                             ht_stream* stream);
ht_status ht_reduce_scatter_many(ht_group* group, const ht_split* splits, int32_t count,
                                 ht_reduction reduction, ht_stream* stream);
ht_status ht_all_reduce_many(ht_group* group, const ht_tensor* tensors, int32_t count,
                             ht_reduction reduction, ht_stream* stream);
ht_status ht_broadcast(ht_group* group, const ht_tensor* tensor, int32_t root, ht_stream* stream);
ht_status ht_all_to_all(ht_group* group, const ht_tensor* x, const int64_t* send_counts,
                        const ht_tensor* y, const int64_t* receive_counts, ht_stream* stream);
ht_status ht_barrier(ht_group* group, ht_stream* stream);
typedef struct ht_message {
  const ht_tensor* tensor;
  int32_t peer;
  int32_t receives;
} ht_message;
ht_status ht_send_receive(ht_group* group, const ht_message* messages, int32_t count,
                          ht_stream* stream);
typedef struct ht_agenda ht_agenda;
ht_status ht_agenda_create(ht_group* group, ht_agenda** agenda);
ht_status ht_agenda_destroy(ht_agenda* agenda);
ht_status ht_agenda_declare(ht_agenda* agenda, int64_t steps, int64_t microbatches);
typedef int32_t ht_stage;
enum { HT_AFTER_FORWARD = 0, HT_AFTER_BACKWARD = 1, HT_AFTER_MICROBATCHES = 2, HT_AFTER_ALL = 3 };
ht_status ht_agenda_settle(ht_agenda* agenda, ht_stage stage, ht_stream* stream);
typedef struct ht_attention_desc {
  uint32_t struct_size;
  float scale;
  int32_t causal;
  int64_t causal_offset;
} ht_attention_desc;
typedef struct ht_attention_forward_args {
  uint32_t struct_size;
  const ht_attention_desc* desc;
  const ht_tensor* q;
  const ht_tensor* k;
  const ht_tensor* v;
  const ht_tensor* mask;
  const ht_tensor* out;
  const ht_tensor* lse;
} ht_attention_forward_args;
ht_status ht_attention_forward_workspace(const ht_attention_forward_args* args,
                                         const ht_stream* stream, size_t* bytes);
ht_status ht_attention_forward(const ht_attention_forward_args* args, ht_workspace workspace,
                               ht_stream* stream);
typedef struct ht_attention_backward_args {
  uint32_t struct_size;
  const ht_attention_desc* desc;
  const ht_tensor* q;
  const ht_tensor* k;
  const ht_tensor* v;
  const ht_tensor* mask;
  const ht_tensor* out;
  const ht_tensor* lse;
  const ht_tensor* dout;
  const ht_tensor* dq;
  const ht_tensor* dk;
  const ht_tensor* dv;
} ht_attention_backward_args;
ht_status ht_attention_backward_workspace(const ht_attention_backward_args* args,
                                          const ht_stream* stream, size_t* bytes);
ht_status ht_attention_backward(const ht_attention_backward_args* args, ht_workspace workspace,
                                ht_stream* stream);
typedef int32_t ht_activation;
enum { HT_ACTIVATION_NONE = 0, HT_ACTIVATION_SILU = 1, HT_ACTIVATION_GELU = 2 };
ht_status ht_copy(const ht_tensor* x, const ht_tensor* y, ht_stream* stream);
ht_status ht_fill(float value, const ht_tensor* y, ht_stream* stream);
ht_status ht_add(const ht_tensor* a, const ht_tensor* b, const ht_tensor* y, ht_stream* stream);
ht_status ht_mix(const ht_tensor* alpha, const ht_tensor* a, const ht_tensor* beta,
                 const ht_tensor* b, const ht_tensor* y, ht_stream* stream);
ht_status ht_clamp(const ht_tensor* x, float low, float high, const ht_tensor* y,
                   ht_stream* stream);
ht_status ht_silu_forward(const ht_tensor* x, const ht_tensor* y, ht_stream* stream);
ht_status ht_silu_backward(const ht_tensor* x, const ht_tensor* dy, const ht_tensor* dx,
                           ht_stream* stream);
typedef struct ht_glu_forward_args {
  uint32_t struct_size;
  ht_activation activation;
  const ht_tensor* x;
  const ht_tensor* gate;
  const ht_tensor* y;
} ht_glu_forward_args;
ht_status ht_glu_forward_workspace(const ht_glu_forward_args* args, const ht_stream* stream,
                                   size_t* bytes);
ht_status ht_glu_forward(const ht_glu_forward_args* args, ht_workspace workspace,
                         ht_stream* stream);
typedef struct ht_glu_backward_args {
  uint32_t struct_size;
  ht_activation activation;
  const ht_tensor* x;
  const ht_tensor* gate;
  const ht_tensor* dy;
  const ht_tensor* dx;
  const ht_tensor* dgate;
} ht_glu_backward_args;
ht_status ht_glu_backward_workspace(const ht_glu_backward_args* args, const ht_stream* stream,
                                    size_t* bytes);
ht_status ht_glu_backward(const ht_glu_backward_args* args, ht_workspace workspace,
                          ht_stream* stream);
ht_status ht_upsample2x_forward(const ht_tensor* x, const ht_tensor* y, ht_stream* stream);
ht_status ht_upsample2x_backward(const ht_tensor* dy, const ht_tensor* dx, ht_stream* stream);
typedef int32_t ht_conv_algorithm;
enum { HT_CONV_AUTO = 0, HT_CONV_DIRECT = 1 };
typedef struct ht_conv2d_desc {
  uint32_t struct_size;
  int32_t stride_h;
  int32_t stride_w;
  int32_t pad_top;
  int32_t pad_bottom;
  int32_t pad_left;
  int32_t pad_right;
  int32_t groups;
  ht_conv_algorithm algorithm;
  int64_t whole_height;
  int64_t x_first_row;
  int64_t y_first_row;
  int32_t upsample;
  ht_activation input_activation;
  int32_t allow_vendor;
} ht_conv2d_desc;
ht_status ht_conv2d_input_rows(const ht_conv2d_desc* desc, const ht_tensor* weight, int64_t y_rows,
                               const ht_stream* stream, int64_t* x_first_row, int64_t* x_rows);
typedef struct ht_conv2d_forward_args {
  uint32_t struct_size;
  const ht_conv2d_desc* desc;
  const ht_tensor* x;
  const ht_tensor* weight;
  const ht_tensor* bias;
  const ht_tensor* sample_bias;
  const ht_tensor* residual;
  const ht_tensor* y;
} ht_conv2d_forward_args;
ht_status ht_conv2d_forward_workspace(const ht_conv2d_forward_args* args, const ht_stream* stream,
                                      size_t* bytes);
ht_status ht_conv2d_forward(const ht_conv2d_forward_args* args, ht_workspace workspace,
                            ht_stream* stream);
typedef struct ht_conv2d_backward_args {
  uint32_t struct_size;
  const ht_conv2d_desc* desc;
  const ht_tensor* x;
  const ht_tensor* weight;
  const ht_tensor* dy;
  const ht_tensor* dx_residual;
  const ht_tensor* dx;
  const ht_tensor* dweight;
  const ht_tensor* dbias;
  const ht_tensor* dsample_bias;
} ht_conv2d_backward_args;
ht_status ht_conv2d_backward_workspace(const ht_conv2d_backward_args* args, const ht_stream* stream,
                                       size_t* bytes);
ht_status ht_conv2d_backward(const ht_conv2d_backward_args* args, ht_workspace workspace,
                             ht_stream* stream);
typedef struct ht_conv3d_desc {
  uint32_t struct_size;
  int32_t stride_t;
  int32_t pad_front;
  int32_t pad_back;
  const ht_conv2d_desc* frame;
} ht_conv3d_desc;
typedef struct ht_conv3d_forward_args {
  uint32_t struct_size;
  const ht_conv3d_desc* desc;
  const ht_tensor* x;
  const ht_tensor* weight;
  const ht_tensor* bias;
  const ht_tensor* residual;
  const ht_tensor* y;
} ht_conv3d_forward_args;
ht_status ht_conv3d_forward_workspace(const ht_conv3d_forward_args* args, const ht_stream* stream,
                                      size_t* bytes);
ht_status ht_conv3d_forward(const ht_conv3d_forward_args* args, ht_workspace workspace,
                            ht_stream* stream);
typedef struct ht_conv3d_backward_args {
  uint32_t struct_size;
  const ht_conv3d_desc* desc;
  const ht_tensor* x;
  const ht_tensor* weight;
  const ht_tensor* dy;
  const ht_tensor* dx;
  const ht_tensor* dweight;
  const ht_tensor* dbias;
} ht_conv3d_backward_args;
ht_status ht_conv3d_backward_workspace(const ht_conv3d_backward_args* args, const ht_stream* stream,
                                       size_t* bytes);
ht_status ht_conv3d_backward(const ht_conv3d_backward_args* args, ht_workspace workspace,
                             ht_stream* stream);
ht_status ht_embedding_forward(const ht_tensor* table, const ht_tensor* indices, const ht_tensor* y,
                               ht_stream* stream);
ht_status ht_embedding_backward(const ht_tensor* indices, const ht_tensor* dy,
                                const ht_tensor* dtable, ht_stream* stream);
typedef struct ht_timestep_embedding_desc {
  uint32_t struct_size;
  int32_t cosines_first;
  float frequency_shift;
  float max_period;
} ht_timestep_embedding_desc;
ht_status ht_timestep_embedding(const ht_timestep_embedding_desc* desc, const ht_tensor* timesteps,
                                const ht_tensor* y, ht_stream* stream);
typedef struct ht_gemm_args {
  uint32_t struct_size;
  const ht_tensor* a;
  const ht_tensor* b;
  const ht_tensor* bias;
  const ht_tensor* residual;
  const ht_tensor* c;
  int32_t prefer_vendor;
} ht_gemm_args;
ht_status ht_gemm_workspace(const ht_gemm_args* args, const ht_stream* stream, size_t* bytes);
ht_status ht_gemm(const ht_gemm_args* args, ht_workspace workspace, ht_stream* stream);
ht_status ht_gpu_count(int32_t* count);
typedef struct ht_gpu_info {
  uint32_t struct_size;
  char name[256];
  int32_t compute_capability;
  int32_t multiprocessors;
  int64_t memory_bytes;
  int32_t driver_version;
  int32_t runtime_version;
  int32_t cublaslt_version;
  int32_t cudnn_version;
  int32_t compiler_version;
} ht_gpu_info;
ht_status ht_gpu_describe(int32_t index, ht_gpu_info* info);
typedef struct ht_graph ht_graph;
ht_status ht_graph_begin(ht_stream* stream);
ht_status ht_graph_end(ht_stream* stream, ht_graph** graph);
ht_status ht_graph_launch(const ht_graph* graph, ht_stream* stream);
ht_status ht_graph_destroy(ht_graph* graph);
typedef struct ht_group_norm_desc {
  uint32_t struct_size;
  int32_t groups;
  float eps;
  ht_activation activation;
} ht_group_norm_desc;
typedef struct ht_group_norm_forward_args {
  uint32_t struct_size;
  const ht_group_norm_desc* desc;
  const ht_tensor* x;
  const ht_tensor* weight;
  const ht_tensor* bias;
  const ht_tensor* y;
  const ht_tensor* stats;
} ht_group_norm_forward_args;
ht_status ht_group_norm_forward_workspace(const ht_group_norm_forward_args* args,
                                          const ht_stream* stream, size_t* bytes);
ht_status ht_group_norm_forward(const ht_group_norm_forward_args* args, ht_workspace workspace,
                                ht_stream* stream);
ht_status ht_group_norm_row_stats(const ht_group_norm_desc* desc, const ht_tensor* x,
                                  const ht_tensor* row_stats, ht_stream* stream);
ht_status ht_group_norm_merge_stats(const ht_group_norm_desc* desc, const ht_tensor* row_stats,
                                    int64_t row_elements, const ht_tensor* stats,
                                    ht_stream* stream);
ht_status ht_group_norm_apply_workspace(const ht_group_norm_forward_args* args,
                                        const ht_stream* stream, size_t* bytes);
ht_status ht_group_norm_apply(const ht_group_norm_forward_args* args, ht_workspace workspace,
                              ht_stream* stream);
typedef struct ht_group_norm_backward_args {
  uint32_t struct_size;
  const ht_group_norm_desc* desc;
  const ht_tensor* x;
  const ht_tensor* weight;
  const ht_tensor* bias;
  const ht_tensor* stats;
  const ht_tensor* dy;
  const ht_tensor* dx_residual;
  const ht_tensor* dx;
  const ht_tensor* dweight;
  const ht_tensor* dbias;
  const ht_tensor* sums;
  const ht_tensor* whole_sums;
  int64_t whole_height;
} ht_group_norm_backward_args;
ht_status ht_group_norm_backward_workspace(const ht_group_norm_backward_args* args,
                                           const ht_stream* stream, size_t* bytes);
ht_status ht_group_norm_backward(const ht_group_norm_backward_args* args, ht_workspace workspace,
                                 ht_stream* stream);
typedef struct ht_layer_norm_desc {
  uint32_t struct_size;
  int32_t rms;
  float eps;
} ht_layer_norm_desc;
typedef struct ht_layer_norm_forward_args {
  uint32_t struct_size;
  const ht_layer_norm_desc* desc;
  const ht_tensor* x;
  const ht_tensor* branch;
  const ht_tensor* gate;
  const ht_tensor* weight;
  const ht_tensor* bias;
  const ht_tensor* scale;
  const ht_tensor* shift;
  const ht_tensor* cos;
  const ht_tensor* sin;
  const ht_tensor* sum;
  const ht_tensor* y;
  const ht_tensor* stats;
} ht_layer_norm_forward_args;
ht_status ht_layer_norm_forward_workspace(const ht_layer_norm_forward_args* args,
                                          const ht_stream* stream, size_t* bytes);
ht_status ht_layer_norm_forward(const ht_layer_norm_forward_args* args, ht_workspace workspace,
                                ht_stream* stream);
typedef struct ht_layer_norm_backward_args {
  uint32_t struct_size;
  const ht_layer_norm_desc* desc;
  const ht_tensor* x;
  const ht_tensor* branch;
  const ht_tensor* gate;
  const ht_tensor* weight;
  const ht_tensor* bias;
  const ht_tensor* scale;
  const ht_tensor* cos;
  const ht_tensor* sin;
  const ht_tensor* stats;
  const ht_tensor* dy;
  const ht_tensor* dsum;
  const ht_tensor* dx;
  const ht_tensor* dbranch;
  const ht_tensor* dgate;
  const ht_tensor* dweight;
  const ht_tensor* dbias;
  const ht_tensor* dscale;
  const ht_tensor* dshift;
} ht_layer_norm_backward_args;
ht_status ht_layer_norm_backward_workspace(const ht_layer_norm_backward_args* args,
                                           const ht_stream* stream, size_t* bytes);
ht_status ht_layer_norm_backward(const ht_layer_norm_backward_args* args, ht_workspace workspace,
                                 ht_stream* stream);
typedef struct ht_linear_attention_forward_args {
  uint32_t struct_size;
  float eps;
  const ht_tensor* q;
  const ht_tensor* k;
  const ht_tensor* v;
  const ht_tensor* out;
  const ht_tensor* state;
} ht_linear_attention_forward_args;
ht_status ht_linear_attention_forward_workspace(const ht_linear_attention_forward_args* args,
                                                const ht_stream* stream, size_t* bytes);
ht_status ht_linear_attention_forward(const ht_linear_attention_forward_args* args,
                                      ht_workspace workspace, ht_stream* stream);
typedef struct ht_linear_attention_backward_args {
  uint32_t struct_size;
  float eps;
  const ht_tensor* q;
  const ht_tensor* k;
  const ht_tensor* v;
  const ht_tensor* state;
  const ht_tensor* dout;
  const ht_tensor* dq;
  const ht_tensor* dk;
  const ht_tensor* dv;
} ht_linear_attention_backward_args;
ht_status ht_linear_attention_backward_workspace(const ht_linear_attention_backward_args* args,
                                                 const ht_stream* stream, size_t* bytes);
ht_status ht_linear_attention_backward(const ht_linear_attention_backward_args* args,
                                       ht_workspace workspace, ht_stream* stream);
typedef struct ht_adamw_tensors {
  ht_tensor parameter;
  ht_tensor gradient;
  ht_tensor first_moment;
  ht_tensor second_moment;
  ht_tensor average;
  ht_tensor copy;
} ht_adamw_tensors;
typedef struct ht_adamw_args {
  uint32_t struct_size;
  int32_t count;
  const ht_adamw_tensors* tensors;
  const ht_tensor* rate;
  const ht_tensor* step;
  const ht_tensor* gradient_scale;
  const ht_tensor* gradient_norm;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  double max_norm;
  const ht_tensor* average_decay;
} ht_adamw_args;
ht_status ht_adamw_step(const ht_adamw_args* args, ht_stream* stream);
typedef int32_t ht_distribution;
enum { HT_RANDOM_NORMAL = 0, HT_RANDOM_UNIFORM = 1 };
typedef struct ht_random_desc {
  uint32_t struct_size;
  ht_distribution distribution;
  uint64_t seed;
  uint32_t purpose;
  float scale;
  double offset;
} ht_random_desc;
ht_status ht_random(const ht_random_desc* desc, const ht_tensor* sequences, const ht_tensor* y,
                    ht_stream* stream);
typedef struct ht_channel_sums_args {
  uint32_t struct_size;
  const ht_tensor* x;
  const ht_tensor* per_sample;
  const ht_tensor* total;
} ht_channel_sums_args;
ht_status ht_channel_sums_workspace(const ht_channel_sums_args* args, const ht_stream* stream,
                                    size_t* bytes);
ht_status ht_channel_sums(const ht_channel_sums_args* args, ht_workspace workspace,
                          ht_stream* stream);
ht_status ht_mse_loss(const ht_tensor* prediction, const ht_tensor* target, const ht_tensor* losses,
                      const ht_tensor* dprediction, ht_stream* stream);
typedef struct ht_step {
  const char* op;
  const void* args;
} ht_step;
typedef struct ht_sequence {
  uint32_t struct_size;
  int32_t step_count;
  const ht_step* steps;
  int32_t address_count;
} ht_sequence;
ht_status ht_sequence_workspace(const ht_sequence* sequence, void* const* addresses,
                                const ht_stream* stream, size_t* bytes);
ht_status ht_sequence_run(const ht_sequence* sequence, void* const* addresses,
                          ht_workspace workspace, ht_stream* stream);
typedef struct ht_shards ht_shards;
typedef struct ht_parameter_desc {
  int64_t elements;
  ht_dtype dtype;
  int32_t unit;
  int32_t frozen;
  ht_dtype compute_dtype;
  int32_t offloaded;
  int32_t reserved;
} ht_parameter_desc;
typedef int32_t ht_shard_strategy;
enum { HT_STRATEGY_ALL = 0, HT_STRATEGY_GRADIENTS = 1, HT_STRATEGY_NOTHING = 2 };
typedef int32_t ht_shard_array;
enum { HT_SHARD_VALUE = 0, HT_SHARD_GRADIENT = 1, HT_SHARD_STATE = 2 };
typedef struct ht_lender {
  void* context;
  void* (*lend)(void* context, int32_t unit, ht_shard_array array, size_t bytes);
  void (*take_back)(void* context, int32_t unit, ht_shard_array array);
} ht_lender;
typedef struct ht_shards_desc {
  uint32_t struct_size;
  int32_t parameter_count;
  const ht_parameter_desc* parameters;
  int32_t states;
  ht_shard_strategy strategy;
  const ht_allocator* allocator;
  const ht_lender* lender;
  ht_agenda* agenda;
  uint64_t key;
} ht_shards_desc;
ht_status ht_shards_create(ht_group* group, const ht_shards_desc* desc, const ht_stream* stream,
                           ht_shards** shards);
ht_status ht_shards_destroy(ht_shards* shards);
typedef struct ht_shards_needs {
  uint32_t struct_size;
  int64_t values;
  int64_t gradients;
  int64_t states;
  int64_t offloaded;
  int64_t whole_values;
  int64_t whole_gradients;
  int64_t scratch;
  int64_t gathered;
  int64_t reduced;
} ht_shards_needs;
ht_status ht_shards_measure(const ht_shards_desc* desc, int32_t ranks, ht_shards_needs* needs);
ht_status ht_shards_range(const ht_shards* shards, int32_t parameter, int32_t rank, int64_t* first,
                          int64_t* count);
ht_status ht_shards_local(const ht_shards* shards, int32_t parameter, ht_shard_array array,
                          void** data);
ht_status ht_shards_whole(const ht_shards* shards, int32_t parameter, ht_shard_array array,
                          void** data);
typedef struct ht_parameter_place {
  uint32_t struct_size;
  int32_t is_in_place;
  int64_t whole_value;
  int64_t whole_gradient;
  int64_t local_gradient;
  int64_t copy;
  int64_t copy_bytes;
} ht_parameter_place;
ht_status ht_shards_place(const ht_shards* shards, int32_t parameter, ht_parameter_place* place);
ht_status ht_shards_prefetch(ht_shards* shards, int32_t unit, ht_stream* stream);
ht_status ht_shards_acquire(ht_shards* shards, int32_t unit, ht_stream* stream);
ht_status ht_shards_release(ht_shards* shards, int32_t unit, ht_stream* stream);
ht_status ht_shards_expire(ht_shards* shards, ht_stream* stream);
ht_status ht_shards_copy(ht_shards* shards, int32_t unit, void* data, size_t bytes,
                         ht_stream* stream);
ht_status ht_shards_begin_gradients(ht_shards* shards, int32_t unit, ht_stream* stream);
ht_status ht_shards_overwrite_gradients(ht_shards* shards, int32_t unit, int32_t is_first,
                                        ht_stream* stream);
ht_status ht_shards_reduce_gradients(ht_shards* shards, int32_t unit, int32_t contributors,
                                     ht_stream* stream);
ht_status ht_shards_offer_gradients(ht_shards* shards, int32_t unit, const uint8_t* used,
                                    ht_stream* stream);
ht_status ht_shards_finish_gradients(ht_shards* shards, uint8_t* used, ht_stream* stream);
ht_status ht_shards_zero_gradients(ht_shards* shards, ht_stream* stream);
ht_status ht_shards_gradient_norm(ht_shards* shards, const ht_tensor* scale, const ht_tensor* norm,
                                  ht_stream* stream);
ht_status ht_shards_norm(ht_shards* shards, const void* const* arrays, const ht_tensor* norm,
                         ht_stream* stream);
typedef struct ht_halo_args {
  uint32_t struct_size;
  int32_t dim;
  int64_t before;
  int64_t after;
  int32_t zero_pads;
  const ht_tensor* part;
  const ht_tensor* padded;
} ht_halo_args;
ht_status ht_halo_forward_workspace(const ht_halo_args* args, const ht_group* group,
                                    const int64_t* counts, const ht_stream* stream, size_t* bytes);
ht_status ht_halo_forward(const ht_halo_args* args, ht_group* group, const int64_t* counts,
                          ht_workspace workspace, ht_stream* stream);
ht_status ht_halo_backward_workspace(const ht_halo_args* args, const ht_group* group,
                                     const int64_t* counts, const ht_stream* stream, size_t* bytes);
ht_status ht_halo_backward(const ht_halo_args* args, ht_group* group, const int64_t* counts,
                           ht_workspace workspace, ht_stream* stream);
ht_status ht_sharded_conv2d_rows(const ht_conv2d_desc* desc, int64_t kernel_height,
                                 const ht_group* group, const int64_t* counts,
                                 int64_t* output_counts);
ht_status ht_sharded_conv2d_forward_workspace(const ht_conv2d_forward_args* args,
                                              const ht_group* group, const int64_t* counts,
                                              const ht_stream* stream, size_t* bytes);
ht_status ht_sharded_conv2d_forward(const ht_conv2d_forward_args* args, ht_group* group,
                                    const int64_t* counts, ht_workspace workspace,
                                    ht_stream* stream);
ht_status ht_sharded_conv2d_backward_workspace(const ht_conv2d_backward_args* args,
                                               const ht_group* group, const int64_t* counts,
                                               const ht_stream* stream, size_t* bytes);
ht_status ht_sharded_conv2d_backward(const ht_conv2d_backward_args* args, ht_group* group,
                                     const int64_t* counts, ht_workspace workspace,
                                     ht_stream* stream);
ht_status ht_sharded_group_norm_forward_workspace(const ht_group_norm_forward_args* args,
                                                  const ht_group* group, const int64_t* counts,
                                                  const ht_stream* stream, size_t* bytes);
ht_status ht_sharded_group_norm_forward(const ht_group_norm_forward_args* args, ht_group* group,
                                        const int64_t* counts, ht_workspace workspace,
                                        ht_stream* stream);
ht_status ht_sharded_group_norm_backward_workspace(const ht_group_norm_backward_args* args,
                                                   const ht_group* group, const int64_t* counts,
                                                   const ht_stream* stream, size_t* bytes);
ht_status ht_sharded_group_norm_backward(const ht_group_norm_backward_args* args, ht_group* group,
                                         const int64_t* counts, ht_workspace workspace,
                                         ht_stream* stream);
ht_status ht_sharded_attention_forward_workspace(const ht_attention_forward_args* args,
                                                 const ht_group* group, const int64_t* counts,
                                                 const ht_stream* stream, size_t* bytes);
ht_status ht_sharded_attention_forward(const ht_attention_forward_args* args, ht_group* group,
                                       const int64_t* counts, ht_workspace workspace,
                                       ht_stream* stream);
ht_status ht_sharded_attention_backward_workspace(const ht_attention_backward_args* args,
                                                  const ht_group* group, const int64_t* counts,
                                                  const ht_stream* stream, size_t* bytes);
ht_status ht_sharded_attention_backward(const ht_attention_backward_args* args, ht_group* group,
                                        const int64_t* counts, ht_workspace workspace,
                                        ht_stream* stream);
typedef struct ht_kernel_report {
  uint32_t struct_size;
  const char* problem;
  const char* kernel;
  const char* reason;
  const char* candidates;
  const char* line;
} ht_kernel_report;
typedef void (*ht_kernel_watcher)(const ht_kernel_report* report, void* data);
ht_status ht_stream_watch(ht_stream* stream, ht_kernel_watcher watcher, void* data);
ht_status ht_stream_prefer(ht_stream* stream, const char* problem, const char* kernel);
enum { HT_MAX_TUNING_BYTES = 1 << 20 };
ht_status ht_stream_save_tuning(const ht_stream* stream, char* text, size_t capacity,
                                size_t* bytes);
ht_status ht_stream_load_tuning(ht_stream* stream, const char* text, size_t bytes);
typedef struct ht_vae ht_vae;
typedef struct ht_vae_plan ht_vae_plan;
typedef struct ht_vae_tape ht_vae_tape;
typedef struct ht_vae_config {
  const char* key;
  const char* text;
  const struct ht_vae_config* items;
  int64_t count;
} ht_vae_config;
ht_status ht_vae_create(const ht_vae_config* config, ht_vae** vae);
ht_status ht_vae_destroy(ht_vae* vae);
typedef struct ht_vae_info {
  uint32_t struct_size;
  int32_t is_video;
  int32_t weight_count;
  int64_t input_channels;
  int64_t output_channels;
  int64_t latent_channels;
  int64_t scale;
  int64_t time_scale;
} ht_vae_info;
ht_status ht_vae_describe(const ht_vae* vae, ht_vae_info* info);
typedef struct ht_vae_weight_info {
  uint32_t struct_size;
  int32_t encodes;
  const char* name;
  int32_t rank;
  int64_t shape[HT_MAX_RANK];
} ht_vae_weight_info;
ht_status ht_vae_weight_describe(const ht_vae* vae, int32_t index, ht_vae_weight_info* info);
ht_status ht_vae_weight_find(const ht_vae* vae, const char* name, int32_t* index);
typedef int32_t ht_spill;
enum { HT_SPILL_NOWHERE = 0, HT_SPILL_TO_HOST = 1, HT_SPILL_TO_FILE = 2 };
typedef struct ht_vae_plan_desc {
  uint32_t struct_size;
  int32_t encodes;
  const ht_tensor* input;
  ht_dtype dtype;
  int64_t memory_bytes;
  ht_spill spill;
  int64_t spill_bytes;
  int64_t band_rows;
  int64_t chunk_frames;
  int32_t input_gradient;
  const uint8_t* weight_gradients;
  ht_group* group;
  int32_t spatial;
  int32_t only_rank_0;
  const ht_allocator* allocator;
} ht_vae_plan_desc;
ht_status ht_vae_plan_create(const ht_vae* vae, const ht_vae_plan_desc* desc, ht_stream* stream,
                             ht_vae_plan** plan);
ht_status ht_vae_plan_destroy(ht_vae_plan* plan);
typedef struct ht_vae_plan_info {
  uint32_t struct_size;
  int32_t output_rank;
  int64_t output_shape[HT_MAX_RANK];
  int64_t memory_bytes;
  int64_t spill_bytes;
  int64_t bands;
  int64_t chunk_frames;
  int32_t spatial;
  double multiply_adds;
} ht_vae_plan_info;
ht_status ht_vae_plan_describe(const ht_vae_plan* plan, ht_vae_plan_info* info);
typedef int32_t (*ht_progress)(double done, void* data);
typedef struct ht_vae_args {
  uint32_t struct_size;
  const ht_tensor* weights;
  const ht_tensor* x;
  const ht_tensor* y;
  const ht_tensor* dy;
  const ht_tensor* dx;
  const ht_tensor* gradients;
  int32_t scratch_file;
  ht_progress progress;
  void* progress_data;
} ht_vae_args;
ht_status ht_vae_forward(const ht_vae_plan* plan, const ht_vae_args* args, ht_stream* stream,
                         ht_vae_tape** tape);
ht_status ht_vae_backward(const ht_vae_plan* plan, const ht_vae_args* args, ht_vae_tape* tape,
                          ht_stream* stream);
ht_status ht_vae_tape_destroy(ht_vae_tape* tape);
