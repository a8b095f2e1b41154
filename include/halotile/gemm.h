/* Matrix multiplication.
 *
 *   c[m,n] = bias[n] + residual[m,n] + sum over k of a[m,k] * b[k,n]
 *
 * a is [M,K] and b is [K,N], of one float dtype. c is [M,N]; it and bias have that
 * dtype or fp32. Transpose an operand by swapping its shape and strides; so a Linear
 * layer's backward is two more calls, and ht_channel_sums() for its bias. */
#ifndef HALOTILE_GEMM_H
#define HALOTILE_GEMM_H

#include "halotile/stream.h"

typedef struct ht_gemm_args {
  uint32_t struct_size;
  const ht_tensor *a, *b;
  const ht_tensor* bias;     /* optional, [N] */
  const ht_tensor* residual; /* optional, in c's dtype; may be c itself */
  const ht_tensor* c;
  /* If not 0, cuBLASLt does the work on a GPU that has it (see ht_gpu_info). That is faster,
   * and repeatable; but bias is rounded to c's dtype first, and a row's bits may depend on
   * M and on the layout. Run a call once before recording it in a graph. */
  int32_t prefer_vendor;
} ht_gemm_args;

HT_API ht_status ht_gemm_workspace(const ht_gemm_args* args, const ht_stream* stream,
                                   size_t* bytes);
HT_API ht_status ht_gemm(const ht_gemm_args* args, ht_workspace workspace, ht_stream* stream);

#endif
