/* halotile: kernels and communication for training diffusion models.
 *
 * Rules that hold for every call unless its own comment says otherwise:
 *
 * Versions   Within a major version, entries, constants and statuses are only added, and a
 *            struct only gains fields past its old size. One without struct_size is fixed.
 * Errors     A call returns a status; ht_last_error() gives the message. A refused
 *            call has queued nothing and changed nothing. One that ran out of memory
 *            leaks nothing, but may have queued a part of its work, and fails its job if
 *            that leaves the ranks out of step. A failed call makes no handle.
 * Arguments  A pointer is required unless it is called optional. Strings end in a zero. They,
 *            and arrays of counts or flags, are host memory and are not kept. Each handle is
 *            the caller's to destroy.
 * Structs    Zero them, set struct_size = sizeof, then fill what you need. Zero means
 *            the default, so a scale or an eps cannot be 0, and a null tensor means "absent".
 *            Fields past struct_size are read as zero. One that this library does not know
 *            must be zero, or the call is HT_UNSUPPORTED. A call that fills a struct
 *            sets struct_size to the bytes that it wrote.
 * Order      An op returns once it is queued on its stream. Structs, shapes and
 *            strides may be freed on return; tensor data and workspace must live until
 *            the stream has passed the call. Faults surface at ht_stream_sync().
 * Memory     An op allocates no device memory and never waits. One that needs scratch
 *            has a _workspace query, which takes the same arguments. It looks at a data
 *            pointer only for its alignment; null counts as aligned. If it gives 0, the
 *            workspace may be {NULL, 0}.
 * Layout     Shapes are logical and any strides are right. A last stride of 1
 *            (channels-last) is the fast layout. On a GPU, attention, convolution, GEMM and
 *            LayerNorm copy a tensor into the workspace unless its last dimension is also a
 *            multiple of 8, and its address and other strides are multiples of 16 bytes.
 * Aliasing   An output overlaps nothing else in the call.
 * Precision  "Float" means fp32, bf16 or fp16. Arithmetic is fp32, rounded once; but on a
 *            GPU, attention also rounds its weights to the dtype of v, and a convolution
 *            rounds what its upsample or input_activation makes.
 * Bits       For one build on one kind of device, results never depend on the thread
 *            count, the layout or the run, and a sample's outputs and input gradients
 *            never depend on the rest of its batch.
 * Threads    Any thread may call. Threads may share a stream, unless it is immediate, is being
 *            tuned or is recording a graph; their calls interleave, so each needs its own
 *            workspace. They may share a VAE, and a plan that has no group. One thread at a
 *            time uses an event, a tape, or a job with all its groups, agendas, shards and
 *            plans; group.h has the exceptions. Destroy a handle when no other thread uses it.
 * Callbacks  They must return normally, must not call the library on the object that called
 *            them, and must outlive that object, as must their data.
 * Forks      A child of fork() may use its parent's VAEs, and plans that have no group. Any
 *            other inherited handle is refused, and destroying it does nothing. */
#ifndef HALOTILE_HALOTILE_H
#define HALOTILE_HALOTILE_H

#include "halotile/agenda.h"
#include "halotile/attention.h"
#include "halotile/collectives.h"
#include "halotile/conv.h"
#include "halotile/conv3d.h"
#include "halotile/elementwise.h"
#include "halotile/embedding.h"
#include "halotile/gemm.h"
#include "halotile/gpu.h"
#include "halotile/group.h"
#include "halotile/group_norm.h"
#include "halotile/layer_norm.h"
#include "halotile/linear_attention.h"
#include "halotile/memory.h"
#include "halotile/optimizer.h"
#include "halotile/random.h"
#include "halotile/reduce.h"
#include "halotile/sequence.h"
#include "halotile/shards.h"
#include "halotile/spatial.h"
#include "halotile/status.h"
#include "halotile/stream.h"
#include "halotile/tensor.h"
#include "halotile/tuning.h"
#include "halotile/vae.h"

#endif
